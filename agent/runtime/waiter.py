"""Waiting that a stop can end."""

import asyncio
import time
from collections.abc import Awaitable
from contextlib import suppress
from datetime import datetime
from typing import TypeVar

from agent.clock import Clock
from agent.jobs.runner import is_running
from agent.runtime.clock_changes import ClockWatch
from agent.runtime.event_log import EventLog
from agent.state.durations import format_time
from agent.state.model import Stop
from agent.state.queries import live_jobs
from agent.stopping import Interrupted, StopRequest

POLL_SECONDS = 0.2  # between two looks at the inbox

T = TypeVar("T")


class OutOfTimeError(Exception):
    pass


class NotReadyError(Exception):
    """With --no-wait: nothing more can be done now."""

    exit_code = 75

    def __init__(self, reason: str, detail: str) -> None:
        self.reason = reason
        self.stop = Stop(status="sleeping", reason=reason, detail=detail, exit_code=self.exit_code)

    @staticmethod
    def until(reason: str, what: str, due: datetime) -> "NotReadyError":
        return NotReadyError(reason, f"Waiting for {what}, until {format_time(due)}.")


class Waiter:
    def __init__(self, log: EventLog, stop: StopRequest, clock: Clock, *, no_wait: bool) -> None:
        self._log, self.stop, self.clock, self._no_wait = log, stop, clock, no_wait
        self.clock_watch = ClockWatch(log, clock)

    @property
    def no_wait(self) -> bool:
        return self._no_wait and not self.must_stay

    @property
    def must_stay(self) -> bool:
        """Whether a command runs here that the next worker, on another machine, could not reach."""
        state, folder = self._log.state, self._log.writer.home.folder
        if not (self.stop.is_a_workers and state.options.moves_between_machines):
            return False
        return any(job.executor == "local" and is_running(folder, job) for job in live_jobs(state))

    async def wait(
        self, work: Awaitable[T], *, grace: str | None = None, timeout: float | None = None
    ) -> T:
        """A stop cancels the work: at once or, given `grace` to announce, unless it ends soon."""
        task, stop = asyncio.ensure_future(work), self.stop
        timeout_at = None if timeout is None else time.monotonic() + timeout
        stopped_at = grace_ends_at = None
        try:
            while not task.done():
                change, now = stop.next_change(), time.monotonic()
                if stop.stop:
                    stopped_at = stopped_at or now
                    grace_ends_at = stopped_at + stop.grace_seconds
                    if grace is None or stop.ends_commands or now >= grace_ends_at:
                        raise Interrupted
                    self._log.notice_once(
                        grace, grace.replace("{seconds}", str(stop.grace_seconds))
                    )
                if timeout_at and now >= timeout_at:
                    raise OutOfTimeError
                left = min((at - now for at in (timeout_at, grace_ends_at) if at), default=None)
                await asyncio.wait((task, change), timeout=left, return_when="FIRST_COMPLETED")
            return task.result()
        finally:
            task.cancel()

    async def sleep_toward(self, due: datetime, reason: str, what: str) -> None:
        """A short part of a wait. It is by the wall clock, which goes on in a suspended laptop."""
        if (seconds := (due - self.clock.now()).total_seconds()) <= 0:
            return
        waiting = NotReadyError.until(reason, what, due)
        if self.no_wait:
            raise waiting
        await self._log.sync()  # a wait is stored before it is announced
        if self._log.notice_once(what, f"{waiting.stop.detail} Ctrl+C is safe.", due):
            await self._log.checkpoint()
        with suppress(OutOfTimeError):
            await self.wait(self.clock.sleep_briefly(seconds), timeout=POLL_SECONDS)
        self.clock_watch.check()
