"""A disk that fails on its nth operation, and knows which of its bytes a power cut would spare."""

import errno
import os
import threading
from dataclasses import dataclass
from functools import wraps

from internals import Disk, naming

KILL, TORN, POWER_CUT, FULL, FULL_ONCE = "kill", "torn", "power cut", "full", "full once"


class Died(BaseException):
    """The process is gone: nothing that it tries from here on reaches the disk."""


@dataclass
class File:
    written: bytes = b""
    synced: bytes = b""


_ONE_AT_A_TIME = threading.RLock()


def atomic(operation):
    """Threads write too."""

    @wraps(operation)
    def locked(*args, **options):
        with _ONE_AT_A_TIME:
            return operation(*args, **options)

    return locked


class FaultyDisk(Disk):
    def __init__(self, *faults):
        """Each fault is (how, n), with n counted from the fault before it."""
        self.faults, self.operations = faults, []
        self.failing, self.struck = None, 0
        self.restarted_at = 0  # an index of `operations`
        self._count = 0
        self._open = {}  # by descriptor
        self._names, self._durable_names = {}, {}  # by path

    def restart(self):
        """A new process, on a machine that has power and room again."""
        if self.failing == POWER_CUT:
            for path in self._names:
                path.unlink(missing_ok=True)
            self._names = dict(self._durable_names)
            for path, file in self._names.items():
                file.written = file.synced
                path.write_bytes(file.synced)
        for descriptor in self._open:
            os.close(descriptor)
        self._open, self.failing, self.restarted_at = {}, None, len(self.operations)

    def could_have_had(self, faults):
        """Whether all that has happened so far would have happened with these faults."""
        past, coming = faults[: self.struck], faults[self.struck :]
        return past == self.faults[: self.struck] and not self._is_due(coming)

    def _is_due(self, coming):
        return bool(coming) and self._count > coming[0][1]

    @atomic
    def create(self, path, mode=0o600):
        self._before("create")
        descriptor = super().create(path, mode)
        self._open[descriptor] = self._names[path] = File()
        return descriptor

    @atomic
    def append(self, path, data):
        self._open[descriptor := os.open(path, os.O_WRONLY | os.O_APPEND)] = self._names.get(
            path, File()
        )
        self.write(descriptor, data)
        self.sync(descriptor)
        self.close(descriptor)

    @atomic
    def write(self, descriptor, data):
        was_failing = self.failing
        try:
            self._before("write")
        except (Died, OSError):
            if not was_failing and self.failing != KILL:
                self._write(descriptor, data[: len(data) // 2])
            raise
        self._write(descriptor, data)

    @atomic
    def sync(self, descriptor):
        self._before("sync")
        self._open[descriptor].synced = self._open[descriptor].written

    @atomic
    def sync_file(self, path):
        self._before("sync")
        self._names[path].synced = self._names[path].written

    @atomic
    def close(self, descriptor):
        del self._open[descriptor]
        super().close(descriptor)
        self._before("close")  # NFS reports a full quota only here

    @atomic
    def rename(self, source, target):
        with naming(source):
            self._before("rename")
        super().rename(source, target)
        if source in self._names:
            self._names[target] = self._names.pop(source)
        elif target.is_dir():  # its move is taken to last, and its files are no longer tracked
            for names in (self._names, self._durable_names):
                for path in [path for path in names if source in path.parents]:
                    del names[path]

    @atomic
    def remove(self, path):
        if self.failing in (KILL, TORN, POWER_CUT):
            raise Died
        super().remove(path)
        self._names.pop(path, None)

    @atomic
    def sync_folder(self, folder):
        with naming(folder):
            self._before("sync")
        elsewhere = {p: f for p, f in self._durable_names.items() if p.parent != folder}
        self._durable_names = elsewhere | {
            p: f for p, f in self._names.items() if p.parent == folder
        }

    def _write(self, descriptor, data):
        super().write(descriptor, data)
        self._open[descriptor].written += data

    def _before(self, operation):
        if self.failing == FULL_ONCE:
            return
        if not self.failing:
            self.operations.append(operation)
            self._count += 1
            if self._is_due(coming := self.faults[self.struck :]):
                self.failing, self._count = coming[0][0], 0
                self.struck += 1
        if self.failing in (FULL, FULL_ONCE):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if self.failing:
            raise Died
