"""HTTP requests to a model server. Import this and build a `Pool` in a thread: both are slow."""

import asyncio
import json
import ssl
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from functools import lru_cache
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any, cast
from weakref import WeakSet

import anyio
import httpx2

from agent.errors import Pause, UsageError
from agent.llm.failures import NetworkError, StatusError
from agent.network import Network
from agent.network.transport import ProxyLoginError, Transport

MOST_IDLE, IDLE_SECONDS = 20, 5
MOST_REDIRECTS = 20
# httpx2 lets the last two through from a TLS stream.
NETWORK_ERRORS = (httpx2.RequestError, ssl.SSLError, anyio.EndOfStream)
NO_CONNECTION = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError)
_parsed = lru_cache(64)(httpx2.URL)


class Pool:
    """Connections that agents on one event loop share. It holds no key, header or cookie."""

    def __init__(self, network: Network) -> None:
        anyio.run(anyio.sleep, 0)  # imports anyio's asyncio backend here, and not on the loop
        limits = httpx2.Limits(
            max_connections=None, max_keepalive_connections=MOST_IDLE, keepalive_expiry=IDLE_SECONDS
        )
        self.client = httpx2.AsyncClient(
            transport=Transport(network, limits),
            cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
            timeout=httpx2.Timeout(None, connect=15),
        )
        self.sockets: WeakSet[Any] = WeakSet()
        self._requests = 0
        self._cleanup: asyncio.TimerHandle | asyncio.Task[None] | None = None

    def __enter__(self) -> None:
        """Entered for each request: httpx2 closes expired connections only during a request."""
        self._requests += 1
        if isinstance(self._cleanup, asyncio.TimerHandle):
            self._cleanup.cancel()

    def __exit__(self, *_: object) -> None:
        self._requests -= 1
        if not self._requests and not self.client.is_closed:
            self._cleanup = asyncio.get_running_loop().call_later(IDLE_SECONDS + 0.1, self._expire)

    async def close(self) -> None:
        if self._cleanup:
            self._cleanup.cancel()
        await self.client.aclose()

    def _expire(self) -> None:
        expired, self.sockets = list(self.sockets), WeakSet()
        self._cleanup = asyncio.create_task(_close_all(expired))


async def _close_all(sockets: list[Any]) -> None:
    for socket in sockets:
        with suppress(OSError):
            await socket.aclose()


class Client:
    """One agent's headers and cookies, over a shared pool.

    Raises NetworkError or StatusError, or Pause for a proxy that a person must put right.
    """

    def __init__(self, pool: Pool, headers: dict[str, str]) -> None:
        self._pool, self._cookies = pool, httpx2.Cookies()
        self._headers, self._given = pool.client.headers.copy(), headers

    def log_in(self, key: str) -> None:
        self._headers["authorization"] = f"Bearer {key}"
        self._headers.update(self._given)  # which may have another kind of login

    async def get(self, url: str) -> bytes:
        return await self._request(url, None)

    async def post(self, url: str, body: bytes) -> bytes:
        return await self._request(url, body)

    async def stream(self, url: str, body: bytes, on_event: Callable[[object], None]) -> None:
        """Pass on the JSON of each server-sent event. ValueError for one that reports an error."""
        await self._request(url, body, on_event)

    async def _request(
        self, url: str, body: bytes | None, on_event: Callable[[object], None] | None = None
    ) -> bytes:
        method = "GET" if body is None else "POST"
        request = httpx2.Request(method, _parsed(url), headers=self._headers, content=body)
        if body is not None:
            request.headers.setdefault("Content-Type", "application/json")
        try:
            with self._pool:
                async with aclosing(await self._send(request)) as response:
                    if on_event and response.is_success:
                        await _read_events(response, on_event)
                        return b""
                    content = await response.aread()
        except ProxyLoginError as error:
            raise Pause("login", str(error)) from None
        except UsageError as error:  # a redirect has led to a proxy that cannot be used
            raise Pause("model", str(error)) from None
        except NETWORK_ERRORS as error:
            raise NetworkError(str(error), unreachable=isinstance(error, NO_CONNECTION)) from None
        if not response.is_success:
            raise StatusError(response.status_code, response.text, response.headers)
        return content

    async def _send(self, request: httpx2.Request) -> httpx2.Response:
        """Redirects are followed here, because the shared client keeps no cookies."""
        for _ in range(MOST_REDIRECTS + 1):
            if self._cookies:
                self._cookies.set_cookie_header(request)
            response = await self._pool.client.send(request, stream=True)
            self._cookies.extract_cookies(response)
            if socket := response.extensions.get("network_stream"):
                self._pool.sockets.add(socket)
            if response.next_request is None:
                return response
            request = response.next_request
            await response.aclose()
        raise httpx2.TooManyRedirects("Exceeded maximum allowed redirects.")


async def _read_events(response: httpx2.Response, on_event: Callable[[object], None]) -> None:
    response.headers["Content-Type"] = "text/event-stream"  # a gateway may mislabel it
    source = aiter(httpx2.EventSource(response, max_event_size=None))
    async with aclosing(cast(AsyncGenerator[httpx2.ServerSentEvent], source)) as events:
        async for event in events:
            if event.data.startswith("[DONE]"):
                return
            if event.data:
                data = json.loads(event.data)
                if isinstance(data, dict) and data.get("error"):
                    raise ValueError("the stream reported an error")
                on_event(data)
