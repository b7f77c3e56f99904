"""The tools of one run: the user's own and the built-in ones, less those left out."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from functools import cache

from agent.errors import UsageError
from agent.tools import files, history, planning, workflow
from agent.tools.declare import Tool

MOST_TOOLS = 128  # Chat Completions takes no more


def toolbox(
    own: Sequence[Tool], without: Sequence[str], named_now: Iterable[str]
) -> dict[str, Tool]:
    """A remembered name in `without` may be of a tool that has gone; one `named_now` may not."""
    tools: dict[str, Tool] = {}
    for tool in (*own, *_built_in()):
        if tool.name in tools:
            raise UsageError(f"Two tools are named {tool.name}. Rename one.")
        tools[tool.name] = tool
    for name in set(without).intersection(workflow.ESSENTIAL):
        raise UsageError(f"--without {name}: no task could end without that tool.")
    for name in named_now:
        if name not in tools:
            near = ", ".join(get_close_matches(name, tools) or tools)
            raise UsageError(f"--without {name}: there is no such tool. There is {near}.")
    tools = {name: tool for name, tool in tools.items() if name not in without}
    if len(tools) > MOST_TOOLS:
        raise UsageError(f"There are {len(tools)} tools, and the limit is {MOST_TOOLS}.")
    return tools


@cache
def _built_in() -> tuple[Tool, ...]:
    steering = (Tool.of(function, inline=True) for function in (*planning.TOOLS, *workflow.TOOLS))
    return (*map(Tool.of, (*files.TOOLS, history.search_history)), *steering)
