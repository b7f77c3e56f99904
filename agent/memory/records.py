"""Each user has a folder of their own, whatever their name, and these are the records in it.

The module imports no model client, since every `Agent` needs it.
"""

import asyncio
import codecs
import getpass
import hashlib
import os
import re
import unicodedata
import zlib
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from operator import not_
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import unquote

from pydantic import Field, NonNegativeInt, TypeAdapter, ValidationError

from agent.common.errors import Pause, UsageError
from agent.common.fs import Disk
from agent.state.base import FORMAT_VERSION, Frozen, stated_version
from agent.state.model import Usage

LONGEST_FOLDER = 120  # bytes
TURNS_FOLDER = "turns"
USUAL_CONVERSATION = "chat"
HEADER = b'{"format_version":%d}\n' % FORMAT_VERSION
USER = "user"
ASSISTANT = "assistant"
TOOLS = "tool calls"  # as a speaker: those that were made for the reply that follows
MOST_CHARACTERS = 100_000  # of one turn
RECENT_TURNS = 24
MOST_FACTS = 50  # past this the oldest goes, and search still finds its sentence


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
    """A bookmark says how far a derived file has read. Its checksum detects a changed history."""

    offset: NonNegativeInt = 0
    crc: NonNegativeInt = 0


class HistoryFile:
    """`history.jsonl` has a line for each turn, fact and summary. Other files derive from it."""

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


@dataclass(frozen=True, kw_only=True, slots=True)
class Notes(Frozen):
    """`memory.json` has the current facts, summary and recent turns. A person may edit it."""

    format_version: int = FORMAT_VERSION
    facts: tuple[Fact, ...] = ()
    summary: ChatSummary | None = None
    recent: tuple[Turn, ...] = ()
    turns: NonNegativeInt = 0
    unsummarised: NonNegativeInt = 0
    unexamined: tuple[datetime, ...] = ()  # the turns whose facts are still to be extracted
    # By a provider's URL, digests of the texts that its content filter refuses.
    withheld: dict[str, tuple[str, ...]] = field(default_factory=dict)
    requests_made: NonNegativeInt = 0  # for approvals, in turns that have ended
    history: Bookmark = field(default_factory=Bookmark)

    @property
    def learnt(self) -> tuple[MemoryRecord, ...]:
        return (*self.facts, self.summary) if self.summary else self.facts

    @property
    def summary_text(self) -> str:
        return self.summary.text if self.summary else ""

    def shown(self, user: str) -> dict[str, Any]:
        return {"user": user, **self.model_dump(include={"facts", "summary", "recent", "turns"})}

    def may_send(self, url: str) -> Callable[[str], bool]:
        withheld = set(self.withheld.get(url, ()))
        return lambda text: not withheld or _digest(text) not in withheld

    def withholding(self, url: str, texts: Iterable[str]) -> "Notes":
        digests = dict.fromkeys((*self.withheld.get(url, ()), *map(_digest, texts)))
        return replace(self, withheld=self.withheld | {url: tuple(digests)})

    def withheld_among(self, records: Iterable[MemoryRecord]) -> dict[str, tuple[str, ...]]:
        """Return `withheld` without a trace of any text that is not in these records."""
        listed = {digest for digests in self.withheld.values() for digest in digests}
        left = listed and listed.intersection(_digest(record.text) for record in records)
        kept = {url: tuple(sorted(left & {*digests})) for url, digests in self.withheld.items()}
        return {url: digests for url, digests in kept.items() if digests}

    def only(self, keeps: Callable[[str], bool]) -> "Notes":
        """Keep, for a prompt, only the facts, summary and turns whose text passes."""
        return replace(
            self,
            facts=tuple(fact for fact in self.facts if keeps(fact.text)),
            summary=self.summary if keeps(self.summary_text) else None,
            recent=tuple(turn for turn in self.recent if keeps(turn.text)),
        )

    def after(self, records: Iterable[MemoryRecord]) -> "Notes":
        facts, recent = {fact.key: fact for fact in self.facts}, list(self.recent)
        summary, turns, unsummarised = self.summary, self.turns, self.unsummarised
        for record in records:
            if isinstance(record, Turn):
                recent = [*recent[1 - RECENT_TURNS :], record]
                turns, unsummarised = turns + 1, unsummarised + 1
            elif isinstance(record, Fact):
                facts.pop(record.key, None)  # the newest comes last
                facts[record.key] = record
            else:
                summary, unsummarised = record, 0
        return replace(
            self,
            facts=tuple(facts.values())[-MOST_FACTS:],
            summary=summary,
            recent=tuple(recent),
            turns=turns,
            unsummarised=unsummarised,
        )

    def save(self, path: Path, disk: Disk) -> None:
        current = replace(self, format_version=FORMAT_VERSION)  # it may have been an older one
        disk.replace(path, [current.model_dump_json(indent=2).encode(), b"\n"])


