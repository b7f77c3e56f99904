"""`Agent.conversation`: a chat of many turns over one connection.

A turn is on disk before it is answered, and a reply before it is returned.
"""

import asyncio
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Self

from agent import threads
from agent.api.async_forms import in_thread
from agent.api.chat_options import for_a_chat, has_tools
from agent.api.chatting import OnText
from agent.api.config import Config
from agent.api.model_choice import chosen_model
from agent.api.observer import Delivery, announcer
from agent.api.options import options_of, read_instructions
from agent.backends import Backends
from agent.chat.exchange import Exchange
from agent.chat.held_turn import HeldTurn
from agent.chat.memory import ChatMemory
from agent.chat.model import ChatModel
from agent.chat.shared import SharedByChats
from agent.chat.text_stream import TextStream
from agent.errors import Pause, UsageError
from agent.memory.history import MOST_CHARACTERS, Turn, check_length
from agent.memory.names import turn_folder, user_name
from agent.memory.reranking import Reranker
from agent.memory.store import UserStore
from agent.state.clean import Cleaner, shorten
from agent.state.prose import sections
from agent.store.catalog import readable_state
from agent.store.layout import Home
from agent.store.lease import live_holder


class Conversation:
    """Use it with `async with`, on one event loop. Its notices go to the agent's `on_event`."""

    def __init__(
        self,
        config: Config,
        backends: Backends,
        name: str,
        shared: SharedByChats,
        *,
        also_runs: bool,
    ) -> None:
        config, self._unsaid = for_a_chat(config, also_runs=also_runs)
        settings, self._cleaner = config.settings, (cleaner := Cleaner(config.settings.secrets))
        options = options_of(config, None, cleaner)
        choice = chosen_model(config, options, None)
        self._unsaid += choice.remarks
        self._has_tools = has_tools(config) and choice.connection.provider != "mock"
        if has_tools(config) and not self._has_tools:
            self._unsaid.append("The mock calls no tools in a chat.")
        files = [Path(options.workspace, options.instructions)] if options.instructions else []
        self._instructions = cleaner.text(sections(options.system, *map(read_instructions, files)))
        self._delivery, self._backends, self._shared = Delivery(config.on_event), backends, shared
        self._config = replace(config, on_event=self._delivery)
        self._notify = announcer(self._delivery, cleaner, backends.clock)
        self._loop: asyncio.AbstractEventLoop | None = None
        model = ChatModel(choice, options, settings, backends, cleaner, self._announce, shared)
        user, announce = user_name(config.user), self._announce
        store = UserStore(config.dir, user, backends.disk, cleaner, announce)
        reranker = Reranker(settings.stayer_reranker) if options.semantic else None
        self._memory = ChatMemory(config.dir, store, model, reranker, backends.clock, announce)
        self._home = Home(turn_folder(store.folder, name), name)

    async def __aenter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        while self._unsaid:
            self._notify(self._unsaid.pop(0))
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await self._memory.model.close()
        finally:
            self._loop = None
            await self._delivery.finish()

    async def reply(
        self,
        text: str | None = None,
        on_text: Callable[[str], None] | None = None,
        *,
        timeout: float | None = None,
        update_memory: bool = False,
    ) -> str:
        """Save a turn and answer it. `on_text` gets the reply in pieces, as they arrive.

        With no text, an unfinished turn goes on. Raises Pause if the turn cannot go on now.
        """
        async with HeldTurn() as held:
            answering = self._answer(text, on_text, timeout, held, update_memory=update_memory)
            return await threads.cancelled_once(answering)

    async def update_memory(self) -> None:
        """Extract facts and update the summary. If it is cancelled, the next call catches up."""
        await self._memory.reflect()

    def show(self) -> dict[str, Any]:
        """The fields of `Memory.show`, the model, and what the user has left unfinished."""
        store, choice = self._memory.store, self._memory.model.choice
        notes, turn = store.notes(), readable_state(self._home) if self._has_tools else None
        return notes.shown(store.user) | {
            "provider": choice.connection.provider,
            "model": choice.connection.model,
            "why": choice.why,
            "withheld": len(notes.withheld.get(choice.connection.base_url, ())),
            "unfinished": [asdict(agent) for agent in self._memory.work().unfinished],
            "unfinished_turn": turn.goals[0] if turn else None,
        }

    ashow = in_thread(show)

    async def _answer(
        self,
        text: str | None,
        on_text: OnText | None,
        timeout: float | None,
        held: HeldTurn,
        *,
        update_memory: bool,
    ) -> str:
        _check(text, timeout)
        await self.__aenter__()
        stream, reply = TextStream(on_text) if on_text else None, ""
        try:
            async with self._shared.turn(timeout):
                reply = await self._reply(text and self._cleaner.text(text).strip(), stream, held)
                if stream:
                    stream.complete(reply)
                if update_memory:
                    await self.update_memory()
        except Pause:
            if not reply:  # or else only the memory's update was cut off, and the next catches up
                raise
        return reply

    async def _reply(self, text: str | None, stream: TextStream | None, held: HeldTurn) -> str:
        if self._has_tools:
            await threads.run(partial(import_module, "agent.api.chat_turn"))  # it is slow
            from agent.api.chat_turn import TurnRunner
            from agent.chat.open_turn import OpenTurn

            turn = OpenTurn(self._home, self._memory.store, self._backends.disk)
            runner = TurnRunner(turn, self._config, self._backends, self._announce)
            return await runner.answer(text, partial(self._begin, stream=stream), held)
        # With no tool there is no effect to journal, and the turn is one request.
        if text is None:
            raise UsageError("There is no text, and only a chat with tools has a turn to continue.")
        exchange = await self._begin(text, stream=stream)
        exchange.known = exchange.known.with_recent(await threads.run(self._calls_left_open))
        if not (reply := shorten((await exchange.reply()).strip(), MOST_CHARACTERS)):
            raise Pause("provider", "The model's reply was empty.")
        await self._memory.save_reply(reply)
        return reply

    async def _begin(
        self, text: str, *, stream: TextStream | None, is_saved: bool = False
    ) -> Exchange:
        memory = self._memory
        turn, known = await memory.begin(text, is_saved=is_saved)
        await memory.model.connect()
        return Exchange(
            memory.model, turn, known, self._instructions, stream, memory.withhold, self._announce
        )

    def _calls_left_open(self) -> list[Turn]:
        """A chat without tools cannot continue such a turn, and so it only tells of it."""
        if not self._home.dir.exists() or live_holder(self._home):
            return []
        from agent.chat.open_turn import OpenTurn

        turn = OpenTurn(self._home, self._memory.store, self._backends.disk)
        record = turn.record(self._backends.clock.now())
        record.report(self._announce)
        return [] if record.reply else record.turns()

    def _announce(self, text: str) -> None:
        """The memory calls this from its threads."""
        if self._loop and not threads.is_on(self._loop):
            self._loop.call_soon_threadsafe(self._notify, text)
        elif self._loop:
            self._notify(text)
        else:
            self._unsaid.append(text)


def _check(text: str | None, timeout: object) -> None:
    if text is not None:
        check_length(text)
        if not text.strip():
            raise UsageError("The turn is empty.")
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise UsageError("timeout must be a number of seconds above 0.")
