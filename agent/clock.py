"""Wall-clock time, passed in so that a test can skip a month; and pacing by elapsed time."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime


class Clock:
    def now(self) -> datetime:
        return datetime.now(UTC)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def sleep_briefly(self, seconds: float) -> None:
        """Sleep a second at most toward a time of day: a suspend would pause a long sleep."""
        await self.sleep(min(seconds, 1))


class Throttle:
    """Keeps work that may be put off to a tenth of the time."""

    def __init__(self) -> None:
        self._due_at = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    @contextmanager
    def timed(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._due_at = began + 10 * (time.monotonic() - began)
