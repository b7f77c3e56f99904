"""Wall-clock time, passed in so that a test can skip a month."""

import asyncio
from datetime import UTC, datetime


class Clock:
    def now(self) -> datetime:
        return datetime.now(UTC)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def sleep_briefly(self, seconds: float) -> None:
        """Part of a wait for a time of day. `sleep` stands still while a laptop is suspended."""
        await self.sleep(min(seconds, 1))
