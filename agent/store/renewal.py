"""The lease files that this process holds. One thread renews them all."""

import os
import threading
from contextlib import suppress
from pathlib import Path

from agent.fs import Disk

RENEWALS_PER_LEASE = 3


class LeaseFile:
    """A lease's file. It is kept open, which shows local contenders that its holder is alive."""

    def __init__(self, path: Path, record: bytes, seconds: float) -> None:
        """Create the file. Raises FileExistsError if there is another holder."""
        self.interval = seconds / RENEWALS_PER_LEASE
        self._path, self._failures, self._lock = path, 0, threading.Lock()
        self._file = os.fdopen(Disk().create(path), "wb", buffering=0)
        try:
            self._file.write(record)
            _renewer.add(self)
        except BaseException:
            self.remove()
            raise

    @property
    def is_lost(self) -> bool:
        return self._failures >= 2  # one can come from a contender moving the file aside briefly

    def renew(self) -> None:
        renewed = False
        with self._lock, suppress(OSError, ValueError):  # ValueError: it has just been closed
            os.utime(self._file.fileno())
            renewed = self._is_in_place()
        self._failures = 0 if renewed else self._failures + 1

    def remove(self) -> None:
        _renewer.discard(self)
        with self._lock, suppress(OSError), self._file:
            if self._is_in_place():
                self._path.unlink()

    def _is_in_place(self) -> bool:
        return os.path.samestat(self._path.lstat(), os.fstat(self._file.fileno()))


class _Renewer:
    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._files: set[LeaseFile] = set()
        self._changed, self._started = threading.Condition(), False
        self._interval: float | None = None  # of the current wait

    def add(self, file: LeaseFile) -> None:
        with self._changed:
            if not self._started:
                threading.Thread(target=self._run, name="stayer-leases", daemon=True).start()
                self._started = True
            self._files.add(file)
            if self._interval is None or file.interval < self._interval:
                self._changed.notify()

    def discard(self, file: LeaseFile) -> None:
        with self._changed:
            self._files.discard(file)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._interval = min((file.interval for file in self._files), default=None)
                self._changed.wait(self._interval)
                files = list(self._files)
            for file in files:
                file.renew()


_renewer = _Renewer()
