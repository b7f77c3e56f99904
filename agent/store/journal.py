"""Write and read the journal, which is kept in numbered segments.

Each line is a JSON object that ends in a checksum chained to the one before. A segment's header
says where the last segment ended, and creating a segment fences off the writer of the one before.
A reader takes no lock, so it cannot slow the writer.
"""

import errno
import gzip
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from agent.common.errors import Pause, UsageError
from agent.common.fs import Disk, checkout_of, naming, read_quickly
from agent.state.apply import apply
from agent.state.base import FORMAT_VERSION, Frozen, refuse_newer, stated_version
from agent.state.events import CallStarted, Event, JobStarted, Journaled, StateSnapshot
from agent.state.model import AgentState
from agent.store.layout import AgentPaths

SEGMENT_BYTES = 1_000_000
WORTH_SEALING = 4096  # a smaller file takes one block of disk either way
# Git tracks nothing in a folder named .git, so no reset, checkout or stash takes this copy back.
UNTRACKED_COPY = ".git/head.json"
_NO_SUM = "00000000"
_ENDING = len(b',"sum":"00000000"}\n')
_HEAD_FORM = b'{"format_version":%d,"segment":%12d,"seq":%16d,"effect":%16d}'  # fixed width
_SEGMENT_NAME = re.compile(r"(\d+)\.jsonl(\.gz)?")

POLL_SECONDS = 0.1
PER_RECORD = 1_000_000  # far more events than a record can have


class Position(NamedTuple):
    """Marks the end of a record in the journal."""

    segment: int
    offset: int
    seq: int
    sum: str


ORIGIN = Position(0, 0, 0, _NO_SUM)


class Head(NamedTuple):
    """Repeats the journal's last position in `head.json`, which tells truncation from a crash."""

    segment: int
    seq: int
    effect: int  # the last record that let a tool or command start


@dataclass(frozen=True, kw_only=True, slots=True)
class _JournalLine(Frozen):
    seq: int
    events: list[Journaled]
    sum: str


class TakenOverError(Pause):
    def __init__(self) -> None:
        super().__init__("held", "Another process has taken this agent over, so this one stopped.")


class Journal:
    """Appends records to segments. Any thread may call its methods, but only one at a time."""

    def __init__(
        self, disk: Disk, folder: Path, end: Position, number: int, *, fresh_start: bool
    ) -> None:
        self.end = end
        self._disk, self._folder, self._fresh_start = disk, folder, fresh_start
        head = read_head(folder)
        self._last_effect = min(head.effect, end.seq) if head else 0
        self._descriptor: int | None = None
        disk.make_folder(folder)
        self._head = HeadFile(folder)
        try:
            if (inherited := segment_path(folder, end.segment)).exists():
                with naming(inherited):
                    disk.sync_file(inherited)
            self._claim(number)
        except BaseException:
            self.close()
            raise

    @property
    def is_full(self) -> bool:
        return self._size >= SEGMENT_BYTES

    def append(self, events: Sequence[Event]) -> None:
        """Write the events as one line, so that they are stored all together or not at all."""
        assert self._descriptor is not None
        self.check_ownership()
        encoded = b",".join(event.model_dump_json().encode() for event in events)
        line = add_sum(b'{"seq":%d,"events":[%b]}' % (self.end.seq + 1, encoded), self.end.sum)
        data = line if self._size else self._header() + line
        with naming(self._path):
            self._disk.write(self._descriptor, data)
            self._disk.sync(self._descriptor)
        self._size += len(data)
        self._fresh_start = False
        self.end = Position(self._number, self._size, self.end.seq + 1, _sum_of(line))
        if any(isinstance(event, CallStarted | JobStarted) for event in events):
            self._last_effect = self.end.seq
        self._head.note(Head(self._number, self.end.seq, self._last_effect))

    def check_ownership(self) -> None:
        """Raise if the journal is no longer ours. If it is, a later owner sees all so far."""
        # In this order: sealing writes the second name before it removes the first.
        if any(os.access(successor, os.F_OK) for successor in self._successors):
            raise TakenOverError
        with suppress(FileNotFoundError):
            if os.path.samestat(self._path.stat(), self._status):  # `git stash` can swap in a copy
                return
        cause = "The journal was removed or replaced while in use"
        raise OSError(errno.ENOENT, cause, str(self._path))

    def roll(self) -> None:
        """Continue in a new segment, which leaves behind the bytes of any failed write."""
        self.check_ownership()
        self._claim(self._number + 1)

    def roll_if_full(self) -> None:
        if self.is_full:
            self.roll()
            self.seal()

    def seal(self) -> None:
        """Compress the segments that are no longer written to."""
        for number in segment_numbers(self._folder):
            path = segment_path(self._folder, number)
            if number < self._number and path.exists() and path.stat().st_size > WORTH_SEALING:
                packed = gzip.compress(path.read_bytes(), compresslevel=3, mtime=0)
                self._disk.replace(sealed_path(self._folder, number), [packed])
                self._disk.remove(path)

    def _header(self) -> bytes:
        fields = {
            "format_version": FORMAT_VERSION,
            "after": self.end._asdict(),
            "fresh_start": self._fresh_start,  # earlier damage is known, and a snapshot follows
        }
        return add_sum(json.dumps(fields, separators=(",", ":")).encode())

    def _claim(self, number: int) -> None:
        path = segment_path(self._folder, number)
        try:
            with naming(path):
                descriptor = self._disk.create(path)
        except FileExistsError:
            raise TakenOverError from None
        self.close()
        self._descriptor, self._path, self._number, self._size = descriptor, path, number, 0
        self._status = os.fstat(descriptor)
        self._successors = (
            str(segment_path(self._folder, number + 1)),
            str(sealed_path(self._folder, number + 1)),
        )
        if sealed_path(self._folder, number).exists():  # later writers used it while we were paused
            self._disk.remove(path)
            raise TakenOverError
        with naming(path):
            self._disk.sync_folder(self._folder)

    def close(self) -> None:
        if self._descriptor is not None:
            descriptor, self._descriptor = self._descriptor, None
            with suppress(OSError):  # every record has been synced
                self._disk.close(descriptor)


