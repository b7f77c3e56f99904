"""Keep the list of a connected server's tools current."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

import mcp
import tenacity
from mcp import types
from mcp.client.subscriptions import ListenNotSupportedError

from agent.clock import Clock

LIST_SECONDS = 60
AFTER_CALL_SECONDS = 2  # the call's result is not on disk yet
PAUSE_SECONDS = 0.2
_BACKOFF = tenacity.wait_exponential(multiplier=2 * PAUSE_SECONDS, max=60)


class Listing:
    def __init__(
        self,
        on_list: Callable[[list[types.Tool]], Awaitable[None]],
        on_failure: Callable[[Exception], None],
        clock: Clock,
    ) -> None:
        self._on_list, self._on_failure, self._sleep = on_list, on_failure, clock.sleep
        self._stale, self._reading = asyncio.Event(), asyncio.Lock()

    async def on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._stale.set()

    async def read(self, client: mcp.Client) -> None:
        async with self._reading:  # so that an older list never replaces a newer one
            page = await client.list_tools()
            tools = list(page.tools)
            while page.next_cursor:
                page = await client.list_tools(cursor=page.next_cursor)
                tools += page.tools
            await self._on_list(tools)

    async def after_call(self, client: mcp.Client) -> None:
        """The next step needs what the call has changed, and the notification may come later."""
        try:
            await asyncio.wait_for(self.read(client), AFTER_CALL_SECONDS)
        except Exception:
            self._stale.set()

    async def follow(self, client: mcp.Client) -> None:
        """Keep the list current until this is cancelled."""
        await asyncio.gather(self._read_when_stale(client), self._subscribe(client))

    async def _read_when_stale(self, client: mcp.Client) -> None:
        while await self._stale.wait():
            async for attempt in tenacity.AsyncRetrying(
                self._sleep, wait=_BACKOFF, after=self._report
            ):
                with attempt:
                    self._stale.clear()
                    await asyncio.wait_for(self.read(client), LIST_SECONDS)
            await asyncio.sleep(PAUSE_SECONDS)  # some servers announce a change at every listing

    def _report(self, attempt: tenacity.RetryCallState) -> None:
        """Report the first of a row of failures, unless the server is just busy."""
        error = attempt.outcome.exception() if attempt.outcome else None
        if (
            attempt.attempt_number == 1
            and isinstance(error, Exception)
            and not isinstance(error, TimeoutError)
        ):
            self._on_failure(error)

    async def _subscribe(self, client: mcp.Client) -> None:
        """Ask for notifications: since protocol 2026-07-28, a server sends none unasked."""
        async for attempt in tenacity.AsyncRetrying(self._sleep, wait=_BACKOFF):
            with attempt, suppress(ListenNotSupportedError):
                if may_change(client):
                    async with client.listen(tools_list_changed=True) as changes:
                        self._stale.set()  # earlier changes are not sent again
                        async for _ in changes:
                            self._stale.set()
                    raise tenacity.TryAgain


def may_change(client: mcp.Client) -> bool:
    tools = client.server_capabilities.tools
    return bool(tools and tools.list_changed)
