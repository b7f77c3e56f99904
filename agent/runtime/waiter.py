"""Waiting that a stop can end."""

from collections.abc import Awaitable
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import TypeVar

from agent.clock import Clock
from agent.jobs.runner import is_running
from agent.runtime.clock_changes import ClockWatch
from agent.runtime.event_log import EventLog
from agent.state.durations import format_time
from agent.state.model import Stop
from agent.state.queries import live_jobs
from agent.stopping import OutOfTimeError, StopRequest

POLL_SECONDS = 0.2  # between two looks at the inbox

T = TypeVar("T")


class NotReadyError(Exception):
    """A run with --no-wait can do nothing more for now."""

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
        """Wait for the work. A stop cancels it at once or, given `grace` to announce, soon."""

        def announce(text: str) -> None:
            self._log.notice_once(text, text.replace("{seconds}", str(self.stop.grace_seconds)))

        on_grace = partial(announce, grace) if grace else None
        return await self.stop.wait(work, timeout=timeout, on_grace=on_grace)

    async def sleep_toward(self, due: datetime, reason: str, what: str) -> None:
        """Sleep for a short part of a wait. It goes by the wall clock, as a suspend requires."""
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
