"""The public API for one user's memory."""

from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar

from pydantic import ValidationError

from agent.errors import UsageError, explain
from agent.fs import Disk, PathLike
from agent.memory.forgetting import Gone
from agent.memory.history import USER, Fact, Turn
from agent.memory.names import user_name
from agent.memory.notes import Notes
from agent.memory.store import UserStore
from agent.settings import load_settings
from agent.state.clean import Cleaner

MOST_CHARACTERS = 100_000  # of one turn


def check_length(text: str) -> None:
    if len(text) > MOST_CHARACTERS:
        raise UsageError(f"A turn is over the limit of {MOST_CHARACTERS:,} characters.")


def shown_notes(user: str, notes: Notes) -> dict[str, Any]:
    return {"user": user, **notes.model_dump(include={"facts", "summary", "recent", "turns"})}


class Memory:
    """What a user has said, in the folder where agents are kept. It needs no model.

    `on_notice` is called with a sentence for each repair.
    """

    _disk: ClassVar[Disk] = Disk()

    def __init__(
        self,
        dir: PathLike | None = None,
        user: str | None = None,
        *,
        on_notice: Callable[[str], object] = lambda _: None,
    ) -> None:
        settings = load_settings()
        self._store = UserStore(
            settings.folder(dir), user_name(user), self._disk, Cleaner(settings.secrets), on_notice
        )
        self.user: str = self._store.user
        self.folder: Path = self._store.folder

    def add(self, text: str, speaker: str = USER, at: datetime | str | None = None) -> None:
        """Store a turn. It is on disk when this returns."""
        check_length(text)
        try:
            time = datetime.fromisoformat(at) if isinstance(at, str) else at
            turn = Turn(at=time or datetime.now().astimezone(), speaker=speaker, text=text)
            turn.at.timestamp()
        except ValidationError as error:
            raise UsageError(f"Bad turn {explain(error)}.") from None
        except (ValueError, OverflowError):
            raise UsageError(f"Bad turn at: {at!r} is not a time in ISO 8601.") from None
        self._store.add(turn)

    def search(self, query: str, k: int = 10) -> list[Turn]:
        """The turns that best answer the query, best first. Any text is a query."""
        return self._store.search(query[:MOST_CHARACTERS], max(k, 0))

    def facts(self) -> list[Fact]:
        """The current facts, oldest first."""
        return list(self._store.notes().facts)

    def show(self) -> dict[str, Any]:
        """The facts, the summary and the recent turns, as `--memory --json` prints them."""
        return shown_notes(self.user, self._store.notes())

    def forget(self, text: str | None = None, *, dry_run: bool = False) -> list[Gone]:
        """Remove all that mentions the text, or with None everything. Returns what was removed."""
        return self._store.would_forget(text) if dry_run else self._store.forget(text)
