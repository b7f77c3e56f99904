"""One chat. A turn is on disk before it is answered, and a reply before it is returned."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from agent.backends import Backends
from agent.chat import reflection
from agent.chat.agents import UserAgents
from agent.chat.filtering import refused_among
from agent.errors import Pause
from agent.llm.context import Context, size_of
from agent.llm.interface import (
    ContextOverflowError,
    Model,
    Prompt,
    PromptFilteredError,
    Reply,
    Traits,
)
from agent.llm.opening import open_model
from agent.llm.providers import Choice
from agent.llm.retries import RetryPolicy
from agent.memory.history import ASSISTANT, USER, Turn
from agent.memory.memory import MOST_CHARACTERS, check_length
from agent.memory.notes import Notes
from agent.memory.store import UserStore
from agent.prompt.chat import Recalled, ask_for_reply
from agent.settings import Settings
from agent.state.clean import Cleaner, one_line, shorten
from agent.state.options import Options

MOST_OVERFLOWS = 4
STATEMENT_HITS, OTHER_HITS = 8, 4


class Conversation:
    def __init__(
        self,
        dir: Path,
        user: str,
        choice: Choice,
        options: Options,
        settings: Settings,
        backends: Backends,
        announce: Callable[[str], None],
    ) -> None:
        self.choice, self._cleaner = choice, Cleaner(settings.secrets)
        self.store = UserStore(dir, user, backends.disk, self._cleaner, announce)
        self._dir, self._options, self._settings, self._backends = dir, options, settings, backends
        self._announce, self._context = announce, Context()
        self._model: Model | None = None
        self._answered = self._connected = False
        self._url = choice.connection.base_url
        self._reflects = choice.connection.provider != "mock"

    def work(self) -> UserAgents:
        return UserAgents.of(self._dir, self.store.user)

    async def reply(self, text: str, on_text: Callable[[str], None] | None = None) -> str:
        check_length(text)
        turn = Turn(at=self._now(), speaker=USER, text=self._cleaner.text(text))
        known = self._recall(turn.text)
        self.store.add(turn)
        if self._reflects:
            self.store.amend(
                lambda notes: replace(notes, unexamined=(*notes.unexamined[-11:], turn.at))
            )
        await self._connect()
        reply = await self._answer(turn, known, on_text)
        if reply.filtered:
            self._withhold([turn.text])  # or the model would try to answer it with the next turn
            raise Pause(
                "model",
                "A content filter stopped the model's reply. Your turn is saved, and left out of "
                "later prompts to this provider.",
            )
        if len(turn.text) > self._context.room // 2:
            self._announce("The model saw only the start of that message; all of it is saved.")
        if not (said := shorten(reply.text.strip(), MOST_CHARACTERS)):
            raise Pause("provider", "The model's reply was empty.")
        self.store.add(Turn(at=self._now(), speaker=ASSISTANT, text=said))
        self.store.notes()  # which brings memory.json up to date
        return said

    async def reflect(self) -> None:
        """Extract facts and summarise. If this is interrupted, the next turn does it."""
        steps = (("facts", self._extract), ("summary", self._summarise))
        for what, attempt in steps if self._reflects else ():
            try:
                await attempt()
            except PromptFilteredError:
                self._announce(
                    f"A content filter refused the request for {what}; the turn is saved."
                )
            except (Pause, ContextOverflowError, ValueError):
                self._announce(f"The model gave no usable {what}; the turn is saved all the same.")

    async def close(self) -> None:
        if self._model:
            await self._model.close()

    async def _answer(
        self, turn: Turn, known: Recalled, on_text: Callable[[str], None] | None
    ) -> Reply:
        """Text that a filter refuses stays in the memory, and out of this and later prompts."""

        async def is_refused(texts: Sequence[str]) -> bool:
            try:
                await self._ask_to_fit(turn, known.only(texts.__contains__), None)
            except PromptFilteredError:
                return True
            return False

        while True:
            try:
                return await self._ask_to_fit(turn, known, on_text)
            except PromptFilteredError as error:
                if not known.texts or await is_refused(()):
                    self._withhold([turn.text])
                    raise Pause(
                        "model",
                        f"A content filter refused that message ({error.said}). It is saved, and "
                        "left out of later prompts to this provider.",
                    ) from None
            self._announce("A content filter refused something remembered; finding out what.")
            refused = await refused_among(known.texts, is_refused)
            self._withhold(refused)
            for text in refused:
                self._announce(
                    f"Still saved, but left out of prompts to this provider: {one_line(text, 200)}"
                )
            if not refused:
                self._announce(
                    "No single part is refused, so this reply is made without the memory. "
                    "--memory shows it, and --forget TEXT removes a part."
                )
            known = known.without(refused or known.texts)

    async def _ask_to_fit(
        self, turn: Turn, known: Recalled, on_text: Callable[[str], None] | None
    ) -> Reply:
        for _ in range(MOST_OVERFLOWS):
            prompt = ask_for_reply(turn, known, self._context.room)
            try:
                return await self._ask(replace(prompt, on_text=on_text))
            except ContextOverflowError as overflow:
                self._context.overflowed(size_of(prompt), overflow.window)
        raise Pause("model", "The message does not fit the model's context.")

    def _withhold(self, texts: Sequence[str]) -> None:
        self.store.amend(lambda notes: notes.withholding(self._url, texts))

    def _sendable(self, notes: Notes) -> Notes:
        return notes.only(notes.may_send(self._url))

    async def _extract(self) -> None:
        notes = self._sendable(self.store.notes())
        turns = [t for t in notes.recent if t.speaker == USER and t.at in notes.unexamined]
        prompt = reflection.ask_for_facts(turns, notes, self._context.room)
        try:
            reply = prompt and await self._ask(replace(prompt, once=True))
        except PromptFilteredError:  # or each later request would be refused too
            self._mark_examined(notes)
            raise
        try:
            if reply and (facts := reflection.facts_in(reply, turns, notes.facts)):
                self.store.learn(facts, lambda now: set(turns) <= set(now.recent))
        finally:
            self._mark_examined(notes)

    def _mark_examined(self, notes: Notes) -> None:
        done = set(notes.unexamined)
        self.store.amend(
            lambda now: replace(now, unexamined=tuple(sorted({*now.unexamined} - done)))
        )

    async def _summarise(self) -> None:
        notes = self.store.notes()
        if prompt := reflection.ask_for_summary(self._sendable(notes), self._context.room):
            summary = reflection.summary_in(
                await self._ask(replace(prompt, once=True)), self._now()
            )
            self.store.learn([summary], lambda now: now == notes)

    def _recall(self, text: str) -> Recalled:
        work, notes = self.work(), self.store.notes()
        hits = [
            *self.store.search(text, STATEMENT_HITS, statements_only=True),
            *self.store.search(text, OTHER_HITS),
        ]
        known = Recalled(notes, hits, work.found(text), work.unfinished_quotes())
        return known.only(notes.may_send(self._url))

    async def _connect(self) -> None:
        if self._model and self._connected:
            return
        settings, options, clock = self._settings, self._options, self._backends.clock
        retries = RetryPolicy(
            settings.stayer_retry_seconds, clock, self._announce, lambda: self._answered
        )
        self._model = (
            self._model
            or self._backends.model
            or open_model(
                self.choice, options, retries, self._cleaner, settings.stayer_request_seconds
            )
        )
        stated = options.context_tokens
        traits = Traits(stated) if stated else await self._model.traits()
        self._context.stated, self._connected = traits.window, not traits.was_down

    async def _ask(self, prompt: Prompt) -> Reply:
        assert self._model is not None
        reply = await self._model.ask(replace(prompt, max_output=self._context.max_output))
        self._answered = True
        if reply.filtered and not reply.output_tokens:  # Gemini's way to refuse a prompt
            raise PromptFilteredError("no reply was begun")
        self._context.answered(size_of(prompt), reply.input_tokens)
        return reply

    def _now(self) -> datetime:
        return self._backends.clock.now().astimezone()
