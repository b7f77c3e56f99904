"""Requests through Anthropic's SDK, over shared connections. Import and build it in a thread."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import anthropic
from pydantic_core import to_json

from agent.errors import Pause
from agent.llm.failures import NetworkError, StatusError
from agent.llm.http_client import NETWORK_ERRORS, NO_CONNECTION, Client, Pool
from agent.llm.interface import Json
from agent.network.transport import ProxyLoginError

MOST_UNSTREAMED_TOKENS = 21_000  # the SDK asks for a stream where a reply may take ten minutes


class _WithoutCustomHeaders(anthropic.AsyncAnthropic):
    """The SDK sends ANTHROPIC_CUSTOM_HEADERS to any server, and has no option against that."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._custom_headers = {}


class AnthropicClient(Client):
    def __init__(self, pool: Pool, url: str, *, has_own_login: bool) -> None:
        super().__init__(pool, {"anthropic-version": "2023-06-01"})  # for the list of models
        self._sdk = (_WithoutCustomHeaders if has_own_login else anthropic.AsyncAnthropic)(
            api_key="none",  # given one, it looks for no other credentials
            base_url=url,
            http_client=pool.client,
            timeout=pool.client.timeout,
            max_retries=0,
            open_telemetry=False,  # or the usage would be counted twice
        )
        self._messages = self._sdk.messages  # which imports its types

    def log_in(self, key: str) -> None:
        super().log_in(key)
        self._sdk.api_key = key

    async def post(self, url: str, body: bytes) -> bytes:
        arguments = self._arguments(body)
        if isinstance(most := arguments["max_tokens"], int) and most > MOST_UNSTREAMED_TOKENS:
            events: list[object] = []
            await self.stream(url, body, events.append)
            return to_json(events[-1])
        with self._pool, _our_errors():
            response = await self._messages.with_raw_response.create(**arguments)
            return await response.http_response.aread()

    async def stream(self, url: str, body: bytes, on_event: Callable[[object], None]) -> None:
        with self._pool, _our_errors():
            async with self._messages.stream(**self._arguments(body)) as stream:
                try:
                    async for text in stream.text_stream:
                        on_event(text)
                    on_event((await stream.get_final_message()).to_dict(warnings=False))
                except (AssertionError, RuntimeError, LookupError, ValueError) as error:
                    raise NetworkError(f"a broken stream ({error!r})", unreachable=False) from None

    def _arguments(self, body: bytes) -> Json:
        """The user's settings may hold a field that this version of the SDK does not name."""
        rest = json.loads(body)
        rest.pop("stream", None)
        required = {name: rest.pop(name) for name in ("model", "max_tokens", "messages")}
        return {**required, "extra_body": rest}


@contextmanager
def _our_errors() -> Iterator[None]:
    try:
        yield
    except anthropic.APIStatusError as error:  # one in a stream has the status 200
        text = json.dumps(error.body) if error.body else error.message
        raise StatusError(error.status_code, text, error.response.headers) from None
    except (anthropic.APIConnectionError, *NETWORK_ERRORS) as error:
        cause = error.__cause__ if isinstance(error, anthropic.APIConnectionError) else error
        if isinstance(cause, ProxyLoginError):
            raise Pause("login", str(cause)) from None
        raise NetworkError(str(cause), unreachable=isinstance(cause, NO_CONNECTION)) from None
