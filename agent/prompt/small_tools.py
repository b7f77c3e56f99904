"""The tools that a small model is offered. It does better with few, and with few arguments."""

from collections.abc import Callable, Iterable, Iterator

from agent.state.model import Message
from agent.state.task import Task
from agent.tools import commands, files, images, revising, workflow
from agent.tools.declare import Tool

_FOR_LARGER_MODELS = (commands.check_command, commands.stop_command, workflow.notify_user)
_FOR_A_REPAIR = (revising.edit_task, revising.skip_task)
# These have only the first line of their description, which covers these arguments.
_BASIC_ARGUMENTS: dict[Callable[..., object], tuple[str, ...]] = {
    files.read_file: ("path", "offset"),
    files.list_files: ("path",),
    files.search_files: ("text", "path"),
    files.edit_file: ("path", "old", "new"),
    revising.edit_task: ("task", "description", "run"),
    commands.run_command: ("command", "timeout"),
}


def for_small_model(
    tools: Iterable[Tool], task: Task, messages: Iterable[Message], vision: bool | None
) -> Iterator[Tool]:
    """An argument that a result advises, such as `encoding`, is offered from then on."""
    results = " ".join(message.content for message in messages if message.role == "tool")
    withheld = {*_FOR_LARGER_MODELS, *revising.TOOLS}
    if task.repair_of:
        withheld.difference_update(_FOR_A_REPAIR)
    if not vision:
        withheld.add(images.view_image)
    for tool in (one for one in tools if one.function not in withheld):
        if basic := _BASIC_ARGUMENTS.get(tool.function):
            properties = {
                name: schema
                for name, schema in tool.properties.items()
                if name in basic or f"`{name}`" in results or f" {name}=" in results
            }
            yield tool.offering(properties, description=tool.spec["description"].split("\n")[0])
        else:
            yield tool
