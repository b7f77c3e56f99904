"""Standard output and error. A write never raises, and a stalled reader never holds up a stop."""

import errno
import io
import os
import select
import stat
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, TextIO

STALL_SECONDS = 5  # after a stop, with a reader that takes nothing
MOST_BACKLOG_BYTES = 8_000_000

StoppedAt = Callable[[], float | None]


class OutputStream(io.RawIOBase):
    """Keeps its first error, and discards all after it. A write waits for the reader.

    A thread does the writing, since a blocked write cannot be given up.
    """

    def __init__(self, descriptor: int, name: str, stopped_at: StoppedAt) -> None:
        self.name = name
        self.error: OSError | None = None
        self.writes_after: OutputStream | None = None  # on the same pipe; its text comes first
        self._descriptor, self._stopped_at = descriptor, stopped_at
        self._was_terminal = os.isatty(descriptor)
        self._backlog: deque[bytes] = deque()
        self._backlog_bytes, self._progress_at = 0, 0.0
        self._changed = threading.Condition()
        self._is_direct = stat.S_ISREG(os.fstat(descriptor).st_mode)
        if not self._is_direct:
            threading.Thread(target=self._write_backlog, daemon=True).start()
            os.register_at_fork(after_in_child=self.write_directly)

    @property
    def has_lost_reader(self) -> bool:
        gone = (errno.EIO,) if self._was_terminal else (errno.EPIPE, errno.ECONNRESET)
        return self.error is not None and self.error.errno in gone

    def write(self, data: Any) -> int:
        data = bytes(data)
        if self.writes_after:
            self.writes_after.drain()
        if self._is_direct:
            self._send(data)
        elif not self.error:
            with self._changed:
                self._enqueue(data)
        return len(data)

    def drain(self) -> None:
        """Wait until all is written; after a stop, only while the reader goes on reading."""
        if self._is_direct:
            return
        with self._changed:
            while self._backlog and not self.error:
                if not self._changed.wait(0.1) and (stopped_at := self._stopped_at()):
                    stalled = time.monotonic() - max(stopped_at, self._progress_at)
                    if stalled > STALL_SECONDS:
                        self.error = OSError(errno.ETIMEDOUT, "Nothing is reading it")

    def write_directly(self) -> None:
        """For when the thread is gone: in a forked child, and while Python shuts down."""
        self._is_direct = True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        """A tool that closes `sys.stdout` must not silence the runner."""

    def _enqueue(self, data: bytes) -> None:
        self._append(data)
        self.drain()

    def _append(self, data: bytes) -> None:
        if not self._backlog:
            self._progress_at = time.monotonic()
        self._backlog.append(data)
        self._backlog_bytes += len(data)
        self._changed.notify_all()

    def _caught_up(self) -> None:
        pass

    def _write_backlog(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog)
            self._send(self._backlog[0])
            with self._changed:
                self._backlog_bytes -= len(self._backlog.popleft())
                if not self._backlog:
                    self._caught_up()
                self._changed.notify_all()

    def _send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest and not self.error:
            try:  # in pieces, so that a slow reader is seen to be reading
                rest = rest[os.write(self._descriptor, rest[: select.PIPE_BUF]) :]
                self._progress_at = time.monotonic()
            except BlockingIOError:  # another process has made it non-blocking
                select.select([], [self._descriptor], [])
            except OSError as error:
                self.error = error


class ProgressStream(OutputStream):
    """The run does not wait for the reader of this one, since it must go on to notice a stop."""

    _dropped_bytes = 0

    def _enqueue(self, data: bytes) -> None:
        def has_room() -> bool:
            return self._backlog_bytes < MOST_BACKLOG_BYTES

        if self._dropped_bytes or not self._changed.wait_for(has_room, 1):
            self._dropped_bytes += len(data)
            return
        was_idle = not self._backlog
        if was_idle and not (data := self._write_without_waiting(data)):
            return
        self._append(data)
        if was_idle:  # this keeps the order with what child processes write
            self._changed.wait_for(lambda: not self._backlog, 0.2)

    def _write_without_waiting(self, data: bytes) -> bytes:
        """Return what is left for the thread. A hand-off to it costs more than the write does."""
        if hasattr(os, "RWF_NOWAIT"):
            with suppress(OSError):  # the pipe is full, or it is a terminal, which lacks this flag
                return data[os.pwritev(self._descriptor, [data], -1, os.RWF_NOWAIT) :]
        return data

    def _caught_up(self) -> None:
        if count := self._dropped_bytes:
            self._dropped_bytes = 0
            self._append(f"\n[{count:,} bytes left out: they were not read in time]\n".encode())


class Streams:
    """Takes the place of `sys.stdout` and `sys.stderr`."""

    def __init__(self, stopped_at: StoppedAt) -> None:
        for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
            if getattr(sys, name) is None:  # it was closed, as by `<&-`
                os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
                os.set_inheritable(descriptor, True)
                setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r", closefd=False))
        self.out = OutputStream(os.dup(1), "<stdout>", stopped_at)
        self.errors = ProgressStream(2, "<stderr>", stopped_at)
        if os.path.sameopenfile(1, 2):
            self.out.writes_after = self.errors
        _install("stdout", self.out)
        _install("stderr", self.errors)

    def finish(self, code: int) -> int:
        """The exit code, which is not 0 if a reader is waiting for a result that was lost."""
        if self.out.error and not self.out.has_lost_reader:
            message = f"Error: Cannot write to standard output: {self.out.error.strerror}.\n"
            self.errors.write(message.encode())
            code = code or 75
        self.errors.drain()
        return code


@cache
def reserve_stdout() -> TextIO:
    """Returns standard output. From now on, all that others write there goes to standard error."""
    result = sys.stdout
    os.dup2(2, 1)
    _install("stdout", sys.stderr.buffer)
    # A forked process that outlives the runner must not keep the result's reader waiting.
    os.register_at_fork(after_in_child=lambda: os.dup2(2, result.fileno(), inheritable=False))
    return result


def has_failed(stream: TextIO) -> bool:
    return getattr(stream.buffer, "error", None) is not None


def _install(name: str, stream: Any) -> None:
    encoding = getattr(sys, name).encoding
    text = io.TextIOWrapper(stream, encoding, errors="replace", write_through=True)
    setattr(sys, name, text)
    setattr(sys, f"__{name}__", text)
