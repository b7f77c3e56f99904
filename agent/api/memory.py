"""`Memory` reads, changes, exports and erases what is remembered of one user."""

from collections.abc import Callable
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, SupportsIndex

from pydantic import ValidationError

from agent.api.callbacks import in_thread
from agent.common.errors import UsageError, explain
from agent.common.fs import Disk, PathLike
from agent.common.redaction import Redactor
from agent.common.settings import load_settings
from agent.memory import records
from agent.memory.recall import MemorySearch, Reranker
from agent.memory.records import Fact, Turn
from agent.memory.store import Forgetting, Gone, UserStore

if TYPE_CHECKING:
    from agent.memory.chat import OpenTurn

LONGEST_KEY = 200
LONGEST_VALUE = 2000


class Memory:
    """This holds what a user has said, in the folder where agents are kept. It needs no model.

    `semantic` reranks what search finds. `on_notice` is called with a sentence for each repair.
    """

    _disk: ClassVar[Disk] = Disk()

    def __init__(
        self,
        dir: PathLike | None = None,
        user: str | None = None,
        *,
        semantic: bool = False,
        trust: bool = False,
        on_notice: Callable[[str], object] = lambda _: None,
    ) -> None:
        self._settings = settings = load_settings(trust=trust)
        if semantic:
            settings.check_trust(only="STAYER_RERANKER")
        self._dir, self._on_notice = settings.folder(dir), on_notice
        self._reranker = Reranker(settings.stayer_reranker) if semantic else None
        user, redactor = records.user_name(user), Redactor(settings.secrets)
        self._store = UserStore(self._dir, user, self._disk, redactor, on_notice)
        self.user: str = self._store.user
        self.folder: Path = self._store.folder

    def add(self, text: str, speaker: str = records.USER, at: datetime | str | None = None) -> None:
        """Store a turn. It is on disk when this returns."""
        records.check_length(text)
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
        """Return the turns that best answer the query, best first. Any text is a query."""
        if not (isinstance(query, str) and isinstance(k, SupportsIndex)):
            raise UsageError("search takes text as its query, and an int as k.")
        query = query[: records.MOST_CHARACTERS]
        return MemorySearch(self._store, self._reranker, query, max(k, 0)).best()

    def facts(self) -> list[Fact]:
        """Return the current facts, oldest first."""
        return list(self._store.notes().facts)

    def show(self) -> dict[str, Any]:
        """Return the facts, the summary and the recent turns, as `--memory --json` prints them."""
        return self._store.notes().shown(self.user)

    def set_fact(self, key: str, value: str) -> None:
        """Add a fact, or correct the one with this key. The history keeps what was said."""
        for name, text, longest in (("key", key, LONGEST_KEY), ("value", value, LONGEST_VALUE)):
            if not (isinstance(text, str) and 0 < len(text.strip()) <= longest):
                raise UsageError(f"A fact's {name} is text of 1 to {longest:,} characters.")
        before = self.facts()
        self._store.set_fact(key.strip(), value.strip(), datetime.now().astimezone())
        for lost in {fact.key for fact in before} - {fact.key for fact in self.facts()}:
            self._on_notice(
                f"There are {records.MOST_FACTS} facts at most, so the oldest has gone: {lost}."
            )

    def export(self) -> dict[str, Any]:
        """Return all that is held on the user, their agents included, as JSON data."""
        from agent.api.deletion import agents_of
        from agent.store.catalog import load_if_readable
        from agent.views.overview import exported

        return self._store.export() | {
            "agents": [exported(*one) for one in agents_of(self._dir, self.user)],
            "unfinished_turns": [
                exported(turn.paths, load_if_readable(turn.paths))
                for turn in self._turns()
                if turn.paths.dir.exists()
            ],
        }

    def forget(
        self,
        text: str | None = None,
        *,
        agents: bool = False,
        mirror: PathLike | None = None,
        dry_run: bool = False,
    ) -> list[Gone]:
        """Remove all that mentions the text, or with None everything. Returns what was removed.

        `agents` also deletes the user's agents, here and in their mirrors and in `mirror`. Raises
        Pause, and changes nothing, while one of them or a turn with tools is running.
        """
        if agents and text is not None:
            raise UsageError("agents=True erases everything, so it takes no text.")
        if mirror is not None and not agents:
            raise UsageError("mirror goes with agents=True.")
        with ExitStack() as held:
            turns = [one for one in self._turns() if text is None or one.mentions(Forgetting(text))]
            for turn in () if dry_run else turns:
                held.enter_context(turn.held())
            gone = self._erase_agents(mirror, dry_run) if agents else []
            for turn in turns:
                if state := turn.state():
                    gone.append(Gone(state.updated_at, "unfinished turn", state.goals[0]))
                if not dry_run:
                    turn.end(datetime.now(UTC))
        return gone + self._store.forget(text, dry_run=dry_run)

    aadd = in_thread(add)
    asearch = in_thread(search)
    afacts = in_thread(facts)
    ashow = in_thread(show)
    aset_fact = in_thread(set_fact)
    aexport = in_thread(export)
    aforget = in_thread(forget)

    def _turns(self) -> "list[OpenTurn]":
        if not (self.folder / records.TURNS_FOLDER).is_dir():
            return []
        from agent.memory.chat import OpenTurn

        return OpenTurn.all_of(self._store, self._disk)

    def _erase_agents(self, mirror: PathLike | None, dry_run: bool) -> list[Gone]:
        from agent.api.deletion import erase_agents
        from agent.store.bucket import mirror_url

        url = None if mirror is None else mirror_url(mirror)
        gone, kept = erase_agents(self._dir, self.user, self._settings, url, dry_run=dry_run)
        for path in kept:
            self._on_notice(f"{path} is not Stayer's, and is left alone.")
        return gone
