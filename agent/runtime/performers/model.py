"""Call a run's model within its limits.

`steps.py` builds the prompts and records the replies. Start there to follow a reply's calls.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime

from agent.common.errors import Pause, UsageError
from agent.llm import interface as llm
from agent.llm.client import ModelClient
from agent.llm.prices import with_prices
from agent.llm.providers import MOCK, Choice, choose
from agent.llm.retries import RetryPolicy
from agent.memory.recall import WITHOUT_MEMORY
from agent.runtime.actions import Record
from agent.runtime.decisions import replies
from agent.runtime.event_log import EventLog
from agent.runtime.performers.sources import StableParts
from agent.runtime.prompts.feedback import NEW_LIMITS, WIND_UP
from agent.runtime.setup import Setup
from agent.runtime.waiting import NotReadyError, Waiter
from agent.state import events as ev
from agent.state import limits
from agent.state.model import Usage
from agent.state.queries import calls_by_schema, has_a_server, window_text
from agent.state.stopping import Interrupted
from agent.state.task import Task

SMALL_PARAMETERS = 5e9  # a model with fewer gets the short prompt
SMALL_WINDOW = 16_000  # and so does one with a smaller window
MOST_OVERFLOWS = 4  # in a row


class RunModel(ModelClient):
    """This client keeps to the run's limits and stops, and journals what it learns of a model."""

    def __init__(self, log: EventLog, waiter: Waiter, setup: Setup, backends: llm.Backends) -> None:
        retries = RetryPolicy(
            setup.retry_seconds,
            waiter.clock,
            announce=log.notice,
            has_answered=lambda: log.state.quirks.answered,
            held_until=self._store_retry_time,
        )
        options, deadline = log.state.options, setup.given.settings.stayer_request_seconds
        super().__init__(
            options, retries, log.redactor, deadline, backends.model, backends.backoffs
        )
        self._log, self._waiter, self._setup = log, waiter, setup
        self._connecting = asyncio.Lock()
        self._calls_under_way = 0
        is_same_deadline = setup.state.options.until == options.until
        reminders = limits.reminders_due(setup.state, setup.state.updated_at)
        self._reminders = reminders if is_same_deadline else None  # that the model has had
        # New limits always buy one call for the work, even if that leaves no room for an account.
        has_new_limits = limits.limits(setup.state) != limits.limits(log.state)
        self._assured_step = log.state.usage.steps + 1 if has_new_limits else 1

    @property
    def is_small(self) -> bool:
        state = self._log.state
        return state.quirks.small or calls_by_schema(state) or self.context.window < SMALL_WINDOW

    @property
    def gives_accounts(self) -> bool:
        return has_a_server(self._log.state) and not self._setup.given.chat

    def remind_of_limits(self) -> None:
        """Tell the model what is left, once for each of `limits.REMINDERS`, and if that grows."""
        state, now = self._log.state, self._waiter.clock.now()
        due, told = limits.reminders_due(state, now), self._reminders
        is_over = due and limits.call_limit(state, Usage(steps=2))  # it would not be read
        if self.gives_accounts and due != told and not is_over:
            self._reminders, left = due, limits.what_is_left(state, now)
            self._log.record(ev.Noted(text=(WIND_UP if due else NEW_LIMITS).format(left)))

    async def connect(self) -> None:
        """Connect on first use, since a run that needs no model should not pay for one."""
        async with self._connecting:
            if not self._chain:
                await self._log.sync()
                self._open(self._setup.choice or self._stored_choice())
            if self.traits.was_down:
                await self._waiter.wait(self._learn_traits())
                self._record_traits()

    async def ask(self, prompt: llm.Prompt, size: int) -> tuple[llm.Reply, Usage]:
        log = self._log
        self._check_limits(prompt, size)
        while (due := log.state.quirks.not_before) and due > self._waiter.clock.now():
            await self._waiter.sleep_toward(due, "provider", "the provider")
        await self.connect()
        self._check_limits(prompt, size)  # other tasks may have spent in the meantime
        with self.unrecorded_call():
            await log.before_effect()
            self._waiter.stop.check()
            try:
                reply, usage = await self._waiter.wait(self._call(prompt, size))
            except Interrupted:
                may_be_billed = log.state.connection != MOCK and not log.state.quirks.not_before
                if may_be_billed:
                    log.record(ev.Spent(usage=await self._usage(0, size, llm.Reply())))
                raise
        self._learn(prompt, reply, self.context.dropped_past(prompt, size, reply.input_tokens))
        return reply, usage

    async def ask_or_adapt(
        self, prompt: llm.Prompt, size: int, task: Task | None, parts: StableParts
    ) -> tuple[llm.Reply, Usage] | Record:
        """Ask for a step or a plan. If a change would avoid a refusal, return that change."""
        context, window = self.context, self.context.window
        try:
            answer = await self.ask(prompt, size)
        except llm.ContextOverflowError as overflow:
            if context.window < window:  # another task has met it first
                return Record()
            context.overflowed(size, overflow.window)
            if context.overflows > MOST_OVERFLOWS:
                return replies.too_large(self._log.state)
            return Record(notice="The request was too long for the model; making it shorter.")
        except llm.StalePromptError:
            return Record()
        except llm.ToolsRejectedError:
            return replies.after_rejected_tools(self._log.state)
        except llm.RefusedError as error:
            if change := self._after_refusal(prompt, task, parts, error):
                return change
            raise
        context.overflows = 0
        return answer

    @contextmanager
    def unrecorded_call(self) -> Iterator[None]:
        """Count a call toward --max-steps while the state does not have its usage yet."""
        self._calls_under_way += 1
        try:
            yield
        finally:
            self._calls_under_way -= 1

    def _after_refusal(
        self, prompt: llm.Prompt, task: Task | None, parts: StableParts, error: llm.RefusedError
    ) -> Record | None:
        state = self._log.state
        if isinstance(error, llm.ReasoningRejectedError):
            has_any = any(message.native for message in prompt.messages)
            return replies.after_rejected_reasoning(task) if has_any else None
        if task and prompt.images:
            return replies.after_rejected_images(state, task, error)
        if not isinstance(error, llm.PromptFilteredError):
            return None
        if parts.memory:
            parts.memory = []
            return Record(notice=WITHOUT_MEMORY)
        return replies.after_filtered_prompt(state, task, error)

    def _stored_choice(self) -> Choice:
        """Choose the stored model for a goal that came to a run with only commands to do."""
        state = self._log.state
        with suppress(UsageError):
            choice = choose(self._setup.given.settings, state.options, None, state.connection)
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
        if has_a_server(state) and not traits.was_down:
            told = replace(told, reported_window=traits.window)
        if told != state.quirks:
            window = window_text(replace(state, quirks=told))
            note = "" if window == window_text(state) else f"The context window is {window}."
            self._log.record(ev.QuirksLearnt(quirks=told, note=note))
        if traits.small and state.options.tool_calls == "auto":
            self._log.record(*replies.switch_to_schema(self._log.state, "The model is small"))

    def _stated_window(self) -> str:
        source = "--context-tokens" if self._log.state.options.context_tokens else "server"
        return f"{source} {self.context.stated}" if self.context.stated else ""

    def _learn(self, prompt: llm.Prompt, reply: llm.Reply, dropped_past: int | None) -> None:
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

    def _check_limits(self, prompt: llm.Prompt, size: int) -> None:
        """Pause at a limit, or before a call that would leave no room for the account."""
        state, tokens, calls = self._log.state, self.context.tokens(size), self._calls_under_way + 1
        planned = Usage(steps=calls)
        if prompt.purpose == "account":
            planned = limits.one_call(state, tokens)
        elif self.gives_accounts and state.usage.steps + calls != self._assured_step:
            for_the_account = limits.expected_call(state, limits.ACCOUNT_TOKENS)
            planned = sum([limits.expected_call(state, tokens)] * calls, for_the_account)
        if pause := limits.call_limit(state, planned):
            raise pause
