"""Signals are recorded from the start, and forwarded once there is a run to stop."""

import os
import signal
import threading
import time
from collections.abc import Callable

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_SIGINTS_TO_FORCE_EXIT = 4  # for when a tool has blocked the event loop


class Signals:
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
        """For an action that has nothing to save."""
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
        """Python forgets a signal that reaches a child before the child has reset its handlers."""
        self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPPING)

    def _unblock(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._forking.mask)

    def _reset_in_child(self) -> None:
        """Ctrl+C reaches the whole group. A tool's workers ignore it, so that they can finish."""
        self._target = None
        for number in _STOPPING:
            if number != signal.SIGINT and signal.getsignal(number) == self._note:
                signal.signal(number, signal.SIG_DFL)
        self._unblock()
