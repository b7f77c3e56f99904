"""Read, repair and change one user's files, and forget what the user asks to have forgotten."""

import errno
import json
import sqlite3
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from agent.common.errors import UsageError, explain
from agent.common.fs import Disk, Lock
from agent.common.redaction import Redactor
from agent.common.search import sentences, spaced
from agent.memory import records
from agent.memory.index import Hit, TurnIndex, open_index
from agent.memory.records import ChatSummary, Fact, HistoryFile, MemoryRecord, Notes, Turn
from agent.state.base import FORMAT_VERSION, refuse_newer, stated_version
from agent.store.ownership import keep_from_git

LEASE_SECONDS = 10
WAIT_SECONDS = 60
REFRESH_BYTES = 16_000  # of history, after which `add` brings the derived files up to date
T = TypeVar("T")


@dataclass(frozen=True)
class Gone:
    at: datetime | None
    source: str  # a speaker, or a kind of record, such as "fact" or "agent"
    text: str


@dataclass
class Forgetting:
    """Forgetting a text removes each sentence that has it, and all that derives from those."""

    text: str | None  # None for everything
    gone: list[Gone] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._phrase = "" if self.text is None else spaced(self.text)
        if self._phrase.isspace():
            raise UsageError(f"{self.text!r} has no word in it to forget.")

    def remains(self, history: HistoryFile, notes: Notes) -> Iterator[bytes]:
        """Yield the history without the text. Superseded facts go too, or one could return."""
        yield records.HEADER
        unanswered = deque[bool](maxlen=2)  # whether each mentions it; two chats can interleave
        summary, was_a_reply = notes.summary, False
        for _, line in history.lines():
            record = records.decode(line)
            if record is None and self.is_in(line):
                self.gone.append(Gone(None, "damaged line", line.decode(errors="replace").strip()))
            elif record is None:
                yield line.rstrip(b"\n") + b"\n"
            elif isinstance(record, Turn):
                is_reply = record.speaker == records.ASSISTANT
                is_calls = record.speaker == records.TOOLS
                may_paraphrase = (is_reply or is_calls) and any(unanswered)
                if may_paraphrase or (is_calls and self.mentions(record.text)):  # it goes whole
                    self.gone.append(Gone(record.at, record.speaker, record.text))
                else:
                    yield from self._rest_of(record, record.speaker)
                if is_reply and unanswered:
                    unanswered.popleft()
                elif not (is_reply or is_calls):
                    if was_a_reply:
                        unanswered.clear()  # what is left there never got a reply
                    unanswered.append(self.mentions(record.text))
                was_a_reply = was_a_reply if is_calls else is_reply
            elif isinstance(record, ChatSummary) and summary and record.at == summary.at:
                yield from self._rest_of(summary, "summary")  # the turns after it are not in it
                summary = None
        yield from map(records.encode, filter(self._keeps, notes.facts))
        if summary:
            yield from self._rest_of(summary, "summary")

    def copies(self, folder: Path) -> list[Path]:
        """Find the saved copies of damaged files that contain the text."""
        found = [path for path in sorted(folder.glob("*")) if self.is_in(path.read_bytes())]
        self.gone += (Gone(None, "damaged copy", path.name) for path in found)
        return found

    def is_in(self, data: bytes) -> bool:
        text = data.replace(b"\0", b"").decode(errors="replace")
        return self.mentions(text) or self.mentions(text.replace("\\n", " "))

    def _keeps(self, fact: Fact) -> bool:
        if goes := self.mentions(f"{fact.key} {fact.value} {fact.quote}"):
            self.gone.append(Gone(fact.at, "fact", f"{fact.key}: {fact.value}"))
        return not goes

    def _rest_of(self, record: Turn | ChatSummary, source: str) -> Iterator[bytes]:
        if not self.mentions(record.text):
            yield records.encode(record)
            return
        parts = [found[0] for found in sentences(record.text)]
        rest = " ".join(part for part in parts if not self.mentions(part))
        if rest and not self.mentions(rest):  # or it runs across sentences, and they all go
            yield records.encode(replace(record, text=rest))
            parts = list(filter(self.mentions, parts))
        self.gone.append(Gone(record.at, source, " ".join(parts)))

    def mentions(self, text: str) -> bool:
        return self._phrase in spaced(text)


