"""Signals are noted from the first moment, and handed on once there is a run to stop."""

import os
import signal
from collections.abc import Callable

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_INSISTENT = 4  # Ctrl+Cs, after which a tool that has blocked the event loop is not waited for


class Signals:
    def __init__(self) -> None:
        self._received: list[int] = []
        self._target: Callable[[int], object] | None = None
        for number in _STOPPING:
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup:
                signal.signal(number, self._note)

    def hand_to(self, target: Callable[[int], object]) -> None:
        earlier, self._target = self._received.copy(), target
        for number in earlier:
            target(number)

    def exit_on_any(self) -> None:
        """For an action that has nothing to save."""
        self.hand_to(lambda number: os._exit(128 + number))

    def _note(self, number: int, _frame: object) -> None:
        self._received.append(number)
        if self._received.count(signal.SIGINT) >= _INSISTENT:
            os._exit(128 + number)
        if self._target:
            self._target(number)
