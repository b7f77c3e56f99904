"""One call to the model: within the limits, cancelled by a stop, and counted."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime

from agent.backends import Backends
from agent.errors import Pause, UsageError
from agent.llm.client import ModelClient
from agent.llm.context import size_of
from agent.llm.interface import Prompt, Reply
from agent.llm.prices import with_prices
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


class RunModel(ModelClient):
    """The model of a run, which records what it learns about the server in the journal."""

    def __init__(
        self,
        log: EventLog,
        waiter: Waiter,
        choice: Choice | None,
        settings: Settings,
        retry_seconds: float,
        backends: Backends,
    ) -> None:
        retries = RetryPolicy(
            retry_seconds,
            waiter.clock,
            announce=log.notice,
            has_answered=lambda: log.state.quirks.answered,
            held_until=self._store_retry_time,
        )
        options, deadline = log.state.options, settings.stayer_request_seconds
        super().__init__(options, retries, log.cleaner, deadline, backends.model, backends.backoffs)
        self._log, self._waiter, self._choice, self._settings = log, waiter, choice, settings
        self._connecting = asyncio.Lock()
        self._calls_under_way = 0

    @property
    def is_small(self) -> bool:
        state = self._log.state
        return state.quirks.small or calls_by_schema(state) or self.context.window < SMALL_WINDOW

    async def connect(self) -> None:
        """Connect on first use, since a run that needs no model should not pay for one."""
        async with self._connecting:
            if not self._chain:
                await self._log.sync()
                self._open(self._choice or self._stored_choice())
            if self.traits.was_down:
                await self._waiter.wait(self._learn_traits())
                self._record_traits()

    async def ask(self, prompt: Prompt) -> tuple[Reply, Usage]:
        log, size = self._log, size_of(prompt)
        self._check_limits()
        while (due := log.state.quirks.not_before) and due > self._waiter.clock.now():
            await self._waiter.sleep_toward(due, "provider", "the provider")
        await self.connect()
        self._check_limits()  # other tasks may have spent in the meantime
        with self.unrecorded_call():
            await log.before_effect()
            self._waiter.stop.check()
            try:
                reply, usage = await self._waiter.wait(self._call(prompt, size))
            except Interrupted:
                may_be_billed = log.state.connection != MOCK and not log.state.quirks.not_before
                if may_be_billed:
                    log.record(ev.Spent(usage=self._usage(0, size, Reply())))
                raise
        self._learn(prompt, reply, self.context.dropped_past(prompt, size, reply.input_tokens))
        return reply, usage

    @contextmanager
    def unrecorded_call(self) -> Iterator[None]:
        """Count a call toward --max-steps while the state does not have its usage yet."""
        self._calls_under_way += 1
        try:
            yield
        finally:
            self._calls_under_way -= 1

    def _stored_choice(self) -> Choice:
        """Choose the stored model for a goal that came to a run with only commands to do."""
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

    def _record_traits(self) -> None:
        state, context, traits = self._log.state, self.context, self.traits
        # A learnt limit holds until the user or the server states another size.
        if not context.stated or state.quirks.window_stated == self._stated_window():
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

    def _check_limits(self) -> None:
        for limit in limits(self._log.state):
            under_way = self._calls_under_way if limit.flag == "--max-steps" else 0
            if limit.flag != "--max-jobs" and (pause := limit.pause(under_way)):
                raise pause
