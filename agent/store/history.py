"""The whole history, a segment at a time, going on past any damage."""

from collections.abc import Iterator
from pathlib import Path

from agent.state.events import Event
from agent.store.records import Position, decode
from agent.store.segments import Segment, segment_numbers


def lines_newest_first(journal: Path, end: Position) -> Iterator[bytes]:
    for segment, last in _chain(journal, end):
        yield from reversed(_lines(segment, last))


def events_in_order(journal: Path, end: Position) -> Iterator[Event]:
    chain = [(segment.number, last) for segment, last in _chain(journal, end)]
    for number, last in reversed(chain):
        for line in _lines(Segment.read(journal, number), last):
            yield from decode(line)


def _chain(journal: Path, end: Position) -> Iterator[tuple[Segment, int]]:
    """Newest first, each segment with the last of its records that counts."""
    for number in reversed(segment_numbers(journal)):
        if number <= end.segment and (segment := Segment.read(journal, number)).after:
            yield segment, end.seq
            end = segment.after


def _lines(segment: Segment, last: int) -> list[bytes]:
    records = segment.records(segment.after) if segment.after else ()
    return [line for position, line in records if position.seq <= last]
