"""Keep the list of a connected server's tools current."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

import mcp
from mcp import types
from mcp.client.subscriptions import ListenNotSupportedError

LIST_SECONDS = 60
AFTER_CALL_SECONDS = 2  # the call's result is not on disk yet
PAUSE_SECONDS, LONGEST_PAUSE = 0.2, 60


class Listing:
    def __init__(
        self,
        on_list: Callable[[list[types.Tool]], Awaitable[None]],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self._on_list, self._on_failure = on_list, on_failure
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
        """Until it is cancelled."""
        await asyncio.gather(self._read_when_stale(client), self._subscribe(client))

    async def _read_when_stale(self, client: mcp.Client) -> None:
        pause = PAUSE_SECONDS  # some servers announce a change whenever they are asked
        while await self._stale.wait():
            self._stale.clear()
            try:
                await asyncio.wait_for(self.read(client), LIST_SECONDS)
                pause = PAUSE_SECONDS
            except Exception as error:
                if pause == PAUSE_SECONDS and not isinstance(error, TimeoutError):  # or just busy
                    self._on_failure(error)
                pause = min(2 * pause, LONGEST_PAUSE)
                self._stale.set()
            await asyncio.sleep(pause)

    async def _subscribe(self, client: mcp.Client) -> None:
        """Since protocol 2026-07-28, a server notifies only the clients that ask."""
        pause = PAUSE_SECONDS
        while may_change(client):
            with suppress(Exception):
                try:
                    async with client.listen(tools_list_changed=True) as changes:
                        self._stale.set()  # earlier changes are not sent again
                        async for _ in changes:
                            self._stale.set()
                except ListenNotSupportedError:
                    return
            await asyncio.sleep(pause := min(2 * pause, LONGEST_PAUSE))


def may_change(client: mcp.Client) -> bool:
    tools = client.server_capabilities.tools
    return bool(tools and tools.list_changed)
