"""Ends a turn at its timeout, or when `Agent.stop` is called."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Self

from agent.chat.shared import SharedByChats
from agent.errors import Pause


class TurnLimit:
    def __init__(self, seconds: float | None, shared: SharedByChats) -> None:
        self._loop, self._seconds, self._shared = asyncio.get_running_loop(), seconds, shared
        self._deadline = seconds and self._loop.time() + seconds
        self._timeout: asyncio.Timeout | None = None
        self._is_stopped = False

    def __enter__(self) -> Self:
        self._shared.stops.add(self._stop)
        return self

    def __exit__(self, *_: object) -> None:
        self._shared.stops.discard(self._stop)

    @asynccontextmanager
    async def applied(self) -> AsyncIterator[None]:
        """Cancels the block, and raises Pause."""
        try:
            async with asyncio.timeout_at(self._deadline) as timeout:
                self._timeout = timeout
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
            if self._is_stopped:
                raise Pause("stopped", "The turn was stopped.") from None
            raise Pause("timeout", f"The turn had no reply within {self._seconds:g} s.") from None
        finally:
            self._timeout = None

    def _stop(self) -> None:
        with suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(self._expire)

    def _expire(self) -> None:
        self._is_stopped, self._deadline = True, self._loop.time()
        if self._timeout and not self._timeout.expired():
            self._timeout.reschedule(self._deadline)
