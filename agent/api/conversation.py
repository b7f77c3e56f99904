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
from agent.api.config import Config
from agent.api.model_choice import chosen_model
from agent.api.observer import Delivery, announcer
from agent.api.options import options_of, read_instructions
from agent.backends import Backends
from agent.chat.exchange import Exchange
from agent.chat.memory import ChatMemory
from agent.chat.model import ChatModel
from agent.chat.text_stream import TextStream
from agent.errors import Pause, UsageError
from agent.memory.history import MOST_CHARACTERS, check_length
from agent.memory.names import turn_folder, user_name
from agent.memory.reranking import Reranker
from agent.memory.store import UserStore
from agent.state.clean import Cleaner, shorten
from agent.state.prose import sections
from agent.state.usage import Spending
from agent.store.catalog import readable_state
from agent.store.layout import Home


class Conversation:
    """Use it with `async with`, on one event loop. Its notices go to the agent's `on_event`."""

    def __init__(
        self, config: Config, backends: Backends, name: str, spending: Spending, *, also_runs: bool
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
        self._delivery, self._backends = Delivery(config.on_event), backends
        self._config = replace(config, on_event=self._delivery)
        self._notify = announcer(self._delivery, cleaner, backends.clock)
        self._loop: asyncio.AbstractEventLoop | None = None
        model = ChatModel(choice, options, settings, backends, cleaner, self._announce, spending)
        store = UserStore(
            config.dir, user_name(config.user), backends.disk, cleaner, self._announce
        )
        reranker = Reranker(settings.stayer_reranker) if options.semantic else None
        self._memory = ChatMemory(
            config.dir, store, model, reranker, backends.clock, self._announce
        )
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
    ) -> str:
        """Save a turn and answer it. `on_text` gets the reply in pieces, as they arrive.

        With no text, an unfinished turn goes on. Raises Pause if the turn cannot go on now.
        """
        _check(text, timeout)
        await self.__aenter__()
        stream = TextStream(on_text) if on_text else None
        try:
            async with asyncio.timeout(timeout) as limit:
                reply = await self._reply(text and self._cleaner.text(text).strip(), stream)
        except TimeoutError:
            if not limit.expired():
                raise
            raise Pause("timeout", f"The turn had no reply within {timeout:g} s.") from None
        if stream:
            stream.complete(reply)
        return reply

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

    async def _reply(self, text: str | None, stream: TextStream | None) -> str:
        if self._has_tools:
            await threads.run(partial(import_module, "agent.api.chat_turn"))  # it is slow
            from agent.api.chat_turn import TurnRunner
            from agent.chat.open_turn import OpenTurn

            turn = OpenTurn(self._home, self._memory.store, self._backends.disk)
            runner = TurnRunner(turn, self._config, self._backends, self._announce)
            return await runner.reply(text, partial(self._begin, stream=stream))
        # With no tool there is no effect to journal, and the turn is one request.
        if text is None:
            raise UsageError("There is no text, and only a chat with tools has a turn to continue.")
        exchange = await self._begin(text, stream=stream)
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

    def _announce(self, text: str) -> None:
        """The memory calls this from its threads."""
        if self._loop and not threads.is_on(self._loop):
            self._loop.call_soon_threadsafe(self._notify, text)
        elif self._loop:
            self._notify(text)
        else:
            self._unsaid.append(text)


def _check(text: object, timeout: object) -> None:
    if text is not None and not (isinstance(text, str) and text.strip()):
        raise UsageError("The turn is empty." if isinstance(text, str) else "A turn must be text.")
    check_length(text or "")
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise UsageError("timeout must be a number of seconds above 0.")
