"""A chat's model: connected on first use, within the chat's budget, and with few retries."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from agent import threads
from agent.backends import Backends
from agent.chat.shared import SharedByChats
from agent.llm.context import Context, size_of
from agent.llm.interface import LanguageModel, Prompt, PromptFilteredError, Reply, Traits
from agent.llm.opening import open_model
from agent.llm.prices import with_cost, with_prices
from agent.llm.providers import Choice
from agent.llm.retries import RetryPolicy
from agent.settings import Settings
from agent.state.clean import Cleaner
from agent.state.limits import Limit
from agent.state.options import Options

RETRY_SECONDS = 20  # a person is waiting


class ChatModel:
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
        self.choice, self.context, self.traits = choice, Context(), Traits(was_down=True)
        self._options, self._shared, self._model = options, shared, backends.model
        is_stated = "stayer_retry_seconds" in settings.model_fields_set
        seconds = settings.stayer_retry_seconds if is_stated else RETRY_SECONDS
        retries = RetryPolicy(
            seconds, backends.clock, announce, lambda: shared.usage.steps > 0, is_hard_limit=True
        )
        deadline = settings.stayer_request_seconds
        self._open = partial(
            open_model,
            options=options,
            retries=retries,
            cleaner=cleaner,
            deadline=deadline,
            down_until=shared.down_until,
        )

    async def connect(self) -> LanguageModel:
        if not self._model:
            pricing = partial(with_prices, self.choice, self._options, None, charged=False)
            priced = await threads.run(pricing)
            self._model = self._model or self._open(priced)
        if self.traits.was_down:
            stated = self._options.context_tokens
            self.traits = Traits(stated) if stated else await self._model.traits()
            self.context.stated = self.traits.window
        return self._model

    async def ask(self, prompt: Prompt) -> Reply:
        self._check_budget()
        model, size = self._model or await self.connect(), size_of(prompt)
        reply = await model.ask(replace(prompt, max_output=self.context.max_output))
        self._shared.usage += with_cost(
            self.context.usage(1, size, reply),
            reply,
            reply.connection or self.choice.connection,
            self._options,
        )
        if reply.filtered and not reply.output_tokens:  # Gemini's way to refuse a prompt
            raise PromptFilteredError("no reply was begun")
        self.context.answered(size, reply.input_tokens)
        return reply

    async def close(self) -> None:
        if self._model:
            await self._model.close()

    def _check_budget(self) -> None:
        options, usage = self._options, self._shared.usage
        for flag, most, used in (
            ("--max-tokens", options.max_tokens, usage.tokens),
            ("--max-cost", options.max_cost, usage.cost),
        ):
            if most and (pause := Limit(flag, most, used).pause()):
                raise pause
