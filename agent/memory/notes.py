"""`memory.json`: the current facts, the summary and the recent turns. A person may edit it."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt

from agent.fs import Disk
from agent.memory.history import Bookmark, ChatSummary, Fact, MemoryRecord, Turn
from agent.state.base import FORMAT_VERSION, Frozen

RECENT_TURNS = 24
MOST_FACTS = 50  # past this the oldest goes, and search still finds its sentence


@dataclass(frozen=True, kw_only=True, slots=True)
class Notes(Frozen):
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
        """`withheld`, without a trace of any text that is not in these records."""
        listed = {digest for digests in self.withheld.values() for digest in digests}
        left = listed and listed.intersection(_digest(record.text) for record in records)
        kept = {url: tuple(sorted(left & {*digests})) for url, digests in self.withheld.items()}
        return {url: digests for url, digests in kept.items() if digests}

    def only(self, keeps: Callable[[str], bool]) -> "Notes":
        """A view for a prompt, with the facts, summary and turns whose text passes."""
        return replace(
            self,
            facts=tuple(fact for fact in self.facts if keeps(fact.text)),
            summary=self.summary if keeps(self.summary_text) else None,
            recent=tuple(turn for turn in self.recent if keeps(turn.text)),
        )

    def after(self, records: Iterable[MemoryRecord]) -> "Notes":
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


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def read_notes(path: Path) -> Notes | None:
    """None if the file is missing or holds nothing, and ValueError if it is damaged."""
    data = path.read_bytes() if path.exists() else b""
    text = data.decode("utf-8-sig").strip()
    return None if text in ("", "{}", "[]") else Notes.model_validate_json(text)
