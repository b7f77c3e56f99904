"""Under the lease: whether a worker may run an agent now, and whose fault a crash was."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime

from agent.state.attempt import InTool
from agent.state.model import AgentState, Stop
from agent.state.queries import open_calls
from agent.store.backoff import Backoff, clear_backoff, read_backoff, write_backoff
from agent.store.catalog import next_run_of
from agent.store.layout import Home
from agent.store.recovery import Loaded

NOT_DUE = Stop(status="sleeping", reason="schedule", detail="It is not due.", exit_code=75)


def refusal(
    home: Home, loaded: Loaded, now: datetime, *, on_temporal: bool, has_crashed: bool
) -> Stop | None:
    """A person may have stopped it, or another worker run it, since the worker looked."""
    planned = next_run_of(home, loaded)
    if planned.on_temporal != on_temporal:
        return NOT_DUE
    if not planned.is_due(now):
        clear_backoff(home)  # it has gone on elsewhere since
        return NOT_DUE
    earlier = backoff = read_backoff(home)
    if has_crashed and (backoff := _after_a_crash(home, loaded, earlier, now)) != earlier:
        write_backoff(home, backoff)
    if not backoff.holds(now):
        return None
    if backoff == earlier:
        return NOT_DUE
    return Stop(status="paused", reason="backoff", detail=backoff.detail, exit_code=75)


@contextmanager
def marked_as_importing(home: Home) -> Iterator[None]:
    """The mark stays only if the process dies, of which the journal would show nothing."""
    with suppress(OSError):
        home.importing.touch(0o600)
    try:
        yield
    finally:
        with suppress(OSError):
            home.importing.unlink()


def _after_a_crash(home: Home, loaded: Loaded, backoff: Backoff, now: datetime) -> Backoff:
    """All of a worker's agents die together. It counts against those whose own code was running."""
    state = loaded.state
    if home.importing.exists():
        home.importing.unlink()
        backoff = backoff.after_crash("Its tools file was being imported.", now)
    elif loaded.end.seq == backoff.seq:  # it has not run since the last one
        return backoff
    elif running := _running_tools(state):
        if running <= _tools_that_worked(state, after=backoff.calls_made):
            backoff = Backoff()
        backoff = backoff.after_crash(f"Its tool {', '.join(sorted(running))} was running.", now)
    else:
        return Backoff()
    return replace(backoff, seq=loaded.end.seq, calls_made=state.calls_made)


def _running_tools(state: AgentState) -> set[str]:
    tasks = (task for task in state.tasks.in_progress() if task.phase == InTool())
    return {call.name for task in tasks for call in open_calls(state, task.id)[:1]}


def _tools_that_worked(state: AgentState, after: int) -> set[str]:
    worked = {one.call_id for one in state.transcript if one.role == "tool" and not one.failed}
    calls = (call for message in state.transcript for call in message.calls)
    return {call.name for call in calls if call.id in worked and call.number > after}
