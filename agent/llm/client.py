"""The one client that runs and chats call a model through.

It falls back to another model in an outage, measures the context, and prices and traces each call.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial

from agent.llm.context import Context
from agent.llm.interface import LanguageModel, Prompt, Reply, Traits
from agent.llm.mock import MockModel
from agent.llm.prices import with_cost
from agent.llm.providers import Choice
from agent.llm.remote import RemoteModel
from agent.llm.retries import LONGEST_RETRY_AFTER, OutageError, RetryPolicy
from agent.llm.shared_backoff import SharedBackoffs
from agent.llm.traced import ask_traced
from agent.state.clean import Cleaner
from agent.state.durations import format_duration
from agent.state.options import Connection, Options
from agent.state.usage import Usage

SECONDS_BEFORE_FALLBACK = 2  # of retries, so that one failed request changes no model
SECONDS_BEFORE_RETURN = 60


@dataclass(frozen=True)
class _Member:
    place: int
    connection: Connection
    model: LanguageModel


class ModelClient:
    """A subclass says which models to use, and what to do before and after each call.

    `down_until` has a model's place in the order from its failure until it answers again.
    """

    def __init__(
        self,
        options: Options,
        retries: RetryPolicy,
        cleaner: Cleaner,
        deadline: float,
        stand_in: LanguageModel | None,
        backoffs: SharedBackoffs | None = None,
    ) -> None:
        self.context, self.traits = Context(), Traits(was_down=True)
        self.down_until: dict[int, datetime] = {}
        self._options, self._retries, self._cleaner = options, retries, cleaner
        self._deadline, self._stand_in, self._backoffs = deadline, stand_in, backoffs
        self._chain: list[_Member] = []  # the primary model, and then its fallbacks
        self._for_summaries: list[_Member] = []

    async def close(self) -> None:
        for member in self._for_summaries:
            if isinstance(member.model, RemoteModel):
                await member.model.close()

    def _open(self, choice: Choice) -> None:
        """Create the models. Each connects at its first request."""
        if self._stand_in:
            self._chain = self._for_summaries = [_Member(0, choice.connection, self._stand_in)]
            return
        retries = self._retries
        if choice.fallbacks or choice.summary:  # each gives up quickly, and all are then retried
            seconds = min(retries.seconds, SECONDS_BEFORE_FALLBACK if choice.fallbacks else 0)
            retries = replace(retries, seconds=seconds, held_until=None, is_hard_limit=True)

        def member(place: int, one: Choice) -> _Member:
            model, workspace = one.model, self._options.workspace
            if one.connection.provider == "mock":
                model = MockModel(self._options.mock_delay, retries.clock)
            elif model is None:
                model = RemoteModel(
                    one, workspace, retries, self._cleaner, self._deadline, self._backoffs
                )
            return _Member(place, one.connection, model)

        self._chain = [member(*one) for one in enumerate((choice, *choice.fallbacks))]
        summary = [member(len(self._chain), choice.summary)] if choice.summary else []
        self._for_summaries = [*summary, *self._chain]

    async def _learn_traits(self) -> None:
        self.traits = await self._chain[0].model.traits()
        if (stated := self._options.context_tokens or self.traits.window) != self.context.stated:
            self.context.stated, self.context.shrunk = stated, None

    async def _call(self, prompt: Prompt, size: int) -> tuple[Reply, Usage]:
        prompt = replace(prompt, max_output=self.context.max_output)
        members = self._for_summaries if prompt.purpose in ("summary", "facts") else self._chain
        if self._stand_in:  # a chat's turn, whose own client traces the call, or a test's model
            reply = await self._stand_in.ask(prompt)
        elif len(self._for_summaries) == 1:
            reply = await ask_traced(members[0].model, members[0].connection, prompt)
        else:
            attempt = partial(self._ask_each, members, prompt)
            reply = await self._retries.call(attempt, once=prompt.once)
        self.context.answered(size, reply.input_tokens)
        return reply, self._usage(1, size, reply)

    def _usage(self, steps: int, size: int, reply: Reply) -> Usage:
        connection = reply.connection or self._chain[0].connection
        return with_cost(self.context.usage(steps, size, reply), reply, connection, self._options)

    async def _ask_each(self, members: Sequence[_Member], prompt: Prompt) -> Reply:
        now, failures = self._retries.clock.now(), []
        ordered = sorted(members, key=lambda one: self.down_until.get(one.place, now) > now)
        for member, following in zip(ordered, [*ordered[1:], None], strict=True):
            sent = replace(prompt, once=prompt.once or member.place in self.down_until)
            try:
                reply = await ask_traced(member.model, member.connection, sent)
            except OutageError as outage:
                failures.append(outage.failure)
                self._mark_as_down(member, outage, following)
            else:
                if self.down_until.pop(member.place, None):
                    self._retries.announce(f"{member.connection.model} answers again, and is used.")
                return reply
        raise min(failures, key=lambda failure: (failure.retry_after, failure.unreachable))

    def _mark_as_down(
        self, member: _Member, outage: OutageError, following: _Member | None
    ) -> None:
        seconds = min(max(SECONDS_BEFORE_RETURN, outage.failure.retry_after), LONGEST_RETRY_AFTER)
        if following and member.place not in self.down_until:
            name, other = member.connection.model, following.connection.model
            self._retries.announce(
                f"{name} is not answering ({outage.failure}). Falling back to {other}; "
                f"{name} is tried again in {format_duration(seconds)}."
            )
        self.down_until[member.place] = self._retries.clock.now() + timedelta(seconds=seconds)
