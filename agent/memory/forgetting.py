"""Forgetting a text removes each sentence that contains it, and all that was derived from them."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

from agent.errors import UsageError
from agent.memory.history import (
    ASSISTANT,
    HEADER,
    TOOLS,
    ChatSummary,
    Fact,
    HistoryFile,
    Turn,
    decode,
    encode,
)
from agent.memory.notes import Notes
from agent.search.words import sentences, spaced


@dataclass(frozen=True)
class Gone:
    at: datetime | None
    source: str  # a speaker, or a kind of record, such as "fact" or "agent"
    text: str


@dataclass
class Forgetting:
    text: str | None  # None for everything
    gone: list[Gone] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._phrase = "" if self.text is None else spaced(self.text)
        if self._phrase.isspace():
            raise UsageError(f"{self.text!r} has no word in it to forget.")

    def remains(self, history: HistoryFile, notes: Notes) -> Iterator[bytes]:
        """Yield the history without the text. Superseded facts go too, or one could return."""
        yield HEADER
        unanswered = deque[bool](maxlen=2)  # whether each mentions it; two chats can interleave
        summary, was_a_reply = notes.summary, False
        for _, line in history.lines():
            record = decode(line)
            if record is None and self.is_in(line):
                self.gone.append(Gone(None, "damaged line", line.decode(errors="replace").strip()))
            elif record is None:
                yield line.rstrip(b"\n") + b"\n"
            elif isinstance(record, Turn) and record.speaker == TOOLS:
                if any(unanswered) or self.mentions(record.text):  # it is removed whole
                    self.gone.append(Gone(record.at, record.speaker, record.text))
                else:
                    yield encode(record)
            elif isinstance(record, Turn):
                is_reply = record.speaker == ASSISTANT
                if is_reply and any(unanswered):  # a reply may paraphrase it
                    self.gone.append(Gone(record.at, record.speaker, record.text))
                else:
                    yield from self._rest_of(record, record.speaker)
                if was_a_reply and not is_reply:
                    unanswered.clear()  # what is left there never got a reply
                if not is_reply:
                    unanswered.append(self.mentions(record.text))
                elif unanswered:
                    unanswered.popleft()
                was_a_reply = is_reply
            elif isinstance(record, ChatSummary) and summary and record.at == summary.at:
                yield from self._rest_of(summary, "summary")  # the turns after it are not in it
                summary = None
        yield from map(encode, filter(self._keeps, notes.facts))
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
            yield encode(record)
            return
        parts = [found[0] for found in sentences(record.text)]
        rest = " ".join(part for part in parts if not self.mentions(part))
        if rest and not self.mentions(rest):  # or it runs across sentences, and they all go
            yield encode(replace(record, text=rest))
            parts = list(filter(self.mentions, parts))
        self.gone.append(Gone(record.at, source, " ".join(parts)))

    def mentions(self, text: str) -> bool:
        return self._phrase in spaced(text)
