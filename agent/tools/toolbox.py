"""Pick the tools of a run, and declare those for shell commands.

The command tools run nothing themselves: they return what is to happen.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache

from pydantic import PositiveFloat

from agent.common.errors import ToolError, UsageError
from agent.common.text import one_line
from agent.state.attempt import Background, handle_of
from agent.state.model import ENDING_TOOLS
from agent.state.options import Options
from agent.state.queries import background_of
from agent.tools import declare, images, planning, workflow
from agent.tools.context import BuiltinContext
from agent.tools.declare import Functions, Tool
from agent.tools.file_listing import list_files
from agent.tools.file_search import search_files
from agent.tools.files import edit_file, read_file, write_file
from agent.tools.web import Hosts, fetch_url
from agent.tools.workflow import LONGEST_TIMEOUT, CommandLine, Seconds

MOST_TOOLS = 128  # Chat Completions takes no more
MOST_IN_BACKGROUND = 64  # of one task, whose ends it has not seen
# A user's tools may take these names, or these places under the limit. The runner knows the
# other built-in tools by name: it would approve any `run_command` as a sandboxed command.
OPTIONAL = (
    "view_image",
    "fetch_url",
    "check_command",
    "stop_command",
    "notify_user",
    "reject_work",
    *(function.__name__ for function in planning.REVISING_TOOLS),
)
FILE_TOOLS: Functions = (read_file, write_file, edit_file, list_files, search_files)


@dataclass(frozen=True)
class CommandRequest:
    line: str
    timeout: float | None
    background: bool
    outside: bool


@dataclass(frozen=True)
class Check:
    command: Background
    seconds: float


@dataclass(frozen=True)
class Cancel:
    command: Background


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


@declare.tool(approval=True)
def run_command(
    context: BuiltinContext,
    command: CommandLine,
    timeout: PositiveFloat | None = None,
    background: bool = False,
    outside: bool = False,
    hosts: Hosts = (),
) -> CommandRequest:
    """Run a shell command in the workspace, for any length of time or `timeout` seconds.
    `background` returns at once. `outside` asks to leave the sandbox, and `hosts` to reach them."""
    if background and "check_command" not in context.state.tool_names:
        raise ToolError("this run has no check_command, so leave out `background`.")
    unseen = sum(not one.ended for one in background_of(context.state, context.task))
    if background and unseen >= MOST_IN_BACKGROUND:
        raise ToolError(
            f"this task has {unseen} background commands, which is the limit. Collect some with "
            "check_command, or run many as a sweep with add_task."
        )
    timeout = timeout if timeout and timeout <= LONGEST_TIMEOUT else None
    return CommandRequest(command, timeout, background, outside)


def check_command(context: BuiltinContext, job: str = "", wait: Seconds = 0) -> Check:
    """Get the status and new output of a background `job`, or the latest.
    It waits up to `wait` seconds for its end, at no cost."""
    return Check(_named(context, job), wait)


def stop_command(context: BuiltinContext, job: str = "") -> Cancel:
    """End a background `job`, or the latest."""
    return Cancel(_named(context, job))


_COMMAND_TOOLS: Functions = (run_command, check_command, stop_command)


def _check_name(name: str, known: Collection[str], fault: str) -> None:
    if name not in known:
        raise UsageError(f"{fault}. There is {', '.join(get_close_matches(name, known) or known)}.")


def _is_optional(tool: Tool) -> bool:
    return tool.is_built_in and tool.name in OPTIONAL


def _is_wanted(tool: Tool, options: Options) -> bool:
    if not tool.is_built_in or tool.name in ENDING_TOOLS:
        return tool.name not in options.without
    needed = (tool.name, "run_command") if tool.function in _COMMAND_TOOLS else (tool.name,)
    if tool.function is workflow.reject_work:  # it adds a task
        return options.offers("add_task") and not {"add_task", tool.name} & {*options.without}
    return all(options.offers(name) and name not in options.without for name in needed)


@cache
def _built_in() -> list[Tool]:
    acting = (*FILE_TOOLS, images.view_image, fetch_url, workflow.search_history)
    steering = (*planning.TOOLS, *_COMMAND_TOOLS, *workflow.TOOLS)
    return [Tool.of(one, is_built_in=True, inline=one in steering) for one in (*acting, *steering)]


def _named(context: BuiltinContext, name: str) -> Background:
    own = {handle_of(one.job): one for one in background_of(context.state, context.task)}
    if not own:
        raise ToolError(
            "this task has no background command. Those of earlier tasks ended with them."
        )
    name = name.strip() or next(reversed(own))
    if found := own.get(name) or own.get(f"job-{name}"):
        return found
    listed = ", ".join(f"{key} (`{one_line(one.job.command, 60)}`)" for key, one in own.items())
    raise ToolError(f"this task has no command {one_line(name, 60)!r}. It has {listed}.")
