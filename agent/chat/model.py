"""A chat's model: connected on first use, within the chat's budget, and with few retries."""

from collections.abc import Callable
from functools import partial

from agent import threads
from agent.backends import Backends
from agent.chat.shared import SharedByChats
from agent.llm.client import ModelClient
from agent.llm.context import size_of
from agent.llm.interface import Prompt, PromptFilteredError, Reply
from agent.llm.prices import with_prices
from agent.llm.providers import Choice
from agent.llm.retries import RetryPolicy
from agent.settings import Settings
from agent.state.clean import Cleaner
from agent.state.limits import Limit
from agent.state.options import Options

RETRY_SECONDS = 20  # a person is waiting


class ChatModel(ModelClient):
    def __init__(
        self,
        choice: Choice,
        options: Options,
        settings: Settings,
        backends: Backends,
        cleaner: Cleaner,
        announce: Callable[[str], None],
        shared: SharedByChats,
    ) -> None:
        is_stated = "stayer_retry_seconds" in settings.model_fields_set
        seconds = settings.stayer_retry_seconds if is_stated else RETRY_SECONDS
        retries = RetryPolicy(
            seconds, backends.clock, announce, lambda: shared.usage.steps > 0, is_hard_limit=True
        )
        super().__init__(options, retries, cleaner, settings.stayer_request_seconds, backends.model)
        self.choice, self.down_until, self._shared = choice, shared.down_until, shared

    async def connect(self) -> None:
        if not self._chain:
            pricing = partial(with_prices, self.choice, self._options, None, charged=False)
            priced = await threads.run(pricing)
            if not self._chain:  # or another turn has been first
                self._open(priced)
        if self.traits.was_down:
            await self._learn_traits()

    async def ask(self, prompt: Prompt) -> Reply:
        self._check_budget()
        if not self._chain:
            await self.connect()
        reply, usage = await self._call(prompt, size_of(prompt))
        self._shared.usage += usage
        if reply.filtered and not reply.output_tokens:  # Gemini's way to refuse a prompt
            raise PromptFilteredError("no reply was begun")
        return reply

    def _check_budget(self) -> None:
        options, usage = self._options, self._shared.usage
        for flag, most, used in (
            ("--max-tokens", options.max_tokens, usage.tokens),
            ("--max-cost", options.max_cost, usage.cost),
        ):
            if most and (pause := Limit(flag, most, used).pause()):
                raise pause
