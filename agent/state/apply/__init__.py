"""The one way in which state changes: a pure function of the state and an event."""

from collections.abc import Iterable
from dataclasses import replace
from functools import reduce

from agent.state import events as ev

# Each registers the changes that its events make.
from agent.state.apply import commands, conversation, files, people, plan, runs, tasks  # noqa: F401
from agent.state.apply.shared import RECENT, change
from agent.state.model import AgentState


def apply(state: AgentState, event: ev.Event) -> AgentState:
    if state.goal_checked and _outdates_the_check(event, state):
        state = replace(state, goal_checked=None)
    state = change(event, state)
    if isinstance(event, ev.InboxEvent) and event.mail_id:
        state = replace(state, mail_read=(*state.mail_read, event.mail_id)[-RECENT:])
    return state if state.updated_at == event.at else replace(state, updated_at=event.at)


def replay(state: AgentState, events: Iterable[ev.Event]) -> AgentState:
    return reduce(apply, events, state)


def _outdates_the_check(event: ev.Event, state: AgentState) -> bool:
    """A pass of --check counts only while no work is left and nothing has changed the files."""
    match event:
        case ev.JobStarted() | ev.ProtectedChanged() | ev.Redone():
            return True
        case ev.FilesAccepted(watched=now) if state.watched.is_a_script_restored_in(now):
            return True
        case ev.RunStarted() if state.stop and state.stop.status == "failed":
            return True  # an earlier release kept the pass through a failure and its skip
    left = len(state.tasks) - state.tasks.count_done
    if left == 1:  # a review, or the task for the typed result, only reads until it starts a job
        last = state.tasks[state.tasks.ids[-1]]
        return last.done or last.definition.role not in ("review", "output")
    return left > 1
