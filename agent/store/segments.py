"""Reading the journal: numbered segments, each with a header that says where the last one ended."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from agent.state.base import FORMAT_VERSION
from agent.state.versions import refuse_newer, stated_version
from agent.store.records import Position, add_sum, is_sound, sum_of

_NAME = re.compile(r"(\d+)\.jsonl(\.gz)?")


def segment_path(journal: Path, number: int) -> Path:
    return journal / f"{number:06d}.jsonl"


def sealed_path(journal: Path, number: int) -> Path:
    return journal / f"{number:06d}.jsonl.gz"


def segment_numbers(journal: Path) -> list[int]:
    if not journal.is_dir():
        return []
    names = (_NAME.fullmatch(path.name) for path in journal.iterdir())
    return sorted({int(name[1]) for name in names if name})


def header(after: Position, *, fresh_start: bool) -> bytes:
    """Make a segment's header. With `fresh_start`, earlier damage is known; a snapshot follows."""
    fields = {
        "format_version": FORMAT_VERSION,
        "after": after._asdict(),
        "fresh_start": fresh_start,
    }
    return add_sum(json.dumps(fields, separators=(",", ":")).encode())


@dataclass
class Segment:
    number: int
    path: Path
    data: bytes
    after: Position | None = None  # None when the header cannot be read
    fresh_start: bool = False

    @classmethod
    def read(cls, journal: Path, number: int) -> "Segment":
        segment = cls(number, *_contents(journal, number))
        first = segment.data[: segment.data.find(b"\n") + 1]
        refuse_newer(stated_version(first), segment.path)
        if is_sound(first):
            fields = json.loads(first)
            segment.after, segment.fresh_start = Position(**fields["after"]), fields["fresh_start"]
        return segment

    def records(self, after: Position) -> Iterator[tuple[Position, bytes]]:
        """Yield the valid records after a position in this segment or the one before it."""
        start = after.offset if after.segment == self.number else self.data.find(b"\n") + 1
        while end := self.data.find(b"\n", start) + 1:
            line = self.data[start:end]
            if not is_sound(line, after.sum):
                return
            after, start = Position(self.number, end, after.seq + 1, sum_of(line)), end
            yield after, line


def _contents(journal: Path, number: int) -> tuple[Path, bytes]:
    plain, sealed = segment_path(journal, number), sealed_path(journal, number)
    try:
        return plain, plain.read_bytes()
    except FileNotFoundError:
        pass
    try:
        return sealed, gzip.decompress(sealed.read_bytes())
    except FileNotFoundError:
        return plain, b""
    except (gzip.BadGzipFile, EOFError, zlib.error):
        return sealed, b""


@dataclass
class Walk:
    """Iterates over the records after a position, then reports any damage beyond them."""

    journal: Path
    end: Position
    torn: Path | None = None  # ends in part of a record, as a crash can leave it
    broken: Path | None = None  # is unreadable, with more records beyond
    last: Segment | None = field(default=None, repr=False)

    def __iter__(self) -> Iterator[bytes]:
        later = [n for n in segment_numbers(self.journal) if n > self.end.segment]
        starts = {number: Segment.read(self.journal, number).after for number in later}
        # The latest writer to continue from a position wins; whatever else follows it is ignored.
        successors = {after: number for number, after in starts.items() if after}
        number = successors.pop(self.end, self.end.segment)
        while True:
            self.last = Segment.read(self.journal, number)
            for position, line in self.last.records(self.end):
                self.end = position
                yield line
                if position in successors:
                    break
            if self.end not in successors:
                break
            number = successors.pop(self.end)
        self._find_damage(self.last, {n: after for n, after in starts.items() if n > number})

    def _find_damage(self, last: Segment, unreached: dict[int, Position | None]) -> None:
        start = self.end.offset if self.end.segment == last.number else last.data.find(b"\n") + 1
        rest = last.data[start:]
        if rest[:-1].count(b"\n") or any(unreached.values()):
            self.broken = last.path
        elif rest:
            self.torn = last.path
        for number in unreached:
            segment = Segment.read(self.journal, number)
            if segment.after is None and segment.data[:-1].count(b"\n") > 1:
                self.broken = segment.path


class Gap(NamedTuple):
    segment: Segment
    first: int | None  # the first record lost, if known
    last: int


def history_gaps(journal: Path, end: Position, most_segments: int | None) -> Iterator[Gap]:
    """Check the records up to a position, from the newest segment back."""
    checked = 0
    while end.segment and checked != most_segments:
        segment = Segment.read(journal, end.segment)
        if segment.after is None:
            yield Gap(segment, None, end.seq)
            return
        reached = segment.after
        for reached, _ in segment.records(segment.after):
            if reached.seq == end.seq:
                break
        if reached != end:
            yield Gap(segment, reached.seq + 1, end.seq)
        if segment.fresh_start:
            return
        end, checked = segment.after, checked + 1
