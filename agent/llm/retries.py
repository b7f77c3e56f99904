"""The one retry policy. Provider trouble is waited out or pauses the run; it never fails a task."""

import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import TypeVar

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type

from agent.clock import Clock
from agent.errors import Pause
from agent.llm.failures import TransientError

LONGEST_GAP, SHORT_HOLD, LONGEST_HOLD = 60, 5, 30 * 86400
FIRST_CONTACT_TRIES = 3

T = TypeVar("T")


@dataclass
class RetryPolicy:
    seconds: float
    clock: Clock
    announce: Callable[[str], None]
    has_answered: Callable[[], bool]
    held_until: Callable[[datetime], None] = lambda _: (
        None
    )  # by a Retry-After that is worth storing

    async def call(self, attempt: Callable[[], Awaitable[T]], *, once: bool = False) -> T:
        began = self.clock.now()

        def gives_up(retry: RetryCallState) -> bool:
            if once:
                return True
            # A server that has never answered is more likely a wrong address than an outage.
            if _failure(retry).unreachable and not self.has_answered():
                return retry.attempt_number >= FIRST_CONTACT_TRIES
            return (self.clock.now() - began).total_seconds() >= self.seconds

        retrying = AsyncRetrying(
            retry=retry_if_exception_type(TransientError),
            wait=_gap,
            stop=gives_up,
            sleep=self._sleep,
            before_sleep=self._announce,
            reraise=True,
        )
        try:
            return await retrying(attempt)
        except TransientError as failure:
            raise Pause("provider", f"The provider is not answering ({failure}).") from None

    async def _sleep(self, seconds: float) -> None:
        due = self.clock.now() + timedelta(seconds=seconds)
        while (left := (due - self.clock.now()).total_seconds()) > 0:
            await self.clock.sleep_briefly(left)

    def _announce(self, retry: RetryCallState) -> None:
        if _failure(retry).retry_after > SHORT_HOLD:
            self.held_until(self.clock.now() + timedelta(seconds=retry.upcoming_sleep))
        wait = f"{retry.upcoming_sleep:.1f} s"
        self.announce(f"The provider failed ({_failure(retry)}). Trying again in {wait}.")


def _gap(retry: RetryCallState) -> float:
    backoff = min(LONGEST_GAP, 2 ** min(retry.attempt_number - 1, 10)) * random.uniform(0.5, 1)
    return max(float(backoff), min(_failure(retry).retry_after, LONGEST_HOLD))


def _failure(retry: RetryCallState) -> TransientError:
    failure = retry.outcome.exception() if retry.outcome else None
    assert isinstance(failure, TransientError)
    return failure
