"""The one retry policy. A provider error is retried or pauses the run; it never fails a task."""

import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import TypeVar

from agent.clock import Clock
from agent.errors import Pause
from agent.llm.failures import TransientError

LONGEST_BACKOFF = 60
SHORT_RETRY_AFTER, LONGEST_RETRY_AFTER = 5, 30 * 86400
FIRST_CONTACT_TRIES = 3

T = TypeVar("T")


class OutageError(Pause):
    def __init__(self, failure: TransientError) -> None:
        super().__init__("provider", f"The provider is not answering ({failure}).")
        self.failure = failure


def seconds_to_wait(failure: TransientError, tries: int) -> float:
    backoff: float = min(LONGEST_BACKOFF, 2 ** min(tries - 1, 10)) * random.uniform(0.5, 1)
    return max(backoff, min(failure.retry_after, LONGEST_RETRY_AFTER))


@dataclass
class RetryPolicy:
    seconds: float
    clock: Clock
    announce: Callable[[str], None]
    has_answered: Callable[[], bool]
    held_until: Callable[[datetime], Awaitable[None]] | None = None  # stores a long Retry-After
    is_hard_limit: bool = False  # a Retry-After that ends after `seconds` is not waited for

    async def call(self, attempt: Callable[[], Awaitable[T]], *, once: bool = False) -> T:
        began, tries = self.clock.now(), 0
        while True:
            try:
                return await attempt()
            except TransientError as failure:
                tries += 1
                if once or self._gives_up(failure, tries, began):
                    raise OutageError(failure) from None
                await self._back_off(failure, tries, began)

    def _gives_up(self, failure: TransientError, tries: int, began: datetime) -> bool:
        spent = (self.clock.now() - began).total_seconds()
        if self.is_hard_limit and spent + failure.retry_after >= self.seconds:
            return True
        # A server that has never answered is more likely a wrong address than an outage.
        if failure.unreachable and not self.has_answered():
            return tries >= FIRST_CONTACT_TRIES
        return spent >= self.seconds

    async def _back_off(self, failure: TransientError, tries: int, began: datetime) -> None:
        seconds = seconds_to_wait(failure, tries)
        if self.is_hard_limit:
            seconds = min(seconds, self.seconds - (self.clock.now() - began).total_seconds())
        due = self.clock.now() + timedelta(seconds=seconds)
        if failure.retry_after > SHORT_RETRY_AFTER and self.held_until:
            await self.held_until(due)
        self.announce(f"The provider failed ({failure}). Trying again in {seconds:.1f} s.")
        while (left := (due - self.clock.now()).total_seconds()) > 0:
            await self.clock.sleep_briefly(left)
