"""Send requests through OpenAI's SDK. Import and build this in a thread: both are slow."""

import asyncio
import ssl
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import anyio
import httpx2
import openai
from pydantic_core import to_json

from agent.common.errors import Pause, UsageError
from agent.common.network import Network
from agent.common.text import as_text
from agent.common.transport import ProxyLoginError, Transport, tls_context
from agent.llm.interface import Json
from agent.llm.providers import Choice
from agent.llm.retries import StatusError, TransientError

IDLE_SECONDS = 5
MOST_IDLE = 20
TIMEOUT = httpx2.Timeout(None, connect=15)  # the caller limits the time of the whole request
_NO_CONNECTION = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError)


class _Connections(Transport):
    """Shares connections among the agents on one event loop. It holds no key, header or cookie."""

    def __init__(self, network: Network) -> None:
        anyio.run(anyio.sleep, 0)  # imports anyio's asyncio backend here, and not on the loop
        limits = httpx2.Limits(
            max_connections=None, max_keepalive_connections=MOST_IDLE, keepalive_expiry=IDLE_SECONDS
        )
        super().__init__(network, limits)
        self._users: set[Client] = set()
        self._requests = 0
        self._expiry: asyncio.TimerHandle | None = None
        self._closing: Awaitable[object] | None = None

    @contextmanager
    def used_by(self, client: "Client") -> Iterator[None]:
        """Close the connections after an idle time, which httpx2 does only during a request."""
        self._users.add(client)
        self._requests += 1
        if self._expiry:
            self._expiry.cancel()
        try:
            yield
        finally:
            self._requests -= 1
            if not self._requests:
                self._expiry = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._expire)

    async def release(self, client: "Client") -> None:
        self._users.discard(client)
        if self._expiry and not self._users:
            self._expiry.cancel()
            await self.aclose()

    def _expire(self) -> None:
        # The routes are taken now, so that a request that begins meanwhile gets new ones.
        closing = [route.aclose() for route in self.take_routes()]
        self._closing = asyncio.gather(*closing, return_exceptions=True)


_pools: WeakValueDictionary[object, _Connections] = WeakValueDictionary()
_finding_a_pool = threading.Lock()


def _pool_for(network: Network, loop: asyncio.AbstractEventLoop) -> _Connections:
    with _finding_a_pool:
        key = (loop, network, tls_context(network.certificates))
        pool = _pools[key] = _pools.get(key) or _Connections(network)
        return pool


class _WithGivenHeaders(openai.AsyncOpenAI):
    """Keeps the SDK from sending OPENAI_ORG_ID and the environment's other headers anywhere."""

    given_headers: dict[str, str]

    @property
    def default_headers(self) -> dict[str, str | openai.Omit]:
        json = "application/json"
        return {"accept": json, "content-type": json, "user-agent": "stayer", **self.given_headers}


class _Events(openai.AsyncStream[object]):
    """Skips the events that have no data, such as a gateway's pings, which the SDK would parse."""

    async def _iter_events(self) -> AsyncIterator[Any]:
        async for event in super()._iter_events():
            if event.data:
                yield event


class Client:
    """Sends requests with one agent's key, headers and cookies, over a shared pool.

    Raises StatusError or TransientError, or Pause for a proxy that a person must put right.
    """

    def __init__(self, choice: Choice, loop: asyncio.AbstractEventLoop) -> None:
        self._base_url, self._pool = choice.connection.base_url, _pool_for(choice.network, loop)
        self._given_headers, hooks = choice.headers, {"request": [self._guard_headers]}
        self._openai = _WithGivenHeaders(
            api_key="none",  # given one, it does not look in the environment
            base_url=self._base_url,
            http_client=httpx2.AsyncClient(
                transport=self._pool, follow_redirects=True, event_hooks=hooks
            ),
            timeout=TIMEOUT,
            max_retries=0,
        )
        self._openai.given_headers = dict(choice.headers)
        self._openai._platform = "Unknown"  # or it starts a thread for a header that is not sent

    def log_in(self, key: str) -> None:
        self._openai.api_key = key

    async def get(self, url: str) -> bytes:
        with self._request():
            return (await self._openai.get(url, cast_to=httpx2.Response)).content

    async def post(self, url: str, body: Json) -> bytes:
        with self._request():
            response = await self._openai.post(url, cast_to=httpx2.Response, content=to_json(body))
            return response.content

    async def stream(self, url: str, body: Json, on_event: Callable[[object], None]) -> None:
        """Pass on the JSON of each server-sent event."""
        with self._request():
            events = await self._openai.post(
                url,
                cast_to=object,
                content=to_json(body | {"stream": True}),
                stream=True,
                stream_cls=_Events,
            )
            async with events:
                async for event in events:
                    match event:
                        case {"type": "response.failed", "response": {"error": error}}:
                            raise StatusError(200, as_text(error), {})
                        case {"type": "error"}:
                            raise StatusError(200, as_text(event), {})
                    on_event(event)

    async def close(self) -> None:
        await self._pool.release(self)

    async def _guard_headers(self, request: httpx2.Request) -> None:
        """Drop the given headers, which may hold a key, where a redirect has dropped the key."""
        if "authorization" not in request.headers:
            for name in self._given_headers:
                request.headers.pop(name, None)

    @contextmanager
    def _request(self) -> Iterator[None]:
        try:
            with self._pool.used_by(self):
                yield
        except openai.APIStatusError as error:
            response = error.response
            if _lost_its_body(response):
                moved = response.url.copy_with(query=None, userinfo=b"")
                advice = "which drops the request's body. Set the base URL to the new address."
                raise Pause("model", f"{self._base_url} redirects to {moved}, {advice}") from None
            raise StatusError(response.status_code, response.text, response.headers) from None
        except openai.APIError as error:
            if error.body:  # an event in a stream
                raise StatusError(200, as_text(error.body), {}) from None
            raise self._network_failure(error.__cause__ or error) from None
        except (httpx2.RequestError, ssl.SSLError, anyio.EndOfStream) as error:
            raise self._network_failure(error) from None  # an SDK lets these out of a stream
        except UsageError as error:  # a redirect has led to a proxy that cannot be used
            raise Pause("model", str(error)) from None

    def _network_failure(self, cause: BaseException) -> Exception:
        if isinstance(cause, ProxyLoginError):
            return Pause("login", str(cause))
        unreachable = isinstance(cause, _NO_CONNECTION)
        return TransientError(f"{self._base_url}: {cause}", unreachable=unreachable)


def _lost_its_body(response: httpx2.Response) -> bool:
    """Return whether a POST was refused after a 301 or 302 had turned it into a GET."""
    return response.status_code in (400, 404, 405) and any(
        hop.status_code in (301, 302) and hop.request.method == "POST" for hop in response.history
    )
