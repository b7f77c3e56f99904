"""A chat recalls from the user's memory for each turn, saves the turn, and learns from it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar, TypeVarTuple

from pydantic import BaseModel

from agent.common import threads
from agent.common.errors import Pause
from agent.common.search import best_matches, spaced, statements
from agent.common.text import as_text, fitting, one_line, section, sections, shorten
from agent.common.threads import Clock
from agent.llm.interface import ContextOverflowError, Prompt, PromptFilteredError, Quote, Reply
from agent.llm.schema_calls import loads_reply
from agent.memory.chat import ChatModel
from agent.memory.recall import MemorySearch, Recalled, Reranker, turn_line
from agent.memory.records import ASSISTANT, USER, ChatSummary, Fact, Notes, Turn
from agent.memory.store import UserStore
from agent.state.model import AgentState, Message
from agent.store.catalog import Summary, readable_state, summaries
from agent.store.layout import AgentPaths

STATEMENT_HITS = 8
OTHER_HITS = 4
SUMMARY_EVERY = 12  # turns
LONGEST_SUMMARY = 2000
LONGEST_KEY = 60
LONGEST_VALUE = 200
MOST_FACTS_PER_TURN = 10
EXTRACT = """\
List the lasting facts that the user's message states about them, their work or their plans. \
Copy each value from the message word for word. If the message changes a known fact, use that \
fact's key. If it states none, give an empty list.
Reply with JSON alone: {"facts":[{"key":"...","value":"..."}]}"""
SUMMARISE = (
    "Sum up this user's conversations in under 150 words: what they are doing, what was decided, "
    "and what is still open. Keep names, numbers and dates. Reply with the summary alone."
)
NAMED = 5  # agents, or their results
MOST_SEARCHED = 20_000  # results of agents
T = TypeVar("T")
Args = TypeVarTuple("Args")


class _Pair(
    BaseModel, coerce_numbers_to_str=True, json_schema_extra={"additionalProperties": False}
):
    key: str
    value: str


class _Extracted(BaseModel):
    facts: list[_Pair]


_SCHEMA = {
    "type": "object",
    "properties": {"facts": {"type": "array", "items": _Pair.model_json_schema()}},
    "required": ["facts"],
    "additionalProperties": False,
}


@dataclass(frozen=True)
class UserAgents:
    """A chat quotes the status and results of these agents, which are the user's own."""

    agents: list[tuple[Summary, AgentState]]  # newest first

    @property
    def unfinished(self) -> list[Summary]:
        return [agent for agent, _ in self.agents if agent.status != "completed"]

    def unfinished_quotes(self) -> list[Quote]:
        quotes = []
        for one in self.unfinished[:NAMED]:
            progress = f"{one.status}, {one.tasks_done} of {one.tasks_total} tasks done"
            quotes.append(Quote(f"Unfinished agent {one.id} ({progress})", one.goal, whole=True))
        return quotes

    def found(self, query: str) -> list[Quote]:
        """Quote the best matches, then the latest results: "what did it find?" matches none."""
        every = list(islice(self._results(), MOST_SEARCHED))
        best = best_matches((f"{quote.source} {quote.text}" for quote in every), query, NAMED)
        return list(dict.fromkeys([*(every[place] for place in best), *every[:NAMED]]))

    def _results(self) -> Iterator[Quote]:
        for agent, state in self.agents:
            source = f"Agent {agent.id} ({one_line(agent.goal, 80)}) found"
            done = (one for one in reversed(state.tasks.values()) if one.done and not one.parent)
            if result := next((task.result for task in done if task.result), None):
                yield Quote(source, result[:2000], whole=True)
            for key, finding in reversed(state.findings.items()):
                yield Quote(source, f"{key}: {as_text(finding.value)[:2000]}", whole=True)


