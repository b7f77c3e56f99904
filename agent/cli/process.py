"""The process handles its own signals, output and exit, so that nothing holds up a stop."""

import atexit
import errno
import io
import os
import select
import signal
import stat
import sys
import threading
import time
from argparse import ArgumentError, ArgumentParser, Namespace
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any, NoReturn, TextIO

from agent.common.errors import UsageError

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_SIGINTS_TO_FORCE_EXIT = 4  # for when a tool has blocked the event loop
STALL_SECONDS = 5  # after a stop, with a reader that takes nothing
MOST_BACKLOG_BYTES = 8_000_000
CLEANUP_SECONDS = 2


class Signals:
    """Signals are recorded from the start, and forwarded once there is a run to stop."""

    def __init__(self) -> None:
        self.began_at = time.time()  # before the slow imports
        self.stopped_at: float | None = None  # on the monotonic clock
        self._received: list[int] = []
        self._target: Callable[[int], object] | None = None
        self._forking = threading.local()
        for number in _STOPPING:
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup:
                signal.signal(number, self._note)
        os.register_at_fork(
            before=self._block, after_in_parent=self._unblock, after_in_child=self._reset_in_child
        )

    @property
    def first(self) -> int | None:
        return next(iter(self._received), None)

    def forward_to(self, target: Callable[[int], object]) -> None:
        earlier, self._target = self._received.copy(), target
        for number in earlier:
            target(number)

    def exit_on_any(self) -> None:
        """Exit at once on any signal, which suits an action that has nothing to save."""
        self.forward_to(lambda number: os._exit(128 + number))

    def note_stop(self) -> None:
        self.stopped_at = self.stopped_at or time.monotonic()

    def _note(self, number: int, _frame: object) -> None:
        self.note_stop()
        self._received.append(number)
        if self._received.count(signal.SIGINT) >= _SIGINTS_TO_FORCE_EXIT:
            os._exit(128 + number)
        if self._target:
            self._target(number)

    def _block(self) -> None:
        """Block signals over a fork: Python forgets one that comes before the child is ready."""
        self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPPING)

    def _unblock(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._forking.mask)

    def _reset_in_child(self) -> None:
        """Restore a child's handlers, except that a tool's workers ignore Ctrl+C and can finish."""
        self._target = None
        for number in _STOPPING:
            if number != signal.SIGINT and signal.getsignal(number) == self._note:
                signal.signal(number, signal.SIG_DFL)
        self._unblock()


class Process:
    """The process takes over the signals and standard streams, and exits as a script does.

    Nothing that a tool has left running can hold up a stop.
    """

    def __init__(self) -> None:
        self.signals = Signals()
        for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
            if getattr(sys, name) is None:  # it was closed, as by `<&-`
                os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
                os.set_inheritable(descriptor, True)
                setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r", closefd=False))
        self._out = _OutputStream(os.dup(1), "<stdout>", self.signals)
        self._errors = _ProgressStream(2, "<stderr>", self.signals)
        if os.path.sameopenfile(1, 2):
            self._out.writes_after = self._errors
        _install("stdout", self._out)
        _install("stderr", self._errors)
        self.waits_for_tools = True  # for the threads and processes that they left
        self._forced_code: int | None = None
        self._pid = os.getpid()
        self._timer = threading.Timer(CLEANUP_SECONDS, self._on_timeout)
        self._timer.daemon = True
        atexit.register(self._at_exit)  # registered first, so it runs after the tools' own

    def exit(self, code: int) -> NoReturn:
        """Exit, after which Python waits for threads and processes, and then runs atexit."""
        if (error := self._out.error) and not self._out.has_lost_reader:
            message = f"Error: Cannot write to standard output: {error.strerror}.\n"
            self._errors.write(message.encode())
            code = code or 75  # a reader is waiting for a result that was lost
        self._errors.drain()
        if self.signals.stopped_at or not self.waits_for_tools:
            self._forced_code = code
            for child in _children():
                if not child.daemon:  # multiprocessing ends the daemons itself
                    child.terminate()
                    _say(f"Ended process {child.pid}, which a tool had started.")
        else:
            self.signals.forward_to(lambda number: _exit_now(128 + number))
        self._timer.start()
        sys.exit(code)

    def _on_timeout(self) -> None:
        if self._forced_code is None:
            _say("Waiting for threads, processes or exit handlers of tools. Ctrl+C ends them.")
        else:
            _say("Exiting without waiting for threads, processes or exit handlers of tools.")
            _exit_now(self._forced_code)

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        if self._forced_code is not None and self.signals.stopped_at:
            self._errors.drain()
            with suppress(ImportError):
                import ctypes

                ctypes.CDLL(None).fflush(None)  # what C libraries have buffered
            _exit_now(self._forced_code)  # Python's own shutdown could block on a full pipe
        self._timer.cancel()
        self._errors.drain()
        self._out.write_directly()
        self._errors.write_directly()


