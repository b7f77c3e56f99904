"""A lease lets one process write an agent. The journal fences off a holder that has lost it."""

import os
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from filelock import LeaseSettingsMismatch, SoftFileLease

from agent.common.errors import Pause, UsageError
from agent.common.fs import Disk, Lock
from agent.store.layout import AgentPaths

RENEWALS_PER_LEASE = 3
_INITIAL_PID_NAMESPACE = 0xEFFFFFFC
_GONE = (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE)


@dataclass(frozen=True)
class Holder:
    pid: int
    host: str
    token: str
    renewed_at: float
    duration: float
    is_local: bool  # same host and pid namespace
    path: Path

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    @property
    def is_fresh(self) -> bool:
        return time.time() - self.renewed_at < self.duration

    @property
    def status(self) -> str:
        """Return the status of the local process, as psutil names it."""
        try:
            process = psutil.Process(self.pid)
            status: str = process.status()
            is_the_holder = status == psutil.STATUS_ZOMBIE or self._is_open_in(process)
        except psutil.Error:
            return psutil.STATUS_DEAD
        return status if is_the_holder else psutil.STATUS_DEAD

    @property
    def is_alive(self) -> bool:
        return self.status not in _GONE if self.is_local else self.is_fresh

    @property
    def is_suspended(self) -> bool:
        return self.is_local and self.status == psutil.STATUS_STOPPED

    @property
    def is_running_here(self) -> bool:
        """Return whether the holder runs here, even if a tool with the GIL has stopped renewals."""
        return self.is_local and self.status not in (*_GONE, psutil.STATUS_STOPPED)

    def _is_open_in(self, process: psutil.Process) -> bool:
        """Return whether the process has the lease open, which tells it from a reused pid."""
        try:
            paths = [Path(file.path) for file in process.open_files()]
        except psutil.AccessDenied:
            return process.uids().effective == os.geteuid() or self.is_fresh
        # In another mount namespace its path means nothing here, and psutil may not list it.
        with suppress(OSError):
            paths += Path(f"/proc/{self.pid}/fd").iterdir()
        for path in paths:
            with suppress(OSError):
                if path.samefile(self.path):
                    return True
        return False


class Lease(Lock):
    def __init__(self, paths: AgentPaths, seconds: float) -> None:
        super().__init__(_path(paths), seconds)
        self._paths = paths
        self._file: _LeaseFile | None = None
        self.token: str | None = None
        self.watched: Holder | None = None
        self.predecessor: Holder | None = None  # the holder that died without releasing it

    @property
    def is_lost(self) -> bool:
        return bool(self._file and self._file.is_lost and holder_of(self._paths))

    def try_to_take(self) -> bool:
        """Try briefly to take the lease. Return False while watching a holder that may be gone."""
        self.predecessor = holder_of(self._paths) or self.predecessor
        try:
            if super().try_to_take() and self._keep_without_filelock():
                return True
        except LeaseSettingsMismatch:
            raise UsageError(
                f"{holder_of(self._paths)} holds this agent with another STAYER_LEASE_SECONDS. "
                "Use the same value everywhere."
            ) from None
        if not (holder := holder_of(self._paths)):
            return False
        if holder.is_local and holder.status == psutil.STATUS_ZOMBIE:
            self.lease.force_break()  # killed, but not yet reaped
        elif holder.is_running_here or self.watched not in (None, holder):
            raise Pause("held", f"Agent {self._paths.id} is being run by {holder}.")
        else:
            self.watched = holder
        return False

    def _keep_without_filelock(self) -> bool:
        """Move filelock's record to a file of ours, since it would renew it from its own thread.

        Return False if a contender creates the file first.
        """
        lease, path = self.lease, _path(self._paths).absolute()
        try:
            token, record = lease.token, path.read_bytes()
        except FileNotFoundError:  # a contender has moved it aside, to see if it is stale
            return False
        finally:
            super().release()
        if token and token.encode() in record:
            with suppress(FileExistsError):
                self._file, self.token = _LeaseFile(path, record, lease.lease_duration), token
        return self._file is not None

    def release(self) -> None:
        file, self._file, self.token = self._file, None, None
        if file:
            file.remove()


def holder_of(paths: AgentPaths) -> Holder | None:
    try:
        renewed_at = _path(paths).stat().st_mtime
    except OSError:
        return None
    if (owner := SoftFileLease(_path(paths)).owner) is None:
        return None
    host, _, namespace = owner.hostname.partition("?pidns-")
    is_local = (host, namespace) == (socket.gethostname(), _pid_namespace())
    seconds, path = owner.lease_duration or 0, _path(paths).resolve()
    return Holder(owner.pid, host, owner.token or "", renewed_at, seconds, is_local, path)


def live_holder(paths: AgentPaths) -> Holder | None:
    holder = holder_of(paths)
    return holder if holder and holder.is_alive else None


def is_held(paths: AgentPaths) -> bool:
    """Return whether a process holds the lease, faster but less surely than `live_holder`."""
    if not (holder := holder_of(paths)):
        return False
    if holder.is_local and holder.is_fresh:
        with suppress(psutil.Error):
            return bool(psutil.Process(holder.pid).status() != psutil.STATUS_ZOMBIE)
    return holder.is_alive


def runs_a_copy(pid: int, paths: AgentPaths) -> bool:
    """Return whether this local process is running an agent with this id in another `--dir`."""
    try:
        files = [Path(file.path) for file in psutil.Process(pid).open_files()]
    except psutil.Error:
        return False
    leases = (file for file in files if file.parts[-2:] == (paths.id, "lease"))
    holders = (holder_of(AgentPaths(file.parents[1], paths.id)) for file in leases)
    others = (one for one in holders if one and one.path != _path(paths).resolve())
    return any(one.is_running_here for one in others)


def _path(paths: AgentPaths) -> Path:
    return paths.folder / "lease"


def _pid_namespace() -> str:
    """Name our pid namespace as filelock does. Containers can share a host name."""
    with suppress(OSError):
        if (inode := Path("/proc/self/ns/pid").stat().st_ino) != _INITIAL_PID_NAMESPACE:
            return f"{inode:x}"
    return ""


class _LeaseFile:
    """Keeps a lease's file open, which shows local contenders that its holder is alive."""

    def __init__(self, path: Path, record: bytes, seconds: float) -> None:
        """Create the file. Raise FileExistsError if there is another holder."""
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
    """Renews all the leases that this process holds, in one thread."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._files: set[_LeaseFile] = set()
        self._changed, self._started = threading.Condition(), False
        self._interval: float | None = None  # of the current wait

    def add(self, file: _LeaseFile) -> None:
        with self._changed:
            if not self._started:
                threading.Thread(target=self._run, name="stayer-leases", daemon=True).start()
                self._started = True
            self._files.add(file)
            if self._interval is None or file.interval < self._interval:
                self._changed.notify()

    def discard(self, file: _LeaseFile) -> None:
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
