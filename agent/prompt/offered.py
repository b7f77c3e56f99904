"""The tools that a model is offered. A small one does better with few, and with few arguments."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from agent.tools import commands, files, images, workflow
from agent.tools.declare import Tool

_FOR_LARGER_MODELS = (commands.check_command, commands.stop_command, workflow.notify_user)
_SHORT_FORMS: dict[Callable[..., object], tuple[str, tuple[str, ...]]] = {
    files.read_file: ("Read a text file. A long one comes in parts.", ("path", "offset")),
    files.list_files: ("List the files in the workspace, or in one of its folders.", ("path",)),
    files.search_files: (
        "Find the lines that hold some text, in any letter case.",
        ("text", "path"),
    ),
    files.edit_file: (
        "Replace the one place in a file where the text `old` stands.",
        ("path", "old", "new"),
    ),
    commands.run_command: (
        "Run a shell command in the workspace, for any length of time or `timeout` seconds.",
        ("command", "timeout"),
    ),
}


def offered(tools: Iterable[Tool], *, is_small: bool, vision: bool | None) -> Iterator[Tool]:
    for tool in tools:
        if not is_small:
            yield tool
        elif short := _SHORT_FORMS.get(tool.function):
            yield _shortened(tool, *short)
        elif tool.function not in _FOR_LARGER_MODELS and (
            vision or tool.function is not images.view_image
        ):
            yield tool


def _shortened(tool: Tool, description: str, names: tuple[str, ...]) -> Tool:
    parameters = tool.spec["parameters"]
    parameters = parameters | {"properties": {one: parameters["properties"][one] for one in names}}
    return replace(tool, spec=tool.spec | {"description": description, "parameters": parameters})