class _OutputStream(io.RawIOBase):
    """This stream waits for its reader and never raises. After an error, it discards all.

    A thread does the writing, since a blocked write cannot be given up.
    """

    def __init__(self, descriptor: int, name: str, signals: Signals) -> None:
        self.name = name
        self.error: OSError | None = None
        self.writes_after: _OutputStream | None = None  # on the same pipe; its text comes first
        self._descriptor, self._signals = descriptor, signals
        self._was_terminal = os.isatty(descriptor)
        self._backlog: deque[bytes] = deque()
        self._backlog_bytes, self._dropped_bytes, self._progress_at = 0, 0, 0.0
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
                if not self._changed.wait(0.1) and (stopped_at := self._signals.stopped_at):
                    stalled = time.monotonic() - max(stopped_at, self._progress_at)
                    if stalled > STALL_SECONDS:
                        self.error = OSError(errno.ETIMEDOUT, "Nothing is reading it")

    def write_directly(self) -> None:
        """Write without the thread, which is gone in a forked child and while Python exits."""
        self._is_direct = True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        """Stay open, so that a tool that closes `sys.stdout` does not silence the runner."""

    def _enqueue(self, data: bytes) -> None:
        self._append(data)
        self.drain()

    def _append(self, data: bytes) -> None:
        if not self._backlog:
            self._progress_at = time.monotonic()
        self._backlog.append(data)
        self._backlog_bytes += len(data)
        self._changed.notify_all()

    def _write_backlog(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog)
            self._send(self._backlog[0])
            with self._changed:
                self._backlog_bytes -= len(self._backlog.popleft())
                if not self._backlog and (count := self._dropped_bytes):
                    self._dropped_bytes = 0
                    note = f"\n[{count:,} bytes left out: they were not read in time]\n"
                    self._append(note.encode())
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


class _ProgressStream(_OutputStream):
    """This stream does not wait for its reader, since the run must go on to notice a stop."""

    def _enqueue(self, data: bytes) -> None:
        if self._dropped_bytes or not self._changed.wait_for(self._has_room, 1):
            self._dropped_bytes += len(data)
            return
        was_idle = not self._backlog
        if was_idle and hasattr(os, "RWF_NOWAIT"):  # a hand-off costs more than the write does
            with suppress(OSError):  # the pipe is full, or it is a terminal, which lacks this flag
                data = data[os.pwritev(self._descriptor, [data], -1, os.RWF_NOWAIT) :]
        if data:
            self._append(data)
        if was_idle:  # this keeps the order with what child processes write
            self._changed.wait_for(lambda: not self._backlog, 0.2)

    def _has_room(self) -> bool:
        return self._backlog_bytes < MOST_BACKLOG_BYTES


@cache
def reserve_stdout() -> TextIO:
    """Return standard output. From now on, all that others write there goes to standard error."""
    result = sys.stdout
    os.dup2(2, 1)
    _install("stdout", sys.stderr.buffer)
    # A forked process that outlives the runner must not keep the result's reader waiting.
    os.register_at_fork(after_in_child=lambda: os.dup2(2, result.fileno(), inheritable=False))
    return result


def has_failed(stream: TextIO) -> bool:
    return getattr(stream.buffer, "error", None) is not None


def notify_of_bad_flags(argv: list[str]) -> None:
    """Notify of bad flags if nobody watches. The fault is left out, as it may hold a secret."""
    if sys.stderr.isatty():
        return
    lenient = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for flags in ("--goal -g", "--plan", "--resume -r", "--id", "--health", "--worker"):
        lenient.add_argument(*flags.split(), nargs="?", const=True)
    for flag in ("--dir", "--notify"):
        lenient.add_argument(flag, nargs="?")
    with suppress(ArgumentError, ModuleNotFoundError):
        args = lenient.parse_known_args(argv)[0]
        if args.goal or args.plan or args.resume or args.id or args.health or args.worker:
            error = UsageError("Its command line is not valid. Run it by hand to see why.")
            notify_failure(error, args)


def notify_failure(error: Exception, args: Namespace) -> None:
    """Send --notify for a call that failed before it had an `Agent`, which sends its own."""
    from agent import Agent  # which --help should not wait for

    name = next((name for name in (args.id, args.resume) if isinstance(name, str)), None)
    on_notice = partial(print, file=sys.stderr)
    Agent.notify_failure(error, name=name, dir=args.dir, notify=args.notify, on_notice=on_notice)


def _install(name: str, stream: Any) -> None:
    encoding = getattr(sys, name).encoding
    text = io.TextIOWrapper(stream, encoding, errors="replace", write_through=True)
    setattr(sys, name, text)
    setattr(sys, f"__{name}__", text)


def _exit_now(code: int) -> NoReturn:
    for child in _children():
        child.kill()
    os._exit(code)


def _say(text: str) -> None:
    with suppress(Exception):  # a tool may have replaced the stream
        print(text, file=sys.stderr)


def _children() -> list[Any]:
    module = sys.modules.get("multiprocessing")  # importing it would slow every exit
    return module.active_children() if module else []
