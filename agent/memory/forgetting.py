"""What goes when a text is forgotten: each sentence that has it, and what was made of those."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime

from agent.errors import UsageError
from agent.memory.history import ASSISTANT, HEADER, Fact, History, Summary, Turn, decode, encode
from agent.memory.notes import Notes
from agent.search.words import sentences, spaced


@dataclass(frozen=True)
class Gone:
    at: datetime | None
    source: str  # a speaker, "fact", "summary" or "damaged line"
    text: str


@dataclass
class Forgetting:
    text: str | None  # None for everything
    gone: list[Gone] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._phrase = "" if self.text is None else spaced(self.text)
        if self._phrase.isspace():
            raise UsageError(f"{self.text!r} has no word in it to forget.")

    def remains(self, history: History, notes: Notes) -> Iterator[bytes]:
        """The history without it. Superseded facts go too, or one could come back as current."""
        yield HEADER
        answers_it = False
        for _, line in history.lines():
            record = decode(line)
            if record is None:
                text = line.decode(errors="replace")
                if self._mentions(text) or self._mentions(text.replace("\\n", " ")):
                    self.gone.append(Gone(None, "damaged line", text.strip()))
                else:
                    yield line.rstrip(b"\n") + b"\n"
            elif isinstance(record, Turn):
                if answers_it and record.speaker == ASSISTANT:  # it may say the same in other words
                    self.gone.append(Gone(record.at, record.speaker, record.text))
                else:
                    yield from self._rest_of(record, record.speaker)
                answers_it = record.speaker != ASSISTANT and self._mentions(record.text)
        yield from map(encode, filter(self._keeps, notes.facts))
        if notes.summary:
            yield from self._rest_of(notes.summary, "summary")

    def _keeps(self, fact: Fact) -> bool:
        if goes := self._mentions(f"{fact.key} {fact.value} {fact.quote}"):
            self.gone.append(Gone(fact.at, "fact", f"{fact.key}: {fact.value}"))
        return not goes

    def _rest_of(self, record: Turn | Summary, source: str) -> Iterator[bytes]:
        if not self._mentions(record.text):
            yield encode(record)
            return
        parts = [found[0] for found in sentences(record.text)]
        rest = " ".join(part for part in parts if not self._mentions(part))
        if rest and not self._mentions(rest):  # or it runs across sentences, and they all go
            yield encode(record.but(text=rest))
            parts = list(filter(self._mentions, parts))
        self.gone.append(Gone(record.at, source, " ".join(parts)))

    def _mentions(self, text: str) -> bool:
        return self._phrase in spaced(text)
