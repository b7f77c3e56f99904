"""`Agent.conversation`: a chat of many turns over one connection."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, Self

from agent.api.config import Config
from agent.api.observer import Delivery, announcer
from agent.api.setup import options_of
from agent.backends import Backends
from agent.chat import conversation
from agent.errors import UsageError
from agent.llm.providers import choose
from agent.memory.memory import shown_notes
from agent.memory.names import user_name
from agent.state.clean import Cleaner


class Conversation:
    """Use it with `async with`, on one event loop. Its notices go to the agent's `on_event`."""

    def __init__(self, config: Config, backends: Backends) -> None:
        settings, cleaner = config.settings, Cleaner(config.settings.secrets)
        given = replace(config, options={"mock_delay": 0, **config.options})
        options = options_of(given, None, cleaner)
        choice, user = choose(settings, options, config.provider, None), user_name(config.user)
        self._delivery = Delivery(config.on_event)
        announce = announcer(self._delivery, cleaner, backends.clock)
        self._chat = conversation.Conversation(
            config.dir, user, choice, options, settings, backends, announce
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await self._chat.close()
        finally:
            await self._delivery.finish()

    async def reply(self, text: str, on_text: Callable[[str], None] | None = None) -> str:
        """Save a turn and answer it. `on_text` gets the reply in pieces, as they arrive.

        Raises Pause if the model cannot answer; the turn is saved all the same.
        """
        if not text.strip():
            raise UsageError("The turn is empty.")
        return await self._chat.reply(text, on_text)

    async def update_memory(self) -> None:
        """Extract facts and update the summary. If it is cancelled, the next call catches up."""
        await self._chat.reflect()

    def show(self) -> dict[str, Any]:
        """The fields of `Memory.show`, the model, and the user's unfinished agents."""
        store, choice = self._chat.store, self._chat.choice
        notes = store.notes()
        return shown_notes(store.user, notes) | {
            "provider": choice.connection.provider,
            "model": choice.connection.model,
            "why": choice.why,
            "withheld": len(notes.withheld.get(choice.connection.base_url, ())),
            "unfinished": [asdict(agent) for agent in self._chat.work().unfinished],
        }
