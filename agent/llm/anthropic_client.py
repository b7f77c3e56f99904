"""Send requests through Anthropic's SDK. Import and build this in a thread: both are slow."""

import asyncio
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import anthropic
import httpx2
from pydantic_core import to_json

from agent.llm.interface import Json
from agent.llm.openai_client import TIMEOUT, Client
from agent.llm.providers import Choice
from agent.llm.retries import StatusError, TransientError

MOST_UNSTREAMED_TOKENS = 21_000  # the SDK asks for a stream where a reply may take ten minutes


class AnthropicClient(Client):
    """Sends messages through Anthropic's SDK, and asks for the model list through OpenAI's."""

    def __init__(self, choice: Choice, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(choice, loop)
        self._openai.given_headers = {"anthropic-version": "2023-06-01"}
        self._anthropic = anthropic.AsyncAnthropic(
            api_key="none",  # given one, it looks for no other credentials
            base_url=self._base_url,
            # It follows no redirect, since httpx2 would take `x-api-key` along to any server.
            http_client=httpx2.AsyncClient(transport=self._pool),
            timeout=TIMEOUT,
            max_retries=0,
            open_telemetry=False,  # or the usage would be counted twice
        )
        if choice.has_own_login:  # the SDK has no option against ANTHROPIC_CUSTOM_HEADERS
            self._anthropic._custom_headers = {}
        self._messages = self._anthropic.messages  # which imports its types

    def log_in(self, key: str) -> None:
        super().log_in(key)
        self._anthropic.api_key = key

    async def post(self, url: str, body: Json) -> bytes:
        if isinstance(limit := body["max_tokens"], int) and limit > MOST_UNSTREAMED_TOKENS:
            events: list[object] = []
            await self.stream(url, body, events.append)
            return to_json(events[-1])
        with self._request():
            response = await self._messages.with_raw_response.create(**_arguments(body))
            return await response.http_response.aread()

    async def stream(self, url: str, body: Json, on_event: Callable[[object], None]) -> None:
        with self._request():
            async with self._messages.stream(**_arguments(body)) as stream:
                try:
                    async for text in stream.text_stream:
                        on_event(text)
                    on_event((await stream.get_final_message()).to_dict(warnings=False))
                except (AssertionError, RuntimeError, LookupError, ValueError) as error:
                    raise TransientError(f"{self._base_url}: a broken stream ({error!r})") from None

    @contextmanager
    def _request(self) -> Iterator[None]:
        try:
            with super()._request():
                yield
        except anthropic.APIStatusError as error:  # one in a stream has the status 200
            text = json.dumps(error.body) if error.body else error.message
            raise StatusError(error.status_code, text, error.response.headers) from None
        except anthropic.APIConnectionError as error:
            raise self._network_failure(error.__cause__ or error) from None


def _arguments(body: Json) -> Json:
    """Pass most fields as `extra_body`, since a user's setting may be unknown to the SDK."""
    rest = dict(body)
    required = {name: rest.pop(name) for name in ("model", "max_tokens", "messages")}
    return {**required, "extra_body": rest}
