"""Whether a run has the sandbox: by choice, by default, or not at all."""

from dataclasses import replace

from agent.errors import UsageError
from agent.runtime.setup import Setup
from agent.runtime.workspace import sandbox_of
from agent.state.model import AgentState
from agent.state.options import Options
from agent.state.queries import needs_a_model
from agent.state.words import some_of


def with_sandbox_chosen(setup: Setup, ahead: AgentState) -> Setup:
    """`ahead` is the state as the run will find it. Raises UsageError if a choice cannot be met."""
    options, remarks = replace(setup.options, default_sandbox="off"), list[str]()
    tasks = [task.latest for task in ahead.tasks.named(ahead.tasks.graph.top_level)]
    is_chosen = options.sandbox or any(task.sandbox for task in tasks)
    if options.sandbox is None and _is_on_by_default(setup, ahead):
        options = replace(options, default_sandbox="on")
    if setup.given.role != "submit" and (
        is_chosen or options.has_sandbox
    ):  # a worker finds its own
        if is_chosen:
            sandbox_of(setup).probe()
        elif obstacle := sandbox_of(setup).obstacle():
            options = replace(options, default_sandbox="unavailable")
            remarks.append(f"There is no sandbox, so a model's commands need approval: {obstacle}")
    if setup.given.options.get("network") and not is_chosen and options.default_sandbox == "off":
        raise UsageError("--network widens the sandbox, and there is none. Add --sandbox.")
    if options.sandbox and (free := [t.id for t in tasks if t.sandbox is False and not t.added_by]):
        remarks.append(f"The plan puts these outside the sandbox: {some_of(free)}.")
    return replace(setup, options=options, remarks=[*remarks, *setup.remarks])


def _is_on_by_default(setup: Setup, ahead: AgentState) -> bool:
    """It is, for an agent that uses a real model and may run a command."""
    if setup.given.chat:  # it keeps no file history, so its commands must go on needing approval
        return False
    if setup.given.settings.stayer_sandbox == "off" or not _may_run_commands(setup.options, ahead):
        return False
    if connection := setup.choice.connection if setup.choice else ahead.connection:
        return connection.provider not in ("mock", "scripted")
    return setup.given.role == "submit" and not setup.given.scripted and needs_a_model(ahead)


def _may_run_commands(options: Options, state: AgentState) -> bool:
    has_own = any(task.latest.run or task.latest.check for task in state.tasks.values())
    return bool(options.offers("run_command") or options.check or has_own)
