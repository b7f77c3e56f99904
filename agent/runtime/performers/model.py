"""One call to the model: within the limits, cancelled by a stop, and counted."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime

from agent.backends import Backends
from agent.errors import Pause, UsageError
from agent.llm.context import Context, size_of
from agent.llm.interface import LanguageModel, Prompt, Reply, Traits
from agent.llm.opening import open_model
from agent.llm.prices import with_cost, with_prices
from agent.llm.providers import MOCK, Choice, choose
from agent.llm.retries import RetryPolicy
from agent.runtime.decisions.replies import switch_to_schema
from agent.runtime.event_log import EventLog
from agent.runtime.waiter import NotReadyError, Waiter
from agent.settings import Settings
from agent.state import events as ev
from agent.state.limits import limits
from agent.state.queries import calls_by_schema
from agent.state.usage import Usage
from agent.stopping import Interrupted

SMALL_PARAMETERS, SMALL_WINDOW = 5e9, 16_000  # below either, a model gets the short prompt


class ModelClient:
    def __init__(
        self,
        log: EventLog,
        waiter: Waiter,
        choice: Choice | None,
        settings: Settings,
        retry_seconds: float,
        backends: Backends,
    ) -> None:
        self.context = Context()
        self._log, self._waiter, self._choice, self._settings = log, waiter, choice, settings
        self._retry_seconds, self._backends = retry_seconds, backends
        self._model: LanguageModel | None = None
        self._connecting, self._is_connected = asyncio.Lock(), False
        self._calls_under_way = 0

    @property
    def is_small(self) -> bool:
        state = self._log.state
        return state.quirks.small or calls_by_schema(state) or self.context.window < SMALL_WINDOW

    async def connect(self) -> LanguageModel:
        """On first use, since a run that needs no model should not pay for one."""
        async with self._connecting:
            if self._model is None:
                await self._log.sync()
                self._model = self._open()
            if not self._is_connected:
                self._adopt(await self._waiter.wait(self._model.traits()))
        return self._model

    async def ask(self, prompt: Prompt) -> tuple[Reply, Usage]:
        log, context, size = self._log, self.context, size_of(prompt)
        self._check_limits()
        while (due := log.state.quirks.not_before) and due > self._waiter.clock.now():
            await self._waiter.sleep_toward(due, "provider", "the provider")
        model = await self.connect()
        self._check_limits()  # other tasks may have spent in the meantime
        with self.unrecorded_call():
            await log.before_effect()
            reply = await self._reply(model, replace(prompt, max_output=context.max_output), size)
        context.answered(size, reply.input_tokens)
        self._learn(prompt, reply, context.dropped_past(prompt, size, reply.input_tokens))
        return reply, self._usage(1, size, reply)

    @contextmanager
    def unrecorded_call(self) -> Iterator[None]:
        """It counts toward --max-steps, though the state does not have its usage yet."""
        self._calls_under_way += 1
        try:
            yield
        finally:
            self._calls_under_way -= 1

    async def close(self) -> None:
        if self._model:
            await self._model.close()

    async def _reply(self, model: LanguageModel, prompt: Prompt, size: int) -> Reply:
        self._waiter.stop.check()
        try:
            return await self._waiter.wait(model.ask(prompt))
        except Interrupted:
            state = self._log.state
            if state.connection != MOCK and not state.quirks.not_before:  # it may be billed
                self._log.record(ev.Spent(usage=self._usage(0, size, Reply())))
            raise

    def _open(self) -> LanguageModel:
        log, choice = self._log, self._choice or self._stored_choice()
        retries = RetryPolicy(
            self._retry_seconds,
            self._waiter.clock,
            announce=log.notice,
            has_answered=lambda: log.state.quirks.answered,
            held_until=self._store_retry_time,
        )
        options, deadline = log.state.options, self._settings.stayer_request_seconds
        return self._backends.model or open_model(
            choice, options, retries, log.cleaner, deadline, backoffs=self._backends.backoffs
        )

    def _stored_choice(self) -> Choice:
        """The run began with only commands left to do, and then a further goal came."""
        state = self._log.state
        with suppress(UsageError):
            choice = choose(self._settings, state.options, None, state.connection)
            if state.connection and choice.connection.origin == state.connection.origin:
                return with_prices(choice, state.options, state.connection, charged=True)
        raise Pause(
            "model",
            "A further goal has come, which needs a model. If none is set up, set OPENAI_API_KEY, "
            "FIRST_API_KEY or OLLAMA_MODEL. Resume to plan it.",
        )

    async def _store_retry_time(self, time: datetime) -> None:
        quirks = self._log.state.quirks
        since = quirks.failing_since or self._waiter.clock.now()
        self._log.record(
            ev.QuirksLearnt(quirks=replace(quirks, not_before=time, failing_since=since))
        )
        await self._log.sync()
        if self._waiter.no_wait:
            raise NotReadyError.until("provider", "the provider", time)

    def _adopt(self, traits: Traits) -> None:
        state, context = self._log.state, self.context
        if (stated := state.options.context_tokens or traits.window) != context.stated:
            context.stated, context.shrunk = stated, None
        # A learnt limit holds until the user or the server states another size.
        if not stated or state.quirks.window_stated == self._stated_window():
            context.shrunk = context.shrunk or state.quirks.window
        told = replace(
            state.quirks,
            small=traits.parameters < SMALL_PARAMETERS if traits.parameters else state.quirks.small,
            vision=state.quirks.vision if traits.vision is None else traits.vision,
        )
        if told != state.quirks:
            self._log.record(ev.QuirksLearnt(quirks=told))
        if traits.small and state.options.tool_calls == "auto":
            self._log.record(*switch_to_schema(self._log.state, "The model is small"))
        self._is_connected = not traits.was_down

    def _stated_window(self) -> str:
        source = "--context-tokens" if self._log.state.options.context_tokens else "server"
        return f"{source} {self.context.stated}" if self.context.stated else ""

    def _learn(self, prompt: Prompt, reply: Reply, dropped_past: int | None) -> None:
        quirks, window, note = self._log.state.quirks, self.context.shrunk, ""
        charged = quirks.charged or bool(reply.cost)
        learnt = replace(
            quirks, answered=True, not_before=None, failing_since=None, charged=charged
        )
        if prompt.images:
            learnt = replace(learnt, vision=True)
        if window:  # stored only now that a request has fitted it
            stated = self._stated_window() or quirks.window_stated
            learnt = replace(learnt, window=window, window_stated=stated)
        if dropped_past:
            note = (
                f"Warning: the server silently drops messages past about {window:,} tokens, so the "
                "context is kept under that. For Ollama, raise OLLAMA_CONTEXT_LENGTH."
            )
        elif learnt.window != quirks.window:
            note = (
                f"The context is kept under {window:,} tokens; a new --context-tokens changes that."
            )
        if note or learnt != quirks:
            self._log.record(ev.QuirksLearnt(quirks=learnt, note=note))

    def _usage(self, steps: int, size: int, reply: Reply) -> Usage:
        state, usage = self._log.state, self.context.usage(steps, size, reply)
        return with_cost(usage, reply, reply.connection or state.connection or MOCK, state.options)

    def _check_limits(self) -> None:
        for limit in limits(self._log.state):
            under_way = self._calls_under_way if limit.flag == "--max-steps" else 0
            if limit.flag != "--max-jobs" and (pause := limit.pause(under_way)):
                raise pause
