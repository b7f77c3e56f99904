"""`Agent.events`: an agent's events from its journal, for `for` and for `async for`."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Self

from agent import threads
from agent.errors import UsageError
from agent.state.events import Event, RunStarted, Stopped
from agent.store.layout import Home
from agent.store.lease import live_holder
from agent.store.recovery import Loaded
from agent.store.tail import POLL_SECONDS, later_events, stored_events

BATCH = 100


class EventStream:
    """Reads an agent's events on demand, and so holds few however far behind it is."""

    def __init__(self, events: Iterator[Event | None], check_may_block: Callable[[], None]) -> None:
        self._events, self._check_may_block = events, check_may_block
        self._ready, self._has_ended = deque[Event](), False
        self._reading: asyncio.Future[None] | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        while not (self._ready or self._has_ended):
            self._read()
            if not (self._ready or self._has_ended):
                self._check_may_block()
                time.sleep(POLL_SECONDS)
        if not self._ready:
            raise StopIteration
        return self._ready.popleft()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        """Return the next event. Cancelling this, as a timeout does, loses no event."""
        while self._reading or not (self._ready or self._has_ended):
            self._reading = self._reading or threads.run(self._read)
            await asyncio.wait([self._reading])
            finished, self._reading = self._reading, None
            finished.result()
            if not (self._ready or self._has_ended):
                await asyncio.sleep(POLL_SECONDS)
        if not self._ready:
            raise StopAsyncIteration
        return self._ready.popleft()

    def _read(self) -> None:
        for event in self._events:
            if event:
                self._ready.append(event)
            if not event or len(self._ready) >= BATCH:
                return
        self._has_ended = True


def events_of(
    load: Callable[[], tuple[Home, Loaded]], is_starting: Callable[[], bool], after: int, wait: bool
) -> Iterator[Event | None]:
    """Yield events, or None to wait. A run here that `is_starting` may have no lease yet."""
    while True:
        may_appear = is_starting()
        try:
            home, loaded = load()
            break
        except UsageError:
            if not may_appear:
                raise
        yield None
    stop = loaded.state.stop

    def goes_on() -> bool:
        has_ended = stop and stop.status in ("completed", "failed")
        is_awaited = wait and not has_ended and home.journal.exists()
        return bool(is_starting() or is_awaited or live_holder(home))

    yield from stored_events(home, loaded.end, after)
    for event in later_events(home, loaded.end, goes_on):
        if isinstance(event, RunStarted | Stopped):
            stop = event.stop if isinstance(event, Stopped) else None
        yield event
