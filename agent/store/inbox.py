"""Other processes leave messages, a change log and a backoff here for an agent's runs."""

import os
import random
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AwareDatetime, Field

from agent.common.fs import Disk, read_quickly
from agent.common.times import format_time
from agent.state.base import FORMAT_VERSION, Frozen
from agent.state.events import ANY_WORKER, Answered, StopAsked, TaskSkipped, Told, Untold
from agent.state.model import AgentState
from agent.store.layout import WORKERS, AgentPaths, is_id

InboxMessage = Answered | Told | Untold | TaskSkipped | StopAsked
LARGEST_LOG = 1_000_000  # bytes, after which the change log begins again
MOST_CRASHES = 5  # in a row, after which only a person starts it again
FIRST_SECONDS = 5  # of a backoff
LONGEST_SECONDS = 300


@dataclass(frozen=True, kw_only=True, slots=True)
class _MessageFile(Frozen):
    format_version: Literal[1] = 1
    event: Annotated[InboxMessage, Field(discriminator="type")]


class Inbox:
    """Holds messages for the writer. Each is a file, which is journaled before it is deleted."""

    def __init__(self, paths: AgentPaths, disk: Disk) -> None:
        self._paths, self._folder, self._disk = paths, paths.folder / "inbox", disk

    def send(self, message: InboxMessage, name: str | None = None) -> None:
        name = name or f"{time.time_ns()}-{os.urandom(4).hex()}"
        envelope = _MessageFile(
            event=message.model_copy(update={"mail_id": name, "at": datetime.now(UTC)})
        )
        self._disk.replace(self._folder / f"{name}.json", [envelope.model_dump_json().encode()])
        note_change(self._paths)

    def is_empty(self) -> bool:
        """Return whether no message waits. This is cheap enough to ask on the event loop."""
        if not os.access(self._folder, os.F_OK):
            return True
        return not any(path.suffix == ".json" for path in self._folder.iterdir())

    def waiting(self) -> list[tuple[Path, InboxMessage | None]]:
        """List the messages, oldest first, with None for a file that cannot be read."""
        return [(path, _read(path)) for path in sorted(self._folder.glob("*.json"))]

    def unread(self, state: AgentState) -> list[InboxMessage]:
        return [one for _, one in self.waiting() if one and one.mail_id not in state.mail_read]

    def remove(self, path: Path) -> None:
        self._disk.remove(path)
        self._disk.sync_folder(self._folder)


class ChangeReader:
    """Reads the change log, whose lines are the ids of the agents that workers should look at.

    The log is only a hint, and is never synced: workers also check every agent once a minute.
    Until a worker has read it there is no such file, and nothing is written.
    """

    def __init__(self, dir: Path) -> None:
        self._dir, self._path, self._offset = dir, _change_log(dir), 0
        # Kept open, so that a new log cannot get the same inode and pass for it.
        self._known: int | None = None

    def read(self) -> set[str] | None:
        """Return the ids since the last call, or None if some may be missed, as at the first."""
        Disk().make_folder(self._path.parent)
        # Opened each time, since NFS shows another machine's writes only then.
        with os.fdopen(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600), "rb") as log:
            status = os.fstat(log.fileno())
            if self._known is None or not os.path.samestat(status, os.fstat(self._known)):
                self.close()
                self._known, self._offset = os.dup(log.fileno()), status.st_size
                return None
            log.seek(self._offset)
            data = log.read()
        lines = data[: data.rfind(b"\n") + 1]
        self._offset += len(lines)
        if self._offset > LARGEST_LOG:
            clear_changes(self._dir)
        return set(filter(is_id, lines.decode(errors="replace").split()))

    def close(self) -> None:
        known, self._known = self._known, None
        if known is not None:
            os.close(known)


@dataclass(frozen=True, kw_only=True, slots=True)
class Backoff(Frozen):
    """Says why workers hold an agent back, and until when.

    It is outside the journal, since an agent that cannot be opened cannot record anything.
    """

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


def outlasts_a_run(message: InboxMessage) -> bool:
    return not isinstance(message, StopAsked) or message.holder == ANY_WORKER


def has_workers(dir: Path) -> bool:
    """Return whether a worker has ever served this folder."""
    return os.access(_change_log(dir), os.F_OK)


def note_change(paths: AgentPaths) -> None:
    flags = os.O_WRONLY | os.O_APPEND
    with suppress(OSError), os.fdopen(os.open(_change_log(paths.dir), flags), "wb", 0) as log:
        log.write(f"{paths.id}\n".encode())


def clear_changes(dir: Path) -> None:
    if has_workers(dir):
        with suppress(OSError):
            Disk().replace(_change_log(dir), [])


def read_backoff(paths: AgentPaths) -> Backoff:
    path = f"{paths.dir}/{paths.id}/backoff.json"  # as text, since --list asks for every agent
    if os.access(path, os.F_OK):
        with suppress(OSError, ValueError):
            return Backoff.model_validate_json(read_quickly(path))
    return Backoff()


def write_backoff(paths: AgentPaths, backoff: Backoff) -> None:
    """Store the backoff. If that fails, a worker still waits between its attempts."""
    if paths.folder.is_dir():
        with suppress(OSError):
            Disk().replace(paths.folder / "backoff.json", [backoff.model_dump_json().encode()])


def clear_backoff(paths: AgentPaths) -> None:
    with suppress(OSError):
        (paths.folder / "backoff.json").unlink()


def _read(path: Path) -> InboxMessage | None:
    try:
        return _MessageFile.model_validate_json(path.read_bytes()).event
    except (ValueError, OSError):
        return None


def _change_log(dir: Path) -> Path:
    return dir / WORKERS / "changes"


def _later(now: datetime, factor: int) -> datetime:
    """Pick the next try's time, with jitter, so that agents that died together start apart."""
    seconds = min(FIRST_SECONDS * factor, LONGEST_SECONDS) * random.uniform(0.5, 1)
    return now + timedelta(seconds=seconds)