class UserStore:
    """The store takes the user's lock and reads afresh at each call, so that chats can overlap."""

    def __init__(
        self,
        dir: Path,
        user: str,
        disk: Disk,
        redactor: Redactor,
        announce: Callable[[str], object],
    ) -> None:
        self.user, self.folder = user, records.user_folder(dir, user)
        self._disk, self._redactor, self._announce = disk, redactor, cache(announce)  # each once
        self._history = HistoryFile(self.folder / "history.jsonl", disk, self._announce)
        self._notes, self._index = self.folder / "memory.json", self.folder / "index.sqlite"
        self._keep_from_git = cache(lambda: keep_from_git(dir, Path.cwd(), None, self._announce))
        self._damaged = self.folder / "damaged"
        self._intent, self._next = self.folder / "forgetting.json", self.folder / "next.jsonl"

    def add(self, record: MemoryRecord) -> None:
        with self._locked():
            before = self._history.end.offset
            if not before:
                self._current().save(self._notes, self._disk)
            self._keep_from_git()
            self._history.append([self._redactor.model(record)])
            if self._history.end.offset // REFRESH_BYTES > before // REFRESH_BYTES:
                with suppress(OSError):  # the record is safe, and these catch up later
                    self._current()
                    self._with_index(lambda _: None)

    def add_reply(self, turn: Turn) -> None:
        """Store a reply, unless it is stored already or every turn has been forgotten since."""
        clean = self._redactor.model(turn)
        self.learn([clean], lambda notes: bool(notes.turns) and clean not in notes.recent)

    def set_fact(self, key: str, value: str, at: datetime) -> None:
        known = {spaced(fact.key): fact.key for fact in self.notes().facts}
        self.add(Fact(at=at, key=known.get(spaced(key), key), value=value, corrected=True))

    def export(self) -> dict[str, Any]:
        """Return the whole memory, including superseded facts and summaries, and damaged data."""
        notes, lines, copies = Notes(), list[bytes](), list[bytes]()
        if self.folder.exists():
            with self._locked():
                notes, lines = self._current(), [line for _, line in self._history.lines()]
                copies = [path.read_bytes() for path in sorted(self._damaged.glob("*"))]
        decoded = list(map(records.decode, lines))
        damaged = [line for line, record in zip(lines, decoded, strict=True) if not record]
        superseded = (r for r in decoded if r and not isinstance(r, Turn) and r not in notes.learnt)
        return {
            "user": self.user,
            **notes.model_dump(mode="json", include={"facts", "summary"}),
            "turns": [one.model_dump(mode="json") for one in decoded if isinstance(one, Turn)],
            "superseded": [one.model_dump(mode="json") for one in superseded],
            "damaged": [data.decode(errors="replace") for data in (*damaged, *copies)],
        }

    def learn(self, derived: Sequence[MemoryRecord], still_holds: Callable[[Notes], bool]) -> None:
        """Add what was derived from earlier notes, unless its source has been forgotten since."""
        if not self.folder.exists():
            return
        with self._locked():
            if still_holds(notes := self._current()):
                # A correction outranks what is only now extracted from an earlier turn.
                set_at = {fact.key: fact.at.timestamp() for fact in notes.facts if fact.corrected}
                facts = (one for one in derived if isinstance(one, Fact))
                late = [fact for fact in facts if fact.at.timestamp() < set_at.get(fact.key, 0)]
                self._history.append(self._redactor.model(r) for r in derived if r not in late)
                self._current()

    def amend(self, change: Callable[[Notes], Notes]) -> None:
        if not self.folder.exists():
            return
        with self._locked():
            if (changed := change(notes := self._current())) != notes:
                changed.save(self._notes, self._disk)

    def notes(self) -> Notes:
        if not self.folder.exists():
            return Notes()
        with self._locked():
            return self._current()

    def search(self, query: str, k: int, *, statements_only: bool, context: bool) -> list[Hit]:
        if not self.folder.exists():
            return []
        with self._locked():
            search = partial(TurnIndex.search, statements_only=statements_only, context=context)
            return self._with_index(lambda index: search(index, query, k))

    def forget(self, text: str | None, *, dry_run: bool) -> list[Gone]:
        forgetting = Forgetting(text)
        if not self.folder.exists():
            return []
        with self._locked():
            if dry_run:
                list(forgetting.remains(self._history, self._current()))
                forgetting.copies(self._damaged)
                return forgetting.gone
            intent = {"format_version": FORMAT_VERSION, "text": text}
            self._disk.replace(self._intent, [json.dumps(intent).encode()])
            self._finish_forgetting(forgetting)
        for folder in (self.folder / records.TURNS_FOLDER, self.folder):
            with suppress(OSError):
                folder.rmdir()  # if nothing is left
        return forgetting.gone

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._disk.make_folder(self.folder)
        busy = OSError(errno.EBUSY, "Another process holds it", str(self.folder))
        with Lock(self.folder / "lock", LEASE_SECONDS).held(WAIT_SECONDS, busy):
            for path in filter(Path.exists, (self._history.path, self._notes)):
                with path.open("rb") as file:
                    refuse_newer(stated_version(file.read(100)), path)
            if self._intent.exists() or self._next.exists():
                self._finish_forgetting(self._interrupted())
            yield

    def _current(self) -> Notes:
        """Return the notes, repaired if necessary, and brought up to the end of the history."""
        stored = notes = self._stored_notes()
        if notes and not self._history.reaches(notes.history):
            notes = self._reconciled(notes)
        notes, end = notes or Notes(), self._history.end
        later = (record for _, record in self._history.records(notes.history.offset))
        notes = replace(notes.after(later), history=end)
        if notes != stored and end.offset:
            notes.save(self._notes, self._disk)
        return notes

    def _stored_notes(self) -> Notes | None:
        try:
            notes = records.read_notes(self._notes)
        except ValueError as error:
            cause = explain(error) if isinstance(error, ValidationError) else "it is not UTF-8"
            kept = self._damaged / f"{time.time_ns()}-{self._notes.name}"
            self._disk.make_folder(kept.parent)
            self._disk.rename(self._notes, kept)
            self._announce(
                f"The memory file is damaged ({cause}). It is kept as {kept}, "
                "and rebuilt from the history."
            )
            return None
        if notes is None and self._history.end.offset:
            self._announce(
                f"{self._notes} is missing or empty: no earlier context is in it. "
                "The history is still there, so it is rebuilt from that; --forget erases both."
            )
        return notes

    def _reconciled(self, notes: Notes) -> Notes:
        """Restore from the notes what the history lacks, after it was cut or edited."""
        turns = (one for _, one in self._history.records() if isinstance(one, Turn))
        held = {(turn.at, turn.speaker) for turn in turns}
        lost = [turn for turn in notes.recent if (turn.at, turn.speaker) not in held]
        self._history.append([*lost, *notes.learnt])
        self._announce(
            f"{self._history.path} was cut or edited. The facts, the summary and {len(lost)} "
            f"recent turns are put back from {self._notes.name}."
        )
        found = Notes().after(record for _, record in self._history.records())
        recent = tuple(sorted(found.recent, key=lambda turn: turn.at.timestamp()))
        return replace(notes, recent=recent, turns=found.turns, history=self._history.end)

    def _with_index(self, use: Callable[[TurnIndex], T]) -> T:
        # A garbled index can hold any value anywhere.
        garbled = (sqlite3.DatabaseError, ValueError, TypeError)
        with suppress(*garbled), open_index(self._index, self._history) as index:
            return use(index)
        self._remove("index.sqlite*")
        try:
            with open_index(self._index, self._history) as index:
                return use(index)
        except sqlite3.OperationalError as error:
            raise OSError(errno.EIO, str(error), str(self._index)) from None

    def _interrupted(self) -> Forgetting | None:
        if not self._intent.exists():
            return None
        try:
            text = json.loads(self._intent.read_bytes())["text"]
        except (ValueError, LookupError):
            self._disk.remove(self._intent)
            self._announce("A --forget was cut off, and its record is damaged. Run it again.")
            return None
        self._announce("Finishing a --forget that was cut off.")
        return Forgetting(text)

    def _finish_forgetting(self, forgetting: Forgetting | None) -> None:
        """Commit by writing `next.jsonl`, and then take steps that can each be repeated."""
        if not self._next.exists():
            if forgetting is None:
                return
            self._disk.replace(self._next, forgetting.remains(self._history, self._current()))
        remains = HistoryFile(self._next, self._disk, lambda _: None)
        notes = Notes().after(record for _, record in remains.records())
        with suppress(ValueError):  # the old notes are damaged
            earlier = records.read_notes(self._notes) or Notes()
            withheld = earlier.withheld_among(record for _, record in remains.records())
            notes = replace(notes, requests_made=earlier.requests_made, withheld=withheld)
        replace(notes, history=remains.end).save(self._notes, self._disk)
        for copy in forgetting.copies(self._damaged) if forgetting else ():
            self._disk.remove(copy)
            self._disk.sync_folder(self._damaged)
        with suppress(OSError):
            self._damaged.rmdir()
        self._remove("index.sqlite*", ".*.tmp", self._intent.name)
        if any(remains.lines()):
            self._disk.rename(self._next, self._history.path)
        else:
            self._remove(self._history.path.name, self._notes.name)
            self._disk.remove(self._next)
        self._disk.sync_folder(self.folder)

    def _remove(self, *patterns: str) -> None:
        for pattern in patterns:
            for path in self.folder.glob(pattern):
                self._disk.remove(path)
        self._disk.sync_folder(self.folder)
