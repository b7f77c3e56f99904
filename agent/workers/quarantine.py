"""Run an agent alone once it has been in two crashes, so that a third is surely its own.

All of a worker's agents die together, and nothing shows whose tool was at fault.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from agent.stopping import StopRequest

SUSPECT_CRASHES = 2  # one may be a kill from outside, and three hold a call for approval
LONGEST_SECONDS = 300  # for which a suspect waits for the others to end, or they for it


class Quarantine:
    def __init__(self) -> None:
        self._waiting = self._running = 0
        self._closed_until = 0.0
        self._entrance, self._one_suspect = asyncio.Lock(), asyncio.Lock()

    @property
    def is_waited_for(self) -> bool:
        """Whether a run is waiting for those in progress to end."""
        return self._waiting > 0

    @asynccontextmanager
    async def admitted(self, crashes: int, stop: StopRequest) -> AsyncIterator[None]:
        """Wait until an agent with this many crashes in a row may run, or the worker is ending."""
        is_suspect = crashes >= SUSPECT_CRASHES
        async with AsyncExitStack() as held:
            self._waiting += 1
            try:
                if is_suspect:
                    await held.enter_async_context(self._one_suspect)
                async with self._entrance:
                    await self._wait(stop, is_suspect=is_suspect)
            finally:
                self._waiting -= 1
            self._running += 1
            if is_suspect:
                self._closed_until = time.monotonic() + LONGEST_SECONDS
            try:
                yield
            finally:
                self._running -= 1
                if is_suspect:
                    self._closed_until = 0

    async def _wait(self, stop: StopRequest, *, is_suspect: bool) -> None:
        deadline = time.monotonic() + LONGEST_SECONDS
        while self._running and not stop.stop:
            if time.monotonic() >= (deadline if is_suspect else self._closed_until):
                break
            await asyncio.sleep(0.1)
