"""Runs and chats call a model through this one client.

It falls back to another model in an outage, measures the context, and prices and traces each call.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import partial
from urllib.parse import urlsplit

from agent.common.redaction import Redactor
from agent.common.times import format_duration
from agent.common.tracing import span
from agent.llm.interface import Json, LanguageModel, Prompt, Reply, Traits
from agent.llm.mock import MockModel
from agent.llm.prices import with_cost
from agent.llm.providers import Choice
from agent.llm.remote import RemoteModel
from agent.llm.retries import (
    LONGEST_RETRY_AFTER,
    ModelNotFoundError,
    OutageError,
    RetryPolicy,
    SharedBackoffs,
    TransientError,
)
from agent.llm.schema_calls import EXAMPLES_SIZE
from agent.llm.schemas import is_external
from agent.state.model import Message, Usage
from agent.state.options import ASSUMED_WINDOW, Connection, Options

SECONDS_BEFORE_FALLBACK = 2  # of retries, so that one failed request changes no model
SECONDS_BEFORE_RETURN = 60
SECONDS_GONE = 3600  # before a model that was not found is tried again
SMALLEST_WINDOW = 1500
TASKS_TRACKED = 100
MOST_CHARACTERS_PER_TOKEN = 4.5  # in ordinary text
FULL = 0.7  # of the window; the rest is for the reply, and for error in the estimate


@dataclass
class Context:
    """Tracks the context window. Sizes are in characters, turned to tokens at a measured rate."""

    stated: int | None = None  # by the user, the server or the price table
    shrunk: int | None = None  # after the server refused a request
    overflows: int = 0  # in a row
    characters_per_token: float = 3.5
    last: dict[int, tuple[int, int]] = field(default_factory=dict)  # a task's size and tokens

    @property
    def window(self) -> int:
        stated = self.stated or ASSUMED_WINDOW
        return min(stated, self.shrunk or stated)

    @property
    def budget(self) -> int:
        return int(self.window * FULL * self.characters_per_token)

    @property
    def max_output(self) -> int | None:
        """Return a cap on a reply's tokens if the window is so small that one could fill it."""
        return self.window // 4 if self.stated and self.stated <= 16_384 else None

    def tokens(self, size: int) -> int:
        return int(size / self.characters_per_token)

    def usage(self, steps: int, size: int, reply: Reply) -> Usage:
        """Count a call's tokens, with estimates where the server reports none. It has no cost."""

        def count(reported: int | None, characters: int) -> int:
            return self.tokens(characters) if reported is None or reported < 0 else reported

        written = len(reply.text) + sum(len(call.arguments) for call in reply.calls)
        return Usage(
            steps=steps,
            input_tokens=count(reply.input_tokens, size),
            output_tokens=count(reply.output_tokens, written),
        )

    def answered(self, size: int, input_tokens: int | None) -> None:
        if input_tokens:
            self.characters_per_token = min(max(size / input_tokens, 1), 4)

    def dropped_past(self, prompt: Prompt, size: int, input_tokens: int | None) -> int | None:
        """Return the window if a request grew and its count did not, as when Ollama drops text."""
        if prompt.purpose != "step":
            return None
        # Chat templates omit the reasoning from before the latest user message, which lowers the
        # count. So a request is compared only with one that it extends, with as much omitted.
        reasoning = omitted = 0
        for message in prompt.messages:
            reasoning += _reasoning_size(message)
            omitted = reasoning if message.role == "user" else omitted
        task = hash((prompt.system, prompt.schema_calls, prompt.messages[0].content, omitted))
        size, tokens = size - reasoning, input_tokens or 0
        last_size, last_tokens = self.last.pop(task, (0, 0))
        self.last[task] = (size, tokens)
        if len(self.last) > TASKS_TRACKED:
            del self.last[next(iter(self.last))]
        stuck = size > last_size and SMALLEST_WINDOW <= tokens <= last_tokens
        if not (stuck and size > tokens * MOST_CHARACTERS_PER_TOKEN):
            return None
        self.shrunk = min(last_tokens, self.window)
        return self.shrunk

    def overflowed(self, size: int, window: int | None) -> None:
        self.overflows += 1
        self.shrunk = max(min(window or self.window, self.window, self.tokens(size)), 1)


@dataclass(frozen=True)
class _Member:
    place: int
    connection: Connection
    model: LanguageModel


