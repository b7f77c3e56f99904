"""Who may write an agent. A lease needs no flock; the journal fences a holder that outlives it."""

import socket
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
from filelock import LeaseSettingsMismatch, SoftFileLease

from agent.errors import Pause, UsageError
from agent.lock import Lock
from agent.store.layout import Home


@dataclass(frozen=True)
class Holder:
    pid: int
    host: str
    token: str
    beat: float  # when it last renewed the lease
    duration: float

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    @property
    def is_local(self) -> bool:
        return self.host == socket.gethostname()

    @property
    def is_fresh(self) -> bool:
        return time.time() - self.beat < self.duration

    @property
    def status(self) -> str:
        """The local process's, as psutil names it."""
        try:
            process = psutil.Process(self.pid)
            pid_was_reused = process.create_time() > self.beat + 2
            return psutil.STATUS_DEAD if pid_was_reused else process.status()
        except psutil.Error:
            return psutil.STATUS_DEAD

    @property
    def is_alive(self) -> bool:
        if not self.is_local:
            return self.is_fresh
        return self.status not in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE)


def _path(home: Home) -> Path:
    return home.folder / "lease"


def holder_of(home: Home) -> Holder | None:
    try:
        beat = _path(home).stat().st_mtime
    except OSError:
        return None
    owner = SoftFileLease(_path(home)).owner
    if owner is None:
        return None
    host = owner.hostname.partition("?pidns-")[0]
    return Holder(owner.pid, host, owner.token or "", beat, owner.lease_duration or 0)


def live_holder(home: Home) -> Holder | None:
    holder = holder_of(home)
    return holder if holder and holder.is_alive else None


class Lease:
    def __init__(self, home: Home, seconds: float) -> None:
        self._home, self._lock = home, Lock(_path(home), seconds)
        self.watched: Holder | None = None

    @property
    def token(self) -> str | None:
        return self._lock.lease.token

    @property
    def is_lost(self) -> bool:
        return self._lock.lease.compromise is not None and holder_of(self._home) is not None

    def try_to_take(self) -> bool:
        """False means ask again: the holder may be gone, and is watched for a sign of life."""
        try:
            if self._lock.try_to_take():
                return True
        except LeaseSettingsMismatch:
            raise UsageError(
                f"{holder_of(self._home)} holds this agent with another STAYER_LEASE_SECONDS. "
                "Use the same value everywhere."
            ) from None
        if holder := holder_of(self._home):
            self._judge(holder)
        return False

    def _judge(self, holder: Holder) -> None:
        if holder.is_local and holder.status == psutil.STATUS_ZOMBIE:
            self._lock.lease.force_break()  # killed, but its parent has not noticed
            return
        awake = holder.is_local and holder.is_alive and holder.status != psutil.STATUS_STOPPED
        if (awake and holder.is_fresh) or self.watched not in (None, holder):
            raise Pause("held", f"Agent {self._home.id} is being run by {holder}.")
        self.watched = holder

    def release(self) -> None:
        self._lock.release()
