"""The tools that a small model is offered. It does better with few, and with few arguments."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from agent.state.model import Message
from agent.state.task import Task
from agent.tools import commands, files, images, revising, workflow
from agent.tools.declare import Tool

_FOR_LARGER_MODELS = (commands.check_command, commands.stop_command, workflow.notify_user)
_FOR_A_REPAIR = (revising.edit_task, revising.skip_task)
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
    revising.edit_task: (
        "Correct a failed task. It then runs again.",
        ("task", "description", "run"),
    ),
    commands.run_command: (
        "Run a shell command in the workspace, for any length of time or `timeout` seconds.",
        ("command", "timeout"),
    ),
}


def for_small_model(
    tools: Iterable[Tool], task: Task, messages: Iterable[Message], vision: bool | None
) -> Iterator[Tool]:
    """An argument that a result advises, such as `encoding`, is offered from then on."""
    results = " ".join(message.content for message in messages if message.role == "tool")
    for tool in tools:
        if tool.function in revising.TOOLS and not (
            task.repair_of and tool.function in _FOR_A_REPAIR
        ):
            continue
        if short := _SHORT_FORMS.get(tool.function):
            yield _shortened(tool, *short, results)
        elif tool.function not in _FOR_LARGER_MODELS and (
            vision or tool.function is not images.view_image
        ):
            yield tool


def _shortened(tool: Tool, description: str, names: tuple[str, ...], results: str) -> Tool:
    properties = {
        name: schema
        for name, schema in tool.spec["parameters"]["properties"].items()
        if name in names or f"`{name}`" in results or f" {name}=" in results
    }
    parameters = tool.spec["parameters"] | {"properties": properties}
    return replace(tool, spec=tool.spec | {"description": description, "parameters": parameters})
