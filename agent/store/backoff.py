"""`backoff.json`: why workers hold an agent back, and until when.

It is outside the journal, since an agent that cannot be opened cannot record anything.
"""

import os
import random
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from pydantic import AwareDatetime

from agent.fs import Disk, read_quickly
from agent.state.base import FORMAT_VERSION, Frozen
from agent.state.durations import format_time
from agent.store.layout import Home

MOST_CRASHES = 5  # in a row, after which only a person starts it again
FIRST_SECONDS = 5
LONGEST_SECONDS = 300


@dataclass(frozen=True, kw_only=True, slots=True)
class Backoff(Frozen):
    format_version: int = FORMAT_VERSION
    cause: str = ""  # empty while nothing is held back
    until: AwareDatetime | None = None
    errors: int = 0
    crashes: int = 0
    call: int = 0  # the number of the call that the last crash cut off
    repeats: int = 0  # how often the calls that it cut off had been repeated

    @property
    def has_given_up(self) -> bool:
        return self.crashes >= MOST_CRASHES

    @property
    def detail(self) -> str:
        if self.has_given_up or not self.until:
            return f"{self.cause} Workers leave it alone until it is queued or resumed."
        return f"{self.cause} Workers try it again from {format_time(self.until)}."

    def holds(self, now: datetime) -> bool:
        return self.has_given_up or (self.until is not None and now < self.until)

    def after_error(self, cause: str, now: datetime) -> "Backoff":
        until = _later(now, 2 ** min(self.errors, 10))
        return replace(self, cause=cause, until=until, errors=self.errors + 1)

    def after_crash(self, cause: str, now: datetime) -> "Backoff":
        """Count a crash. The first costs no wait, since it may have been a kill from outside."""
        if not self.crashes:
            return Backoff(crashes=1)
        cause = f"It has crashed {self.crashes + 1} times in a row. {cause}"
        until = _later(now, 4 ** (self.crashes - 1))
        return Backoff(cause=cause, until=until, crashes=self.crashes + 1)


def _later(now: datetime, factor: int) -> datetime:
    """Pick the next try's time, with jitter, so that agents that died together start apart."""
    seconds = min(FIRST_SECONDS * factor, LONGEST_SECONDS) * random.uniform(0.5, 1)
    return now + timedelta(seconds=seconds)


def read_backoff(home: Home) -> Backoff:
    path = f"{home.dir}/{home.id}/backoff.json"  # as text, since --list asks for every agent
    if os.access(path, os.F_OK):
        with suppress(OSError, ValueError):
            return Backoff.model_validate_json(read_quickly(path))
    return Backoff()


def write_backoff(home: Home, backoff: Backoff) -> None:
    """Store the backoff. If that fails, a worker still waits between its attempts."""
    if home.folder.is_dir():
        with suppress(OSError):
            Disk().replace(home.folder / "backoff.json", [backoff.model_dump_json().encode()])


def clear_backoff(home: Home) -> None:
    with suppress(OSError):
        (home.folder / "backoff.json").unlink()