@dataclass
class SharedByChats:
    """The chats of one `Agent` object share their spending, outages and stops, in memory."""

    usage: Usage = field(default_factory=Usage)
    down_until: dict[int, datetime] = field(default_factory=dict)  # as a `ModelGroup` has it
    stops: set[Callable[[], object]] = field(default_factory=set)  # one for each running turn

    def stop(self) -> bool:
        """Stop the running turns, from any thread. Return whether there were any."""
        for stop in (stops := self.stops.copy()):
            with suppress(RuntimeError):  # its loop has ended
                stop()
        return bool(stops)

    @asynccontextmanager
    async def turn(self, seconds: float | None) -> AsyncIterator[None]:
        """Cancel the block and raise Pause after `seconds`, or when `stop` is called."""
        timeout, is_stopped = asyncio.timeout(seconds), False

        def expire() -> None:
            nonlocal is_stopped
            if stop in self.stops and not timeout.expired():
                is_stopped = True
                timeout.reschedule(0)

        self.stops.add(stop := partial(asyncio.get_running_loop().call_soon_threadsafe, expire))
        try:
            async with timeout:
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
            if is_stopped:
                raise Pause("stopped", "The turn was stopped.") from None
            raise Pause("timeout", f"The turn had no reply within {seconds:g} s.") from None
        finally:
            self.stops.discard(stop)


def user_name(given: object) -> str:
    if not isinstance(given, str | None):
        raise UsageError(f"user must be text, and {given!r} is not.")
    name = unicodedata.normalize("NFC", _login_name() if given is None else given).strip()
    if not name or any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        raise UsageError(f"{name!r} cannot be a user's name: it is empty, or is not plain text.")
    return name


def user_folder(dir: Path, user: str) -> Path:
    name = re.sub(r"^\.|[^\w.-]", lambda found: "%" + found[0].encode().hex("%").upper(), user)
    if len(name.encode()) > LONGEST_FOLDER:
        name = f"{name[:20]}~{hashlib.sha256(user.encode()).hexdigest()[:32]}"
    users = dir / "users"
    others = [path.name for path in users.iterdir()] if users.is_dir() else []
    for other in () if name in others else others:
        if other.casefold() == name.casefold():  # on macOS the two would be one folder
            raise UsageError(
                f"The name {user!r} differs only by letter case from that of the user "
                f"{unquote(other)!r}. Use that name, or choose another."
            )
    if _is_foreign(users / name):
        raise UsageError(f"{users / name} holds files that are not Stayer's. Choose another --dir.")
    return users / name


def turn_folder(of_the_user: Path, conversation: str) -> Path:
    """Return the folder in which a turn with tools is kept until it ends."""
    return of_the_user / TURNS_FOLDER / conversation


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


def read_notes(path: Path) -> Notes | None:
    """Read the notes, or None if the file is missing or empty. Damage raises ValueError."""
    data = path.read_bytes() if path.exists() else b""
    text = data.decode("utf-8-sig").strip()
    return None if text in ("", "{}", "[]") else Notes.model_validate_json(text)


def _is_foreign(folder: Path) -> bool:
    """Return whether a folder is another program's. Stayer's own is private, or has its keys."""
    if not folder.is_dir() or not folder.stat().st_mode & 0o077:
        return False
    start = b""
    for path in filter(Path.is_file, (folder / "history.jsonl", folder / "memory.json")):
        with path.open("rb") as file:
            start += file.read(1000)
    keys = set(re.findall(rb'"(\w+)"\s*:', start))
    return bool(keys) and keys.isdisjoint((b"format_version", b"facts", b"summary", b"recent"))


def _login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container may run under an id that has no name
        return f"uid-{os.getuid()}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
