"""The one retry policy. A provider error is retried or pauses the run; it never fails a task."""

import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import TypeVar, cast

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type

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
        began = self.clock.now()

        def spent() -> float:
            return (self.clock.now() - began).total_seconds()

        retrying = AsyncRetrying(
            retry=retry_if_exception_type(TransientError),
            stop=lambda state: once or self._gives_up(state, spent()),
            wait=lambda state: self._seconds_to_wait(state, spent()),
            before_sleep=self._report,
            sleep=self._sleep,
            reraise=True,
        )
        try:
            return await retrying(attempt)
        except TransientError as failure:
            raise OutageError(failure) from None

    def _gives_up(self, state: RetryCallState, spent: float) -> bool:
        failure = _failure(state)
        if self.is_hard_limit and spent + failure.retry_after >= self.seconds:
            return True
        # A server that has never answered is more likely a wrong address than an outage.
        if failure.unreachable and not self.has_answered():
            return state.attempt_number >= FIRST_CONTACT_TRIES
        return spent >= self.seconds

    def _seconds_to_wait(self, state: RetryCallState, spent: float) -> float:
        seconds = seconds_to_wait(_failure(state), state.attempt_number)
        return min(seconds, self.seconds - spent) if self.is_hard_limit else seconds

    async def _report(self, state: RetryCallState) -> None:
        failure, seconds = _failure(state), state.upcoming_sleep
        if failure.retry_after > SHORT_RETRY_AFTER and self.held_until:
            await self.held_until(self.clock.now() + timedelta(seconds=seconds))
        self.announce(f"The provider failed ({failure}). Trying again in {seconds:.1f} s.")

    async def _sleep(self, seconds: float) -> None:
        due = self.clock.now() + timedelta(seconds=seconds)
        while (left := (due - self.clock.now()).total_seconds()) > 0:
            await self.clock.sleep_briefly(left)


def _failure(state: RetryCallState) -> TransientError:
    return cast(TransientError, state.outcome and state.outcome.exception())
