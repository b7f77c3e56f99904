"""A lock file that needs no flock, and that can be taken from a holder that was killed."""

import time
from contextlib import suppress
from pathlib import Path

from filelock import SoftFileLease, Timeout

EMPTY_SECONDS = 2


class Lock:
    def __init__(self, path: Path, seconds: float) -> None:
        self.lease = SoftFileLease(path, lease_duration=seconds, mode=0o600, thread_local=False)
        self._path = path
        self._empty_since: float | None = None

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
        """A holder killed before it wrote the file leaves it empty, and filelock keeps waiting."""
        since, self._empty_since = self._empty_since or time.monotonic(), None
        with suppress(FileNotFoundError):
            if self._path.stat().st_size == 0:
                if time.monotonic() - since < EMPTY_SECONDS:
                    self._empty_since = since
                else:
                    self.lease.force_break()
