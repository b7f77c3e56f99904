"""Read an agent's history from its journal, a segment at a time, going on past any damage.

A reader takes no lock, so it cannot slow the writer.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from pathlib import Path

from agent.common.errors import UsageError
from agent.state.apply import apply
from agent.state.events import Event, StateSnapshot
from agent.state.model import AgentState
from agent.store.journal import Position, Segment, Walk, decode, read_head, segment_numbers
from agent.store.layout import AgentPaths

POLL_SECONDS = 0.1
PER_RECORD = 1_000_000  # far more events than a record can have


def lines_newest_first(journal: Path, end: Position) -> Iterator[bytes]:
    for segment, last in _chain(journal, end):
        yield from (line for _, line in reversed(_records(segment, last)))


def events_newest_first(
    journal: Path, end: Position, wanted: Callable[[str], bool]
) -> Iterator[Event]:
    """Decode only the records whose text is `wanted`, since decoding is most of the cost."""
    for line in lines_newest_first(journal, end):
        if wanted(line.decode()):
            yield from reversed(decode(line))


def events_in_order(journal: Path, end: Position) -> Iterator[Event]:
    return (event for _, line in _records_in_order(journal, end) for event in decode(line))


def replayed(journal: Path, end: Position) -> Iterator[tuple[Event, AgentState]]:
    """Yield each event with the state after it. After a gap, wait for the next snapshot."""
    state, previous = None, 0
    for seq, line in _records_in_order(journal, end):
        state, previous = state if seq == previous + 1 else None, seq
        for event in decode(line):
            if state := event.state if isinstance(event, StateSnapshot) else state:
                state = apply(state, event)
                yield event, state


def stored_events(paths: AgentPaths, end: Position, after: int) -> Iterator[Event]:
    if after // PER_RECORD > end.seq:
        raise UsageError(f"after={after} is past the last event of agent {paths.id}.")
    for record, line in _records_in_order(paths.journal, end, first=after // PER_RECORD):
        yield from (event for event in numbered(decode(line), record) if event.seq > after)


def later_events(
    paths: AgentPaths, end: Position, goes_on: Callable[[], bool]
) -> Iterator[Event | None]:
    """Yield events as they are written, and None each time that the reader has caught up."""
    seen = None
    while True:
        is_last = not goes_on()  # first, so that the last records are read too
        if (head := read_head(paths.journal)) != seen or is_last:
            walk, seen = Walk(paths.journal, end), head
            for line in walk:
                yield from numbered(decode(line), walk.end.seq)
            end = walk.end
        if is_last:
            return
        yield None


def numbered(events: Iterable[Event], record: int) -> list[Event]:
    """Give each event its place in the journal as its `seq`, which therefore needs no storing."""
    places = enumerate(events, record * PER_RECORD)
    return [event.model_copy(update={"seq": seq}) for seq, event in places]


def _records_in_order(journal: Path, end: Position, first: int = 0) -> Iterator[tuple[int, bytes]]:
    """Yield each record from the `first` on, with its number. No earlier segment is read."""
    needed = takewhile(lambda link: link[1] >= first, _chain(journal, end))
    chain = [(segment.number, last) for segment, last in needed]
    for number, last in reversed(chain):
        yield from (one for one in _records(Segment.read(journal, number), last) if one[0] >= first)


def _chain(journal: Path, end: Position) -> Iterator[tuple[Segment, int]]:
    """Yield the segments, newest first, each with the last of its records that counts."""
    for number in reversed(segment_numbers(journal)):
        if number <= end.segment and (segment := Segment.read(journal, number)).after:
            yield segment, end.seq
            end = segment.after


def _records(segment: Segment, last: int) -> list[tuple[int, bytes]]:
    records = segment.records(segment.after) if segment.after else ()
    return [(position.seq, line) for position, line in records if position.seq <= last]
