"""A model behind an OpenAI-compatible server. Importing this loads the SDK, which is slow."""

import asyncio
import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import openai
from pydantic_core import to_json

from agent.errors import Pause
from agent.llm import chat, responses, schema_calls
from agent.llm.failures import (
    MalformedReplyError,
    RoleOrderError,
    SchemaRejectedError,
    TransientError,
    interpret,
    retry_after,
)
from agent.llm.interface import Json, Prompt, Reply, Traits
from agent.llm.key_command import fetch_key
from agent.llm.providers import Choice
from agent.llm.retries import RetryPolicy
from agent.llm.traits import learn_traits
from agent.state.clean import Cleaner
from agent.state.model import Message
from agent.state.options import Options


class _ForeignClient(openai.AsyncOpenAI):
    """Leaves out the headers that the SDK takes from OPENAI_* variables for any server."""

    @property
    def default_headers(self) -> dict[str, str | openai.Omit]:
        kind = "application/json"
        return {"Accept": kind, "Content-Type": kind, "User-Agent": "stayer"}


class RemoteModel:
    def __init__(
        self,
        choice: Choice,
        options: Options,
        retries: RetryPolicy,
        cleaner: Cleaner,
        deadline: float,
    ) -> None:
        self._connection = connection = choice.connection
        self._retries, self._cleaner, self._deadline = retries, cleaner, deadline
        self._wire = responses if connection.api == "responses" else chat
        self._options, self._needs_key = options, bool(options.api_key_command)
        self._logging_in, self._logins = asyncio.Lock(), 0
        self._takes_schemas = self._takes_user_after_tool = True
        self._streams = connection.provider != "first"  # its streams hide the cause of an error
        client = openai.AsyncOpenAI if connection.provider == "openai" else _ForeignClient
        self._client = client(
            api_key=choice.key or "none",  # given none, the SDK would send OPENAI_API_KEY
            base_url=connection.base_url,
            max_retries=0,
            timeout=openai.Timeout(None, connect=15),
        )

    async def ask(self, prompt: Prompt) -> Reply:
        await self._log_in()
        by_schema = prompt.schema_calls and bool(prompt.tools)
        sent = schema_calls.rewrite(prompt) if by_schema else prompt
        if not self._takes_schemas:
            sent = replace(sent, schema=None)
        if not (as_stored := self._takes_user_after_tool):
            sent = replace(sent, messages=list(_with_acknowledgements(sent.messages)))
        body = self._wire.request(sent, self._connection)
        if (
            prompt.on_text
            and self._streams
            and (streamed := await self._stream(body, prompt.on_text))
        ):
            return streamed
        try:
            reply: Reply = await self._retries.call(partial(self._post, body), once=prompt.once)
        except SchemaRejectedError:
            self._takes_schemas = False
            return await self.ask(prompt)
        except RoleOrderError:
            if not as_stored:
                raise
            self._takes_user_after_tool = False
            return await self.ask(prompt)
        except MalformedReplyError as error:
            return Reply(malformed=str(error))
        return schema_calls.read(reply) if by_schema else reply

    async def traits(self) -> Traits:
        await self._log_in()
        return await learn_traits(self._client, self._connection)

    async def close(self) -> None:
        await self._client.close()

    async def _log_in(self) -> None:
        async with self._logging_in:  # one login serves all the tasks in flight
            if self._needs_key and (command := self._options.api_key_command):
                workspace = self._options.workspace
                self._client.api_key = await fetch_key(command, workspace, self._cleaner)
                self._needs_key, self._logins = False, self._logins + 1

    async def _stream(self, body: Json, on_text: Callable[[str], None]) -> Reply | None:
        """None after any trouble, which the plain request then meets and knows what to do with."""
        pieces, ending = [], None
        with suppress(openai.APIError, TimeoutError, ValueError):
            async with asyncio.timeout(self._deadline):
                events = await self._client.post(
                    self._wire.PATH,
                    content=to_json(body | {"stream": True}),
                    cast_to=object,
                    stream=True,
                    stream_cls=openai.AsyncStream[object],
                )
                async with events:
                    async for event in events:
                        piece, ends = self._wire.streamed(event)
                        pieces.append(piece)
                        on_text(self._cleaner.text(piece))
                        ending = ends or ending
        if ending is None:
            return None
        if ending == "filtered":
            return Reply(filtered=True, output_tokens=sum(map(bool, pieces)))  # about one each
        return Reply(self._cleaner.text("".join(pieces)), cut_off=ending == "cut_off")

    async def _post(self, body: Json, *, may_log_in: bool = True) -> Reply:
        began, logins = time.monotonic(), self._logins
        # The SDK's typed methods cost more CPU for each message sent; its plain `post` does not.
        try:
            async with asyncio.timeout(self._deadline):  # its own timeout restarts with each byte
                raw = await self._client.post(self._wire.PATH, content=to_json(body), cast_to=bytes)
        except TimeoutError:
            raise TransientError(f"no reply within {self._deadline:g} s") from None
        except openai.APIConnectionError as error:
            cause = f"{self._connection.base_url}: {error.__cause__ or error}"
            raise TransientError(cause, unreachable=_never_connected(error)) from None
        except openai.APIStatusError as error:
            wait = retry_after(error.response.headers, self._retries.clock.now())
            failure = interpret(
                error.status_code, self._cleaner.text(error.response.text), wait, body
            )
            key_is_refused = error.status_code == 401 and isinstance(failure, Pause)
            if key_is_refused and may_log_in and self._options.api_key_command:
                self._needs_key |= logins == self._logins
                await self._log_in()
                return await self._post(body, may_log_in=False)
            raise failure from None
        text = raw.decode(errors="replace")
        try:
            reply: Reply = self._wire.reply(self._cleaner.value(json.loads(text)), self._connection)
        except (ValueError, RecursionError):
            said = f"not a usable reply: {self._cleaner.text(text)}"
            raise interpret(200, said, 0, body) from None
        reply.seconds, reply.secret = time.monotonic() - began, self._cleaner.secret_in(text)
        return reply


def _with_acknowledgements(messages: Sequence[Message]) -> Iterator[Message]:
    """An assistant message between each tool result and a user message. It may not be empty."""
    for place, message in enumerate(messages):
        if message.role == "user" and place and messages[place - 1].role == "tool":
            yield Message(task_id=None, role="assistant", content="I have the result.")
        yield message


def _never_connected(error: openai.APIConnectionError) -> bool:
    return type(error.__cause__).__name__ in ("ConnectError", "ConnectTimeout")