@dataclass(frozen=True)
class ChatMemory:
    dir: Path
    store: UserStore
    model: ChatModel
    reranker: Reranker | None
    clock: Clock
    announce: Callable[[str], None]

    def work(self) -> UserAgents:
        own = (one for one in summaries(self.dir, self.store.user) if one.user)
        states = ((one, readable_state(AgentPaths(self.dir, one.id))) for one in own)
        return UserAgents([(one, state) for one, state in states if state])

    async def begin(self, text: str, *, is_saved: bool = False) -> tuple[Turn, Recalled]:
        """Save the turn, and recall what was known before it."""
        turn, notes, searches = await _write(self._search_and_save, text, is_saved)

        def recall() -> Recalled:
            hits = [hit for search in searches for hit in search.best() if hit != turn]
            work = self.work()
            known = Recalled(notes, hits, work.found(text), work.unfinished_quotes())
            return known.only(notes.may_send(self._url))

        return turn, await threads.run(recall)

    async def save_reply(self, text: str) -> None:
        await _write(self.store.add_reply, Turn(at=self._now(), speaker=ASSISTANT, text=text))

    async def withhold(self, texts: Sequence[str]) -> None:
        await _write(self.store.amend, lambda notes: notes.withholding(self._url, texts))

    async def reflect(self) -> None:
        """Extract facts and summarise. If this is interrupted, the next turn does it."""
        if not self._reflects:
            return
        for what, attempt in (("facts", self._extract), ("summary", self._summarise)):
            try:
                await attempt()
            except PromptFilteredError:
                refusal = f"A content filter refused the request for {what}"
                self.announce(f"{refusal}; the turn is saved.")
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

    def _search_and_save(self, text: str, is_saved: bool) -> tuple[Turn, Notes, list[MemorySearch]]:
        store, notes = self.store, self.store.notes()
        turn = Turn(at=self._now(), speaker=USER, text=text)
        searches = [
            MemorySearch(store, self.reranker, text, STATEMENT_HITS, statements_only=True),
            MemorySearch(store, self.reranker, text, OTHER_HITS),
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

    async def _extract(self) -> None:
        """Extract facts from the user's statements alone: a model finds some in questions too."""
        notes = await threads.run(self.store.notes)
        notes = notes.only(notes.may_send(self._url))
        turns = [t for t in notes.recent if t.speaker == USER and t.at in notes.unexamined]
        stated = " ".join(text for turn in turns for text in statements(turn.text))
        known = (f"- {fact.key}: {fact.value}" for fact in reversed(notes.facts))
        budget = self.model.context.budget
        system = sections(EXTRACT, section("Known facts", fitting(known, budget // 4)))
        prompt = Prompt("facts", system, _as_messages(shorten(stated, budget // 2)), schema=_SCHEMA)
        try:
            reply = await self.model.ask(replace(prompt, once=True)) if stated else None
        except PromptFilteredError:  # or each later request would be refused too
            await self._mark_examined(notes)
            raise
        try:
            if reply and (facts := _facts_in(reply, turns, notes.facts)):
                await _write(self.store.learn, facts, lambda now: set(turns) <= set(now.recent))
        finally:
            await self._mark_examined(notes)

    async def _mark_examined(self, notes: Notes) -> None:
        def without_these(now: Notes) -> Notes:
            return replace(now, unexamined=tuple(sorted({*now.unexamined} - {*notes.unexamined})))

        await _write(self.store.amend, without_these)

    async def _summarise(self) -> None:
        stored, budget = await threads.run(self.store.notes), self.model.context.budget
        notes = stored.only(stored.may_send(self._url))
        if notes.unsummarised < SUMMARY_EVERY or not notes.recent:
            return
        turns = notes.recent[-notes.unsummarised :]
        text = sections(
            section("The summary so far", [shorten(notes.summary_text, budget // 4)]),
            section("Said since", (turn_line(t, "", budget // 2 // len(turns)) for t in turns)),
        )
        reply = await self.model.ask(Prompt("summary", SUMMARISE, _as_messages(text), once=True))
        if reply.cut_off or not 0 < len(reply.text.strip()) <= LONGEST_SUMMARY:
            raise ValueError("it was empty, cut off or too long")
        summary = ChatSummary(at=self._now(), text=reply.text.strip())
        await _write(self.store.learn, [summary], lambda now: now == stored)

    def _now(self) -> datetime:
        return self.clock.now().astimezone()


async def _write(work: Callable[[*Args], T], *args: *Args) -> T:
    return await threads.run_to_end(partial(work, *args), may_wait=True)  # for the memory's lock


def _as_messages(text: str) -> list[Message]:
    return [Message(task_id=None, role="user", content=text)]


def _facts_in(reply: Reply, turns: Sequence[Turn], known: Sequence[Fact]) -> list[Fact]:
    """Keep the facts whose value the user stated. Raise ValueError for an unusable reply."""
    pairs = _Extracted.model_validate(loads_reply(reply.text, "facts")).facts[:MOST_FACTS_PER_TURN]
    facts, as_typed = {}, {spaced(fact.key).strip(): fact.key for fact in known}
    for turn in turns:
        for quote in statements(turn.text):  # in order, so that the later of two values wins
            words = spaced(quote)
            for key, value in ((spaced(pair.key).strip(), pair.value.strip()) for pair in pairs):
                usable = 0 < len(key) <= LONGEST_KEY and len(value) <= LONGEST_VALUE
                if usable and spaced(value).strip() and spaced(value) in words:
                    key = as_typed.get(key, key)  # a person may have written it by hand
                    facts[key] = Fact(at=turn.at, key=key, value=value, quote=shorten(quote, 1000))
    current = {fact.key: fact.value for fact in known}
    return [fact for fact in facts.values() if current.get(fact.key) != fact.value]
