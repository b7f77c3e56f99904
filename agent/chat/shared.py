"""What the chats of one `Agent` object share. None of it is stored."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial

from agent.errors import Pause
from agent.state.usage import Usage


@dataclass
class SharedByChats:
    usage: Usage = field(default_factory=Usage)
    down_until: dict[int, datetime] = field(default_factory=dict)  # as a `ModelGroup` has it
    stops: set[Callable[[], object]] = field(default_factory=set)  # one for each running turn

    def stop(self) -> bool:
        """Stop the running turns, from any thread. Return whether there were any."""
        for stop in (stops := self.stops.copy()):
            with suppress(RuntimeError):  # its loop has ended
                stop()
        return bool(stops)

    @asynccontextmanager
    async def turn(self, seconds: float | None) -> AsyncIterator[None]:
        """Cancel the block and raise Pause after `seconds`, or when `stop` is called."""
        timeout, is_stopped = asyncio.timeout(seconds), False

        def expire() -> None:
            nonlocal is_stopped
            if stop in self.stops and not timeout.expired():
                is_stopped = True
                timeout.reschedule(0)

        self.stops.add(stop := partial(asyncio.get_running_loop().call_soon_threadsafe, expire))
        try:
            async with timeout:
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
            if is_stopped:
                raise Pause("stopped", "The turn was stopped.") from None
            raise Pause("timeout", f"The turn had no reply within {seconds:g} s.") from None
        finally:
            self.stops.discard(stop)
