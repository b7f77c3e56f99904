"""The tools of one run: the user's own and the built-in ones, less those left out."""

from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from functools import cache

from agent.errors import UsageError
from agent.state.options import Options
from agent.tools import commands, files, history, images, planning, revising, workflow
from agent.tools.declare import Tool

MOST_TOOLS = 128  # Chat Completions takes no more
# A user's tools may have these names, or take these places under the limit.
OPTIONAL = (
    "view_image",
    "check_command",
    "stop_command",
    "notify_user",
    *(one.__name__ for one in revising.TOOLS),
)


def toolbox(own: Sequence[Tool], options: Options, named_now: Iterable[str]) -> dict[str, Tool]:
    """A remembered name in `without` may be of a tool that has gone; one `named_now` may not."""
    without = options.without
    check_builtins(options.builtins or ())
    tools: dict[str, Tool] = {}
    for tool in (*own, *(one for one in _built_in() if one.name not in OPTIONAL)):
        if tool.name in tools:
            raise UsageError(f"Two tools are named {tool.name}. Rename one.")
        tools[tool.name] = tool
    optional = {one.name: one for one in _built_in() if one.name not in tools}
    for name in set(without).intersection(workflow.ESSENTIAL):
        raise UsageError(f"--without {name}: no task could end without that tool.")
    for name in named_now:
        if name not in (known := tools | optional):
            near = ", ".join(get_close_matches(name, known) or known)
            raise UsageError(f"--without {name}: there is no such tool. There is {near}.")
    unwanted = {one.name for one in _built_in() if not options.offers(one.name)}
    unwanted -= {*workflow.ESSENTIAL, *(one.name for one in own)}
    without = (*without, *unwanted)
    tools = {name: tool for name, tool in tools.items() if name not in without}
    if len(tools) > MOST_TOOLS:
        raise UsageError(f"There are {len(tools)} tools, and the limit is {MOST_TOOLS}.")
    left_out = {*without, *(() if "run_command" in tools else ("check_command", "stop_command"))}
    extra = [(name, tool) for name, tool in optional.items() if name not in left_out]
    return tools | dict(extra[: MOST_TOOLS - len(tools)])


def check_builtins(names: Iterable[str]) -> None:
    known = [tool.name for tool in _built_in()]
    for name in names:
        if name not in known:
            near = ", ".join(get_close_matches(name, known) or known)
            raise UsageError(f"builtins: there is no built-in tool {name}. There is {near}.")


@cache
def _built_in() -> tuple[Tool, ...]:
    acting: tuple[Callable[..., object], ...]
    acting = (*files.TOOLS, images.view_image, history.search_history)
    steering = (*planning.TOOLS, *revising.TOOLS, *commands.TOOLS, *workflow.TOOLS)
    return (*map(Tool.of, acting), *(Tool.of(function, inline=True) for function in steering))
