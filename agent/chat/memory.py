"""A chat's use of the user's memory: recall for a turn, save it, and learn from it afterwards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TypeVar

from agent import threads
from agent.chat import reflection
from agent.chat.agents import UserAgents
from agent.chat.model import ChatModel
from agent.clock import Clock
from agent.errors import Pause
from agent.llm.interface import ContextOverflowError, PromptFilteredError
from agent.memory.history import ASSISTANT, USER, Turn
from agent.memory.notes import Notes
from agent.memory.reranking import Reranker, Search
from agent.memory.store import UserStore
from agent.prompt.chat import Recalled

STATEMENT_HITS, OTHER_HITS = 8, 4
T = TypeVar("T")


@dataclass(frozen=True)
class ChatMemory:
    dir: Path
    store: UserStore
    model: ChatModel
    reranker: Reranker | None
    clock: Clock
    announce: Callable[[str], None]

    def work(self) -> UserAgents:
        return UserAgents.of(self.dir, self.store.user)

    async def begin(self, text: str, *, is_saved: bool = False) -> tuple[Turn, Recalled]:
        """Save the turn, and recall what was known before it."""
        turn, notes, searches = await _write(partial(self._search_and_save, text, is_saved))

        def recall() -> Recalled:
            hits = [hit for search in searches for hit in search.best() if hit != turn]
            work = self.work()
            known = Recalled(notes, hits, work.found(text), work.unfinished_quotes())
            return known.only(notes.may_send(self._url))

        return turn, await threads.run(recall)

    async def save_reply(self, text: str) -> None:
        reply = Turn(at=self._now(), speaker=ASSISTANT, text=text)
        await _write(partial(self.store.add_reply, reply))

    async def withhold(self, texts: Sequence[str]) -> None:
        await _write(lambda: self.store.amend(lambda notes: notes.withholding(self._url, texts)))

    async def reflect(self) -> None:
        """Extract facts and summarise. If this is interrupted, the next turn does it."""
        if not self._reflects:
            return
        for what, attempt in (("facts", self._extract), ("summary", self._summarise)):
            try:
                await attempt()
            except PromptFilteredError:
                self.announce(
                    f"A content filter refused the request for {what}; the turn is saved."
                )
            except (Pause, ContextOverflowError, ValueError) as error:
                cause = "The model gave no usable"
                if isinstance(error, Pause) and error.reason == "budget":
                    cause = "The limit leaves nothing for the"
                self.announce(f"{cause} {what}; the turn is saved all the same.")

    @property
    def _url(self) -> str:
        return self.model.choice.connection.base_url

    @property
    def _reflects(self) -> bool:
        return self.model.choice.connection.provider != "mock"

    def _search_and_save(self, text: str, is_saved: bool) -> tuple[Turn, Notes, list[Search]]:
        store, notes = self.store, self.store.notes()
        turn = Turn(at=self._now(), speaker=USER, text=text)
        searches = [
            Search(store, self.reranker, text, STATEMENT_HITS, statements_only=True),
            Search(store, self.reranker, text, OTHER_HITS),
        ]
        if is_saved:
            same = (t for t in reversed(notes.recent) if (t.speaker, t.text) == (USER, text))
            turn = next(same, turn)
            earlier = tuple(one for one in notes.recent if one != turn)
            return turn, replace(notes, recent=earlier, turns=notes.turns - 1), searches
        store.add(turn)
        if self._reflects:
            store.amend(lambda now: replace(now, unexamined=(*now.unexamined[-11:], turn.at)))
        return turn, notes, searches

    def _sendable(self, notes: Notes) -> Notes:
        return notes.only(notes.may_send(self._url))

    async def _extract(self) -> None:
        notes = self._sendable(await threads.run(self.store.notes))
        turns = [t for t in notes.recent if t.speaker == USER and t.at in notes.unexamined]
        prompt = reflection.ask_for_facts(turns, notes, self.model.context.room)
        try:
            reply = prompt and await self.model.ask(replace(prompt, once=True))
        except PromptFilteredError:  # or each later request would be refused too
            await self._mark_examined(notes)
            raise
        try:
            if reply and (facts := reflection.facts_in(reply, turns, notes.facts)):
                await _write(
                    lambda: self.store.learn(facts, lambda now: set(turns) <= set(now.recent))
                )
        finally:
            await self._mark_examined(notes)

    async def _mark_examined(self, notes: Notes) -> None:
        def without_these(now: Notes) -> Notes:
            return replace(now, unexamined=tuple(sorted({*now.unexamined} - {*notes.unexamined})))

        await _write(partial(self.store.amend, without_these))

    async def _summarise(self) -> None:
        notes = await threads.run(self.store.notes)
        if prompt := reflection.ask_for_summary(self._sendable(notes), self.model.context.room):
            reply = await self.model.ask(replace(prompt, once=True))
            summary = reflection.summary_in(reply, self._now())
            await _write(lambda: self.store.learn([summary], lambda now: now == notes))

    def _now(self) -> datetime:
        return self.clock.now().astimezone()


async def _write(work: Callable[[], T]) -> T:
    return await threads.run_to_end(work, may_wait=True)  # for the memory's lock
