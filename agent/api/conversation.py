"""`Agent.conversation`: a chat of many turns over one connection.

A turn is on disk before it is answered, and a reply before it is returned.
"""

import asyncio
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

from agent import threads
from agent.api.async_forms import in_thread
from agent.api.chat_options import for_a_chat, has_tools
from agent.api.chat_turn import ChatTurn
from agent.api.config import Config
from agent.api.model_choice import chosen_model
from agent.api.observer import Delivery, announcer
from agent.api.options import options_of, read_instructions
from agent.backends import Backends
from agent.chat.memory import ChatMemory
from agent.chat.model import ChatModel
from agent.chat.open_turn import OpenTurn
from agent.chat.shared import SharedByChats
from agent.chat.text_stream import TextStream
from agent.memory.names import turn_folder, user_name
from agent.memory.reranking import Reranker
from agent.memory.store import UserStore
from agent.state.clean import Cleaner
from agent.state.prose import sections
from agent.store.layout import Home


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
        settings, cleaner = config.settings, Cleaner(config.settings.secrets)
        options = options_of(config, None, cleaner)
        choice = chosen_model(config, options, None)
        self._unsaid += choice.remarks
        uses_tools = has_tools(config) and choice.connection.provider != "mock"
        if has_tools(config) and not uses_tools:
            self._unsaid.append("The mock calls no tools in a chat.")
        files = [Path(options.workspace, options.instructions)] if options.instructions else []
        instructions = cleaner.text(sections(options.system, *map(read_instructions, files)))
        self._delivery = Delivery(config.on_event)
        config = replace(config, on_event=self._delivery)
        self._notify = announcer(self._delivery, cleaner, backends.clock)
        self._loop: asyncio.AbstractEventLoop | None = None
        model = ChatModel(choice, options, settings, backends, cleaner, self._announce, shared)
        user, announce = user_name(config.user), self._announce
        store = UserStore(config.dir, user, backends.disk, cleaner, announce)
        reranker = Reranker(settings.stayer_reranker) if options.semantic else None
        self._memory = ChatMemory(config.dir, store, model, reranker, backends.clock, announce)
        stored = OpenTurn(Home(turn_folder(store.folder, name), name), store, backends.disk)
        self._blank_turn = ChatTurn(
            config, backends, cleaner, shared, self._memory, stored, instructions, uses_tools
        )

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
        await self.__aenter__()
        async with self._turn(on_text) as turn:
            answering = turn.answer(text, timeout, update_memory=update_memory)
            return await threads.cancelled_once(answering)

    async def update_memory(self) -> None:
        """Extract facts and update the summary. If it is cancelled, the next call catches up."""
        await self._memory.reflect()

    def show(self) -> dict[str, Any]:
        """The fields of `Memory.show`, the model, and what the user has left unfinished."""
        store, choice = self._memory.store, self._memory.model.choice
        notes, blank = store.notes(), self._blank_turn
        turn = blank.stored.state() if blank.has_tools else None
        return notes.shown(store.user) | {
            "provider": choice.connection.provider,
            "model": choice.connection.model,
            "why": choice.why,
            "withheld": len(notes.withheld.get(choice.connection.base_url, ())),
            "unfinished": [asdict(agent) for agent in self._memory.work().unfinished],
            "unfinished_turn": turn.goals[0] if turn else None,
        }

    ashow = in_thread(show)

    def _turn(self, on_text: Callable[[str], None] | None) -> ChatTurn:
        return replace(self._blank_turn, stream=TextStream(on_text) if on_text else None)

    def _announce(self, text: str) -> None:
        """The memory calls this from its threads."""
        if self._loop and not threads.is_on(self._loop):
            self._loop.call_soon_threadsafe(self._notify, text)
        elif self._loop:
            self._notify(text)
        else:
            self._unsaid.append(text)
