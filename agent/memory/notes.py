"""`memory.json`: the current facts, the summary and the recent turns. A person may edit it."""

from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

from pydantic import NonNegativeInt

from agent.fs import Disk
from agent.memory.history import Fact, Place, Record, Summary, Turn
from agent.state.base import FORMAT_VERSION, Frozen

RECENT_TURNS = 24
MOST_FACTS = 50  # past this the oldest goes, and search still finds its sentence


class Notes(Frozen):
    format_version: int = FORMAT_VERSION
    facts: tuple[Fact, ...] = ()
    summary: Summary | None = None
    recent: tuple[Turn, ...] = ()
    turns: NonNegativeInt = 0
    unsummarised: NonNegativeInt = 0
    unexamined: tuple[datetime, ...] = ()  # the turns whose facts are still to be extracted
    history: Place = Place()

    @property
    def learnt(self) -> tuple[Record, ...]:
        return (*self.facts, self.summary) if self.summary else self.facts

    @property
    def summary_text(self) -> str:
        return self.summary.text if self.summary else ""

    def after(self, records: Iterable[Record]) -> "Notes":
        facts, recent = {fact.key: fact for fact in self.facts}, list(self.recent)
        summary, unsummarised = self.summary, self.unsummarised
        turns = self.turns
        for record in records:
            if isinstance(record, Turn):
                recent = [*recent[1 - RECENT_TURNS :], record]
                turns, unsummarised = turns + 1, unsummarised + 1
            elif isinstance(record, Fact):
                facts.pop(record.key, None)  # the newest comes last
                facts[record.key] = record
            else:
                summary, unsummarised = record, 0
        return self.but(
            facts=tuple(facts.values())[-MOST_FACTS:],
            summary=summary,
            recent=tuple(recent),
            turns=turns,
            unsummarised=unsummarised,
        )

    def save(self, path: Path, disk: Disk) -> None:
        disk.replace(path, [self.model_dump_json(indent=2).encode(), b"\n"])


def read_notes(path: Path) -> Notes | None:
    """None if the file is missing or holds nothing, and ValueError if it is damaged."""
    data = path.read_bytes() if path.exists() else b""
    text = data.decode("utf-8-sig").strip()
    return None if text in ("", "{}", "[]") else Notes.model_validate_json(text)