class HeadFile:
    """Writes the head after each sync. It is never synced itself, so it may lag but never leads.

    Inside a repository there is a second copy, which shows that git has put back an earlier state.
    The files are opened each time, so that a sleeping agent holds no descriptor.
    """

    def __init__(self, journal: Path) -> None:
        self._paths, self._sized = [str(journal / "head.json")], False
        copy = journal / UNTRACKED_COPY
        if copy.exists() or checkout_of(journal.parent):
            copy.parent.mkdir(mode=0o700, exist_ok=True)
            self._paths.append(str(copy))
        for path in self._paths:
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))

    def note(self, head: Head) -> None:
        line = add_sum(_HEAD_FORM % (FORMAT_VERSION, *head))
        with suppress(OSError):  # the journal is complete without it
            for path in self._paths:
                descriptor = os.open(path, os.O_WRONLY)
                try:
                    os.write(descriptor, line)
                    if not self._sized:
                        os.ftruncate(descriptor, len(line))
                finally:
                    os.close(descriptor)
            self._sized = True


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

    def offset_after(self, position: Position) -> int:
        return position.offset if position.segment == self.number else self.data.find(b"\n") + 1

    def records(self, after: Position) -> Iterator[tuple[Position, bytes]]:
        """Yield the valid records after a position in this segment or the one before it."""
        start = self.offset_after(after)
        while end := self.data.find(b"\n", start) + 1:
            line = self.data[start:end]
            if not is_sound(line, after.sum):
                return
            after, start = Position(self.number, end, after.seq + 1, _sum_of(line)), end
            yield after, line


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
        rest = last.data[last.offset_after(self.end) :]
        if rest[:-1].count(b"\n") or any(unreached.values()):
            self.broken = last.path
        elif rest:
            self.torn = last.path
        for number in unreached:
            segment = Segment.read(self.journal, number)
            if segment.after is None and segment.data[:-1].count(b"\n") > 1:
                self.broken = segment.path


def history_gaps(
    journal: Path, end: Position, most_segments: int | None
) -> Iterator[tuple[Segment, int | None, int]]:
    """Yield each damaged segment, newest first, with its first (if known) and last lost record."""
    checked = 0
    while end.segment and checked != most_segments:
        segment = Segment.read(journal, end.segment)
        if segment.after is None:
            yield segment, None, end.seq
            return
        reached = segment.after
        for reached, _ in segment.records(segment.after):
            if reached.seq == end.seq:
                break
        if reached != end:
            yield segment, reached.seq + 1, end.seq
        if segment.fresh_start:
            return
        end, checked = segment.after, checked + 1


def read_head(journal: Path) -> Head | None:
    heads = []
    for name in ("head.json", UNTRACKED_COPY):
        with suppress(OSError):
            if is_sound(line := read_quickly(f"{journal}/{name}")):
                fields = json.loads(line)
                heads.append(Head(fields["segment"], fields["seq"], fields["effect"]))
    return max(heads, default=None)


def segment_path(journal: Path, number: int) -> Path:
    return journal / f"{number:06d}.jsonl"


def sealed_path(journal: Path, number: int) -> Path:
    return journal / f"{number:06d}.jsonl.gz"


def segment_numbers(journal: Path) -> list[int]:
    if not journal.is_dir():
        return []
    names = (_SEGMENT_NAME.fullmatch(path.name) for path in journal.iterdir())
    return sorted({int(name[1]) for name in names if name})


def add_sum(json_object: bytes, previous: str = _NO_SUM) -> bytes:
    body = json_object[:-1]
    return b'%b,"sum":"%08x"}\n' % (body, zlib.crc32(body, int(previous, 16)))


def is_sound(line: bytes, previous: str = _NO_SUM) -> bool:
    return line == add_sum(line[:-_ENDING] + b"}", previous)


def decode(line: bytes) -> Sequence[Event]:
    return _JournalLine.model_validate_json(line).events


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


def _sum_of(line: bytes) -> str:
    return line[-11:-3].decode()


def _contents(journal: Path, number: int) -> tuple[Path, bytes]:
    plain, sealed = segment_path(journal, number), sealed_path(journal, number)
    with suppress(FileNotFoundError):
        return plain, plain.read_bytes()
    try:
        return sealed, gzip.decompress(sealed.read_bytes())
    except FileNotFoundError:
        return plain, b""
    except (gzip.BadGzipFile, EOFError, zlib.error):
        return sealed, b""
