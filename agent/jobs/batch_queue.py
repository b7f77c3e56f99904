"""A run's requests to a scheduler: one query for all its jobs, and retries in an outage."""

import asyncio
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from agent import threads
from agent.clock import Clock
from agent.errors import Pause
from agent.jobs.dialects import TRANSIENT, Endings
from agent.jobs.submission import RefusedError, Submitter
from agent.state.attempt import Job
from agent.state.clean import one_line

SHORTEST_GAP, LONGEST_GAP = 2, 30


def gap_after(seconds: float) -> float:
    """Return the seconds between two polls of something that has taken this long so far."""
    return min(max(seconds / 10, SHORTEST_GAP), LONGEST_GAP)


class _OutageError(Exception):
    """The scheduler failed to take a job, for a cause that is not the job's."""


class BatchScheduler:
    def __init__(
        self,
        submitter: Submitter,
        retry_seconds: float,
        announce: Callable[[str], None],
        clock: Clock,
    ) -> None:
        self._clock = clock
        self._submitter, self._retry_seconds, self._announce = submitter, retry_seconds, announce
        self._submitting, self._asking = asyncio.Lock(), asyncio.Lock()
        self._watched: set[str] = set()
        self._endings: Endings = {}  # of the jobs that were watched when the last query began
        self._asked_at = -math.inf
        self._failures: dict[str, tuple[float, str]] = {}  # since when, and what was said

    async def submit(self, job: Job, order: Path, env: dict[str, str]) -> str:
        """Submit a job. RefusedError means that the scheduler answers, and refused it twice."""
        import tenacity  # --show imports this module, and never submits

        through_outages = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_OutageError),
            wait=lambda attempt: gap_after(attempt.idle_for),
            sleep=self._clock.sleep,
        )
        twice = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(RefusedError),
            stop=tenacity.stop_after_attempt(2),
            reraise=True,
        )
        async with self._submitting:
            return await twice(through_outages, self._submit_once, job, order, env)

    async def _submit_once(self, job: Job, order: Path, env: dict[str, str]) -> str:
        self._check_deadline("submit")
        try:
            native_id = await threads.run(partial(self._submitter.submit, job, order, env))
        except RefusedError as error:
            if TRANSIENT.search(str(error)) or not await self._ask():
                self._note_failure("submit", str(error))
                raise _OutageError from error
            self._failures.pop("submit", None)
            raise
        self._failures.pop("submit", None)
        return native_id

    async def ending(self, native_id: str, age: float) -> str | None:
        """Say how the scheduler ended a job: "" if it did not, or forgot it. None until then."""
        self._watched.add(native_id)
        async with self._asking:
            if time.monotonic() - self._asked_at >= gap_after(age):
                await self._ask()
        self._check_deadline("query")
        return self._endings.get(native_id)

    def forget(self, native_id: str) -> None:
        self._watched.discard(native_id)

    async def _ask(self) -> bool:
        watched = sorted(self._watched)
        try:
            known = await threads.run(partial(self._submitter.query, list(filter(None, watched))))
        except (ValueError, KeyError) as error:
            self._note_failure("query", str(error))
            return False
        finally:
            self._asked_at = time.monotonic()
        self._endings = {name: known.get(name, "") for name in watched}
        if self._failures.pop("query", None):
            self._announce("The scheduler answers again.")
        return True

    def _note_failure(self, kind: str, said: str) -> None:
        if not self._failures:
            self._announce(f"The scheduler failed ({one_line(said, 200)}). Trying again.")
        self._failures.setdefault(kind, (self._clock.now().timestamp(), one_line(said, 200)))

    def _check_deadline(self, kind: str) -> None:
        since, said = self._failures.get(kind, (math.inf, ""))
        if self._clock.now().timestamp() - since >= self._retry_seconds:
            raise Pause("scheduler", f"The scheduler is not answering ({said}). Its jobs go on.")
