"""Read a journal as it is written. A reader takes no lock, so it cannot slow the writer."""

from collections.abc import Callable, Iterator

from agent.errors import UsageError
from agent.state.events import Event
from agent.store.head import read_head
from agent.store.history import records_in_order
from agent.store.layout import Home
from agent.store.numbering import PER_RECORD, numbered
from agent.store.records import Position, decode
from agent.store.segments import Walk

POLL_SECONDS = 0.1


def stored_events(home: Home, end: Position, after: int) -> Iterator[Event]:
    if after // PER_RECORD > end.seq:
        raise UsageError(f"after={after} is past the last event of agent {home.id}.")
    for record, line in records_in_order(home.journal, end, first=after // PER_RECORD):
        yield from (event for event in numbered(decode(line), record) if event.seq > after)


def later_events(home: Home, end: Position, goes_on: Callable[[], bool]) -> Iterator[Event | None]:
    """With None whenever the reader has caught up, and is to wait."""
    seen = None
    while True:
        is_last = not goes_on()  # first, so that the last records are read too
        if (head := read_head(home.journal)) != seen or is_last:
            walk, seen = Walk(home.journal, end), head
            for line in walk:
                yield from numbered(decode(line), walk.end.seq)
            end = walk.end
        if is_last:
            return
        yield None
