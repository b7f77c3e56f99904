"""The tools of one run: the user's own and the built-in ones, less those left out."""

from collections.abc import Callable, Collection, Iterable, Sequence
from difflib import get_close_matches
from functools import cache

from agent.errors import UsageError
from agent.state.model import ENDING_TOOLS
from agent.state.options import Options
from agent.tools import commands, files, history, images, planning, revising, workflow
from agent.tools.declare import Tool

MOST_TOOLS = 128  # Chat Completions takes no more
# A user's tools may take these names, or these places under the limit. The runner knows the
# other built-in tools by name: it would approve any `run_command` as a sandboxed command.
OPTIONAL = (
    "view_image",
    "check_command",
    "stop_command",
    "notify_user",
    *(one.__name__ for one in revising.TOOLS),
)


def toolbox(own: Sequence[Tool], options: Options, named_now: Iterable[str]) -> dict[str, Tool]:
    """Pick a run's tools. A name in `without` must exist only if it is `named_now`."""
    check_builtins(options.builtins or ())
    tools: dict[str, Tool] = {}
    for tool in (*own, *_built_in()):
        if tool.name in tools and not _is_optional(tool):
            raise UsageError(f"Two tools are named {tool.name}. Rename one.")
        tools.setdefault(tool.name, tool)
    for name in set(options.without).intersection(ENDING_TOOLS):
        raise UsageError(f"--without {name}: no task could end without that tool.")
    for name in named_now:
        _check_name(name, tools, f"--without {name}: there is no such tool")
    wanted = [tool for tool in tools.values() if _is_wanted(tool, options)]
    if (count := sum(not _is_optional(tool) for tool in wanted)) > MOST_TOOLS:
        raise UsageError(f"There are {count} tools, and the limit is {MOST_TOOLS}.")
    return {tool.name: tool for tool in sorted(wanted, key=_is_optional)[:MOST_TOOLS]}


def check_builtins(names: Iterable[str]) -> None:
    known = [tool.name for tool in _built_in()]
    for name in names:
        _check_name(name, known, f"builtins: there is no built-in tool {name}")


def _check_name(name: str, known: Collection[str], fault: str) -> None:
    if name not in known:
        raise UsageError(f"{fault}. There is {', '.join(get_close_matches(name, known) or known)}.")


def _is_optional(tool: Tool) -> bool:
    return tool.is_built_in and tool.name in OPTIONAL


def _is_wanted(tool: Tool, options: Options) -> bool:
    if not tool.is_built_in or tool.name in ENDING_TOOLS:
        return tool.name not in options.without
    needed = (tool.name, "run_command") if tool.function in commands.TOOLS else (tool.name,)
    return all(options.offers(name) and name not in options.without for name in needed)


@cache
def _built_in() -> list[Tool]:
    acting: tuple[Callable[..., object], ...]
    acting = (*files.TOOLS, images.view_image, history.search_history)
    steering = (*planning.TOOLS, *revising.TOOLS, *commands.TOOLS, *workflow.TOOLS)
    return [Tool.of(one, is_built_in=True, inline=one in steering) for one in (*acting, *steering)]