class ModelClient:
    """Calls a chain of models. A subclass picks them, and acts before and after each call.

    `down_until` has a model's place in the order from its failure until it answers again.
    """

    def __init__(
        self,
        options: Options,
        retries: RetryPolicy,
        redactor: Redactor,
        deadline: float,
        stand_in: LanguageModel | None,
        backoffs: SharedBackoffs | None = None,
    ) -> None:
        self.context, self.traits = Context(), Traits(was_down=True)
        self.down_until: dict[int, datetime] = {}
        self._options, self._retries, self._redactor = options, retries, redactor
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
            retries = replace(retries, seconds=seconds, held_until=None, overrun=0)

        def member(place: int, one: Choice) -> _Member:
            model, workspace = one.model, self._options.workspace
            if one.connection.provider == "mock":
                model = MockModel(self._options.mock_delay, retries.clock)
            elif model is None:
                model = RemoteModel(
                    one, workspace, retries, self._redactor, self._deadline, self._backoffs
                )
            return _Member(place, one.connection, model)

        self._chain = [member(*one) for one in enumerate((choice, *choice.fallbacks))]
        summary = [member(len(self._chain), choice.summary)] if choice.summary else []
        self._for_summaries = [*summary, *self._chain]

    async def _learn_traits(self) -> None:
        self.traits = await self._chain[0].model.traits()
        listed = self._chain[0].connection.window
        stated = self._options.context_tokens or self.traits.window or listed
        if stated != self.context.stated:
            self.context.stated, self.context.shrunk = stated, None

    async def _call(self, prompt: Prompt, size: int) -> tuple[Reply, Usage]:
        prompt = replace(prompt, max_output=self.context.max_output)
        members = self._for_summaries if prompt.purpose in ("summary", "facts") else self._chain
        if self._stand_in:  # a chat's turn, whose own client traces the call, or a test's model
            reply = await self._stand_in.ask(prompt)
        elif len(self._for_summaries) == 1:
            reply = await _ask_traced(members[0].model, members[0].connection, prompt)
        else:
            attempt = partial(self._ask_each, members, prompt)
            reply = await self._retries.call(attempt, once=prompt.once)
        self.context.answered(size, reply.input_tokens)
        return reply, await self._usage(1, size, reply)

    async def _usage(self, steps: int, size: int, reply: Reply) -> Usage:
        connection = reply.connection or self._chain[0].connection
        usage = self.context.usage(steps, size, reply)
        return await with_cost(usage, reply, connection, self._options)

    async def _ask_each(self, members: Sequence[_Member], prompt: Prompt) -> Reply:
        now, failures = self._retries.clock.now(), []
        ordered = sorted(members, key=lambda one: self.down_until.get(one.place, now) > now)
        for member, following in zip(ordered, [*ordered[1:], None], strict=True):
            sent = replace(prompt, once=prompt.once or member.place in self.down_until)
            try:
                reply = await _ask_traced(member.model, member.connection, sent)
            except OutageError as outage:
                failures.append(outage.failure)
                self._mark_as_down(member, outage.failure, following)
            except ModelNotFoundError as error:
                # Before any answer, it is more likely a mistyped name than a retired model.
                if not (self._retries.has_answered() and (following or failures)):
                    raise
                self._mark_as_down(member, TransientError(error.said, SECONDS_GONE), following)
            else:
                if self.down_until.pop(member.place, None):
                    self._retries.announce(f"{member.connection.model} answers again, and is used.")
                return reply
        raise min(failures, key=lambda failure: (failure.retry_after, failure.unreachable))

    def _mark_as_down(
        self, member: _Member, failure: TransientError, following: _Member | None
    ) -> None:
        seconds = min(max(SECONDS_BEFORE_RETURN, failure.retry_after), LONGEST_RETRY_AFTER)
        if following and member.place not in self.down_until:
            name, other = member.connection.model, following.connection.model
            self._retries.announce(
                f"{name} is not answering ({failure}). Falling back to {other}; "
                f"{name} is tried again in {format_duration(seconds)}."
            )
        self.down_until[member.place] = self._retries.clock.now() + timedelta(seconds=seconds)


def size_of(prompt: Prompt) -> int:
    tools = sum(map(_tool_size, prompt.tools))
    examples = EXAMPLES_SIZE if prompt.schema_calls else 0
    return len(prompt.system) + tools + examples + sum(message.size for message in prompt.messages)


def _tool_size(tool: Json) -> int:
    """Estimate a tool's size. A built-in's schema is too small to measure at each step."""
    return len(tool["description"]) + (len(str(tool["parameters"])) if is_external(tool) else 250)


def _reasoning_size(message: Message) -> int:
    return len(str(message.native.items)) if message.native else 0


async def _ask_traced(model: LanguageModel, connection: Connection, prompt: Prompt) -> Reply:
    """Ask within one span, which covers the retries. No other span has the usage."""
    attributes = {
        "gen_ai.provider.name": connection.provider,
        "gen_ai.request.model": connection.model,
        "server.address": urlsplit(connection.base_url).hostname,
    }
    with span("chat", connection.model, attributes) as current:
        current.set_content("gen_ai.system_instructions", lambda: [_text(prompt.system)])
        current.set_content("gen_ai.input.messages", lambda: list(map(_sent, prompt.messages)))
        reply = await model.ask(prompt)
        current.set({"gen_ai.usage.input_tokens": reply.input_tokens})
        current.set({"gen_ai.usage.output_tokens": reply.output_tokens})
        current.set_content("gen_ai.output.messages", lambda: [_received(reply)])
        return reply


def _sent(message: Message) -> Json:
    parts = [_text(message.content)] if message.content else []
    if message.call_id:
        parts = [{"type": "tool_call_response", "id": message.call_id, "response": message.content}]
    parts += [_call(call.name, call.arguments) | {"id": call.id} for call in message.calls]
    return {"role": message.role, "parts": parts}


def _received(reply: Reply) -> Json:
    text = [_text(reply.text)] if reply.text else []
    calls = [_call(call.name, call.arguments) for call in reply.calls]
    ending = "length" if reply.cut_off else "tool_call" if calls else "stop"
    ending = "content_filter" if reply.filtered else ending
    return {"role": "assistant", "parts": [*text, *calls], "finish_reason": ending}


def _call(name: str, arguments: object) -> Json:
    return {"type": "tool_call", "name": name, "arguments": arguments}


def _text(content: str) -> Json:
    return {"type": "text", "content": content}
