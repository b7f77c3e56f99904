"""Any thread or signal handler may ask a run to stop, and the loop acts on the request."""

import asyncio
import signal
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime
from typing import TypeVar

from agent.common.errors import Pause, cannot_write
from agent.state.model import Stop
from agent.state.readiness import QUEUED

GRACE_SECONDS = 5
STOPPED = Stop(status="interrupted", reason="stopped", exit_code=130)

T = TypeVar("T")


class Interrupted(Exception):
    pass


class OutOfTimeError(Exception):
    pass


class StopRequest:
    def __init__(self, others_wait: Callable[[], bool] | None = None) -> None:
        """Only a worker gives `others_wait`, which says if another agent waits for a place."""
        self.others_wait, self.grace_seconds = others_wait, GRACE_SECONDS
        self.stop: Stop | None = None
        self.ends_commands = False
        self.is_error = False
        self.signals = 0  # how many have come
        self.is_a_resume = False
        self._run_asked_at: float | None = None
        self._wake: asyncio.Future[None] | None = None

    @property
    def is_a_workers(self) -> bool:
        return self.others_wait is not None

    @property
    def is_by_user(self) -> bool:
        return self.stop is not None and self.stop.reason == "stopped"

    @property
    def is_the_deadline(self) -> bool:
        return self.stop is not None and self.stop.reason == "deadline"

    def note_start(self, at: float | None = None) -> None:
        """Note when the run was asked for, which is some time before it has the agent's lease."""
        self._run_asked_at = self._run_asked_at or at or time.time()

    def lifts(self, stopped_at: datetime) -> bool:
        """Return whether this run overrules a --stop, as only a resume asked for later does.

        A stop dated in the future comes from a machine whose clock is ahead, and counts as earlier.
        """
        now = time.time()
        return self.is_a_resume and not (self._run_asked_at or now) < stopped_at.timestamp() <= now

    def by_signal(self, number: int) -> None:
        name = signal.Signals(number).name
        self.signals += 1
        if self.stop is None or self.is_the_deadline:
            self.stop = Stop(status="interrupted", reason=name, exit_code=128 + number)
        elif name == self.stop.reason == "SIGINT":  # a scheduler's second TERM spares commands
            self.ends_commands = True
        self._wake_loop()

    def by_user(self) -> None:
        if self.stop in (None, QUEUED) or self.is_the_deadline:
            self.stop = STOPPED
        self.ends_commands = True
        self._wake_loop()

    def by_worker(self, grace_seconds: int) -> None:
        """Queue the agent for another worker, since this one is ending."""
        self.stop, self.grace_seconds = self.stop or QUEUED, grace_seconds
        self._wake_loop()

    def by_deadline(self, pause: Pause, seconds_left: float) -> None:
        """Stop the work. Calls under way get a part of the time left, and the account the rest."""
        self.stop, self.grace_seconds = paused(pause), min(GRACE_SECONDS, int(seconds_left / 3))
        self._wake_loop()

    def allow_the_account(self) -> None:
        if self.is_the_deadline:
            self.stop = None

    def by_error(self) -> None:
        """Wind the other tasks down, since one has met an error that ends the run."""
        if self.stop is None:
            self.stop, self.is_error = Stop(status="crashed", reason="bug", exit_code=70), True
            self._wake_loop()

    def check(self) -> None:
        if self.stop:
            raise Interrupted

    async def wait(
        self,
        work: Awaitable[T],
        *,
        timeout: float | None = None,
        on_grace: Callable[[], object] | None = None,
    ) -> T:
        """Wait for the work. A stop cancels it and raises Interrupted; a timeout, OutOfTimeError.

        Given `on_grace`, a stop calls that, and first lets the work have the grace period.
        """
        task = asyncio.ensure_future(work)
        timeout_at = None if timeout is None else time.monotonic() + timeout
        stopped_at = grace_ends_at = None
        try:
            while not task.done():
                change, now = self.next_change(), time.monotonic()
                if self.stop:
                    stopped_at = stopped_at or now
                    grace_ends_at = stopped_at + self.grace_seconds
                    if on_grace is None or self.ends_commands or now >= grace_ends_at:
                        raise Interrupted
                    on_grace()
                if timeout_at and now >= timeout_at:
                    raise OutOfTimeError
                left = min((at - now for at in (timeout_at, grace_ends_at) if at), default=None)
                await asyncio.wait((task, change), timeout=left, return_when="FIRST_COMPLETED")
            return task.result()
        finally:
            task.cancel()

    def next_change(self) -> "asyncio.Future[None]":
        loop = asyncio.get_running_loop()
        if self._wake is None or self._wake.done() or self._wake.get_loop() is not loop:
            self._wake = loop.create_future()
        return self._wake

    def _wake_loop(self) -> None:
        if wake := self._wake:
            with suppress(RuntimeError):  # the loop has ended
                wake.get_loop().call_soon_threadsafe(wake.cancel)


def paused(pause: Pause) -> Stop:
    return Stop(status="paused", reason=pause.reason, detail=str(pause), exit_code=pause.exit_code)


def disk_failure(error: OSError) -> Stop:
    return paused(Pause("disk", str(cannot_write(error))))
