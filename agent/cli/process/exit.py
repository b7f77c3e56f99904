"""Exit as a script does, but never let what a tool left running hold up a stop."""

import atexit
import os
import sys
import threading
from contextlib import suppress
from typing import Any, NoReturn

from agent.cli.process.signals import Signals
from agent.cli.process.streams import Streams

CLEANUP_SECONDS = 2


class Exit:
    def __init__(self, signals: Signals, streams: Streams) -> None:
        self._signals, self._streams = signals, streams
        self.waits_for_tools = True  # for the threads and processes that they left
        self._forced_code: int | None = None
        self._pid = os.getpid()
        self._timer = threading.Timer(CLEANUP_SECONDS, self._on_timeout)
        self._timer.daemon = True
        atexit.register(self._at_exit)  # registered first, so it runs after the tools' own

    def with_code(self, code: int) -> NoReturn:
        """Python first waits for threads and processes that are not daemons, then runs atexit."""
        code = self._streams.finish(code)
        if self._signals.stopped_at or not self.waits_for_tools:
            self._forced_code = code
            for child in _children():
                if not child.daemon:  # multiprocessing ends the daemons itself
                    child.terminate()
                    _say(f"Ended process {child.pid}, which a tool had started.")
        else:
            self._signals.forward_to(lambda number: _exit_now(128 + number))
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
        if self._forced_code is not None and self._signals.stopped_at:
            self._streams.errors.drain()
            _flush_c_streams()
            _exit_now(self._forced_code)  # Python's own shutdown could block on a full pipe
        self._timer.cancel()
        self._streams.errors.drain()
        self._streams.out.write_directly()
        self._streams.errors.write_directly()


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


def _flush_c_streams() -> None:
    with suppress(ImportError):
        import ctypes

        ctypes.CDLL(None).fflush(None)
