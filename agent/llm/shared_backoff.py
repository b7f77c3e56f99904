"""One back-off for all of a worker's agents that use the same model with the same key.

After a rate limit or an outage none of them sends a request until the wait is over. Then one does,
and one more may be in flight for each that succeeds and for each second that passes.
"""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import TypeVar

from agent.llm.failures import TransientError
from agent.llm.retries import SHORT_RETRY_AFTER, seconds_to_wait

LONGEST_WAIT = 900  # seconds, unless the server asks for more

T = TypeVar("T")


class SharedBackoff:
    def __init__(self) -> None:
        self._until = self._failing_since = -math.inf  # by the wall clock, as agents' waits are
        self._waits = 0  # so that requests that failed together count as one failure
        self._failures = self._successes = self._in_flight = 0

    async def call(self, attempt: Callable[[], Awaitable[T]]) -> T:
        await self._wait_for_a_turn()
        waits = self._waits
        self._in_flight += 1
        try:
            result = await attempt()
        except TransientError as failure:
            if failure.affects_others:
                self._back_off(failure, is_new=waits == self._waits)
            raise
        finally:
            self._in_flight -= 1
        if waits == self._waits:
            self._failures, self._successes = 0, self._successes + 1
        return result

    async def _wait_for_a_turn(self) -> None:
        """Wait out a short delay. Raise for a long one, so the agent unloads or falls back."""
        while (elapsed := time.time() - self._until) < 0 or (
            self._in_flight > self._successes + elapsed
        ):
            if -elapsed > SHORT_RETRY_AFTER:
                # Without the server's text, which may quote another agent's request.
                raise TransientError("it refused this worker's last request", -elapsed)
            await asyncio.sleep(0.05)

    def _back_off(self, failure: TransientError, *, is_new: bool) -> None:
        if is_new:
            self._waits += 1
            self._failures += 1
            if self._failures == 1:
                self._failing_since = time.time()
        # Each wait costs every agent a few records, so they grow with a long outage.
        outage = time.time() - self._failing_since if self._failures else 0
        by_outage = min(outage / 10, LONGEST_WAIT)
        seconds = max(seconds_to_wait(failure, max(self._failures, 1)), by_outage)
        self._until, self._successes = max(self._until, time.time() + seconds), 0


# By the server, the model and the login.
SharedBackoffs = defaultdict[object, SharedBackoff]
