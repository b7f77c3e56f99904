"""`history.jsonl`: a line for each turn, fact and summary. The other files derive from it."""

import codecs
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from operator import not_
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, TypeAdapter, ValidationError

from agent.errors import UsageError
from agent.fs import Disk
from agent.state.base import FORMAT_VERSION, Frozen
from agent.state.versions import stated_version

HEADER = b'{"format_version":%d}\n' % FORMAT_VERSION
USER, ASSISTANT = "user", "assistant"
TOOLS = "tool calls"  # as a speaker: those that were made for the reply that follows
MOST_CHARACTERS = 100_000  # of one turn


@dataclass(frozen=True, kw_only=True, slots=True)
class Turn(Frozen):
    type: Literal["turn"] = "turn"
    at: datetime  # as it was given; without a zone, it is local time
    speaker: str
    text: str


@dataclass(frozen=True, kw_only=True, slots=True)
class Fact(Frozen):
    type: Literal["fact"] = "fact"
    at: datetime = field(default_factory=lambda: datetime.now().astimezone())  # if typed in by hand
    key: str
    value: str
    quote: str = ""  # the user's own sentence
    corrected: Annotated[bool, Field(exclude_if=not_)] = False  # by `set_fact`

    @property
    def text(self) -> str:
        return f"{self.key}: {self.value} {self.quote}".strip()


@dataclass(frozen=True, kw_only=True, slots=True)
class ChatSummary(Frozen):
    type: Literal["summary"] = "summary"
    at: datetime
    text: str


MemoryRecord = Turn | Fact | ChatSummary
_RECORD: TypeAdapter[MemoryRecord] = TypeAdapter(
    Annotated[MemoryRecord, Field(discriminator="type")]
)


@dataclass(frozen=True, kw_only=True, slots=True)
class Bookmark(Frozen):
    """How far a derived file has read. The checksum detects a change to the history."""

    offset: NonNegativeInt = 0
    crc: NonNegativeInt = 0


def check_length(text: object) -> None:
    if not isinstance(text, str):
        raise UsageError("A turn must be text.")
    if len(text) > MOST_CHARACTERS:
        raise UsageError(f"A turn is over the limit of {MOST_CHARACTERS:,} characters.")


def encode(record: MemoryRecord) -> bytes:
    return record.model_dump_json().encode() + b"\n"


def decode(line: bytes) -> MemoryRecord | None:
    try:
        return _RECORD.validate_json(line.removeprefix(codecs.BOM_UTF8))
    except ValidationError:
        return None


class HistoryFile:
    def __init__(self, path: Path, disk: Disk, announce: Callable[[str], object]) -> None:
        self.path, self._disk, self._announce = path, disk, announce

    @property
    def end(self) -> Bookmark:
        size = self.path.stat().st_size if self.path.exists() else 0
        return Bookmark(offset=size, crc=zlib.crc32(self._before(size)))

    def reaches(self, place: Bookmark) -> bool:
        return zlib.crc32(self._before(place.offset)) == place.crc

    def append(self, records: Iterable[MemoryRecord]) -> None:
        data = b"".join(map(encode, records))
        if not (size := self.end.offset):
            return self._disk.replace(self.path, [HEADER, data])
        is_torn = not self._before(size).endswith(b"\n")
        return self._disk.append(self.path, b"\n" + data if is_torn else data)

    def lines(self, offset: int = 0) -> Iterator[tuple[int, bytes]]:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            file.seek(offset)
            for line in file:
                if line.strip() and (offset or stated_version(line) is None):
                    yield offset, line
                offset += len(line)

    def records(self, offset: int = 0) -> Iterator[tuple[int, MemoryRecord]]:
        unreadable = []
        for start, line in self.lines(offset):
            if record := decode(line):
                yield start, record
            else:
                unreadable.append(start)
        if unreadable:
            self._announce(
                f"{self.path} is damaged or torn in {len(unreadable)} of its lines, the first at "
                f"byte {unreadable[0]}. They are left in place, and skipped."
            )

    def turn_at(self, offset: int) -> Turn | None:
        record = decode(next(self.lines(offset), (0, b""))[1])
        return record if isinstance(record, Turn) else None

    def _before(self, offset: int) -> bytes:
        if not self.path.exists():
            return b""
        with self.path.open("rb") as file:
            return file.read(offset - file.seek(max(offset - 500, 0)))
