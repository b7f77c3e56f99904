"""Under the lease: whether a worker may run an agent now, and whose fault a crash was."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime

from agent.state.attempt import InTool
from agent.state.model import AgentState, Call, Stop
from agent.state.queries import open_calls, successful_calls
from agent.store.backoff import Backoff, clear_backoff, read_backoff, write_backoff
from agent.store.catalog import next_run_of
from agent.store.layout import Home
from agent.store.recovery import Loaded

NOT_DUE = Stop(status="sleeping", reason="schedule", detail="It is not due.", exit_code=75)


def refusal(
    home: Home, loaded: Loaded, now: datetime, *, queue: str | None, has_crashed: bool
) -> Stop | None:
    """Return why a worker of this queue may not run the agent now, or None if it may.

    A person may have stopped the agent, or another worker run it, since the worker looked.
    """
    planned = next_run_of(home, loaded)
    if not planned.is_on(queue):
        return NOT_DUE
    if not planned.is_due(now):
        clear_backoff(home)  # it has gone on elsewhere since
        return NOT_DUE
    earlier = backoff = read_backoff(home)
    if has_crashed and (backoff := _after_a_crash(home, loaded.state, earlier, now)) != earlier:
        write_backoff(home, backoff)
    if not backoff.holds(now):
        return None
    if backoff == earlier:
        return NOT_DUE
    return Stop(status="paused", reason="backoff", detail=backoff.detail, exit_code=75)


@contextmanager
def marked_as_importing(home: Home) -> Iterator[None]:
    """Leave a mark if the process dies in the block, since the journal would show nothing."""
    with suppress(OSError):
        home.importing.touch(0o600)
    try:
        yield
    finally:
        with suppress(OSError):
            home.importing.unlink()


def _after_a_crash(home: Home, state: AgentState, backoff: Backoff, now: datetime) -> Backoff:
    """Count a worker's crash against this agent, but only if its own code was running."""
    if home.importing.exists():
        home.importing.unlink()
        return backoff.after_crash("Its tools file was being imported.", now)
    if not (running := _running_calls(state)):
        return Backoff()
    latest = max(call.number for call in running)
    repeats = sum(task.attempt.crashes for task in state.tasks.in_progress() if task.attempt)
    if (latest, repeats) <= (backoff.call, backoff.repeats):  # it has been counted
        return backoff
    if (names := {call.name for call in running}) <= _tools_that_worked(state, backoff.call):
        backoff = Backoff()
    cause = f"Its tool {', '.join(sorted(names))} was running."
    return replace(backoff.after_crash(cause, now), call=latest, repeats=repeats)


def _running_calls(state: AgentState) -> list[Call]:
    tasks = (task for task in state.tasks.in_progress() if task.phase == InTool())
    return [call for task in tasks for call in open_calls(state, task.id)[:1]]


def _tools_that_worked(state: AgentState, after: int) -> set[str]:
    return {call.name for call in successful_calls(state.transcript) if call.number > after}
