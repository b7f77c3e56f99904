"""A lock file that needs no flock, and that can be taken from a holder that was killed."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import SoftFileLease, Timeout

from agent import threads

EMPTY_SECONDS = 2


class Lock:
    def __init__(self, path: Path, seconds: float) -> None:
        self.lease = SoftFileLease(path, lease_duration=seconds, mode=0o600, thread_local=False)
        self._path = path
        self._empty_since: float | None = None

    @contextmanager
    def held(self, wait_seconds: float = math.inf, busy: Exception | None = None) -> Iterator[None]:
        """Block until the lock is ours. Raise `busy` if that takes more than `wait_seconds`."""
        deadline = time.monotonic() + wait_seconds
        while not self.try_to_take():
            if busy and time.monotonic() > deadline:
                raise busy
        try:
            yield
        finally:
            self.release()

    async def take(self, while_waiting: Callable[[], object] = lambda: None) -> None:
        """Wait until the lock is ours. The caller must release it, even after a cancellation."""
        is_contended = False
        while not await threads.run_to_end(self.try_to_take, may_wait=is_contended):
            is_contended = True
            while_waiting()
            await asyncio.sleep(0.05)

    def try_to_take(self) -> bool:
        try:
            self.lease.acquire(timeout=0.05, poll_interval=0.005)
        except Timeout:
            self._break_if_left_empty()
            return False
        return True

    def release(self) -> None:
        with suppress(OSError):
            self.lease.release()

    def _break_if_left_empty(self) -> None:
        """Break a lock whose holder died before it wrote the file: filelock would wait on."""
        since, self._empty_since = self._empty_since or time.monotonic(), None
        with suppress(FileNotFoundError):
            if self._path.stat().st_size == 0:
                if time.monotonic() - since < EMPTY_SECONDS:
                    self._empty_since = since
                else:
                    self.lease.force_break()
