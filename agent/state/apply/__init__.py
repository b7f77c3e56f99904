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
    state = change(event, state)
    if isinstance(event, ev.InboxEvent) and event.mail_id:
        state = replace(state, mail_read=(*state.mail_read, event.mail_id)[-RECENT:])
    return state if state.updated_at == event.at else replace(state, updated_at=event.at)


def replay(state: AgentState, events: Iterable[ev.Event]) -> AgentState:
    return reduce(apply, events, state)
