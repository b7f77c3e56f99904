"""Read a journal as it is written."""

import time
from collections.abc import Iterator

from agent.state.apply import apply
from agent.state.events import Event
from agent.state.model import AgentState
from agent.store.head import read_head
from agent.store.layout import Home
from agent.store.lease import live_holder
from agent.store.records import decode
from agent.store.recovery import Loaded
from agent.store.segments import Walk

POLL_SECONDS = 0.2


def tail(home: Home, loaded: Loaded) -> Iterator[tuple[Event, AgentState]]:
    """Each later event with the state after it, for as long as a process holds the agent."""
    state, end, seen = loaded.state, loaded.end, None
    while True:
        running = live_holder(home)  # first, so that the last records are read too
        if (head := read_head(home.journal)) != seen or not running:
            walk, seen = Walk(home.journal, end), head
            for event in (event for line in walk for event in decode(line)):
                state = apply(state, event)
                yield event, state
            end = walk.end
        if not running:
            return
        time.sleep(POLL_SECONDS)
