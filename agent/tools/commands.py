"""The tools for shell commands. They run nothing themselves: they return what is to happen."""

from collections.abc import Callable
from dataclasses import dataclass

from pydantic import PositiveFloat

from agent.errors import ToolError
from agent.state.background import Background, handle_of
from agent.state.clean import one_line
from agent.state.queries import background_of
from agent.tools.context import BuiltinContext
from agent.tools.declare import tool
from agent.tools.workflow import LONGEST_TIMEOUT, CommandLine, Seconds

MOST_IN_BACKGROUND = 64  # of one task, whose ends it has not seen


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


@tool(approval=True)
def run_command(
    context: BuiltinContext,
    command: CommandLine,
    timeout: PositiveFloat | None = None,
    background: bool = False,
    outside: bool = False,
) -> CommandRequest:
    """Run a shell command in the workspace, for any length of time or `timeout` seconds.
    `background` returns at once. `outside` asks the person to let it leave the sandbox."""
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


TOOLS: tuple[Callable[..., object], ...] = (run_command, check_command, stop_command)
