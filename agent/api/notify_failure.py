"""Notify of a call that failed before it had an agent to record that in, such as one that exits 2.

A schedule repeats such a call every few minutes, so what was sent is noted in the user's state
folder, and the same failure is sent once a day.
"""

import hashlib
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs

from agent.api.notify import NOT_SENT, Notifier, NotifierError
from agent.errors import Pause, UntrustedError, UsageError
from agent.fs import PathLike
from agent.settings import readable_settings
from agent.state.clean import Cleaner

REPEAT_SECONDS = 86_400


class FailureNotifier:
    def __init__(self, url: str | None, dir: PathLike | None, name: str | None) -> None:
        self._url, self._name = url, name or "a run"
        self._call = (os.path.realpath(os.curdir if dir is None else dir), name)

    def send(self, ending: str, detail: str, on_notice: Callable[[str], object]) -> None:
        settings = readable_settings()
        if not (url := self._url or settings.stayer_notify):
            return
        title, secrets = f"{self._name} {ending}", settings.secrets
        text = f"{detail}\n\nFolder: {self._call[0]}"
        body = Cleaner(secrets | {url: "STAYER_NOTIFY"}).text(text)
        digest = _digest(url, title, body)
        with suppress(OSError, ValueError):
            age = time.time() - self._record.stat().st_mtime
            if abs(age) < REPEAT_SECONDS and self._record.read_text() == digest:
                return
        try:
            notifier = Notifier(url)
        except NotifierError:
            on_notice(NOT_SENT)
            return
        notifier.send(Cleaner(secrets).text(title), body)
        if notifier.finish(on_notice):
            with suppress(OSError):  # then it is sent again, which is better than never
                self._record.parent.mkdir(parents=True, exist_ok=True)
                self._record.write_text(digest)

    def send_error(self, error: Exception, on_notice: Callable[[str], object]) -> None:
        if isinstance(error, NotifierError):  # the caller reports it, and it cannot be sent
            return
        if isinstance(error, UntrustedError) and os.isatty(0):  # a person is about to be asked
            return
        is_expected = isinstance(error, UsageError | Pause | OSError)
        self.send("could not run", str(error) if is_expected else repr(error), on_notice)

    def clear(self) -> None:
        """Forget the last failure once the call has worked, so that the next is sent at once."""
        with suppress(OSError):
            self._record.unlink()

    @property
    def _record(self) -> Path:
        return platformdirs.user_state_path("stayer") / "notified" / _digest(*self._call)


def name_of(id: object, resume: object) -> str | None:
    return next((name for name in (id, resume) if isinstance(name, str)), None)


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]
