"""The change log, from which workers learn which agents to look at: a line with an id for each.

It is only a hint, and is never synced: workers also check every agent once a minute. Without a
worker there is no such file, and nothing is written.
"""

import os
from contextlib import suppress
from pathlib import Path

from agent.fs import Disk
from agent.store.layout import WORKERS, Home, is_id

LARGEST = 1_000_000  # bytes, after which the log begins again


def _path(dir: Path) -> Path:
    return dir / WORKERS / "changes"


def has_workers(dir: Path) -> bool:
    """Whether a worker has ever served this folder."""
    return os.access(_path(dir), os.F_OK)


def note_change(home: Home) -> None:
    with suppress(OSError):
        descriptor = os.open(_path(home.dir), os.O_WRONLY | os.O_APPEND)
        try:
            os.write(descriptor, f"{home.id}\n".encode())
        finally:
            os.close(descriptor)


def clear_changes(dir: Path) -> None:
    if has_workers(dir):
        with suppress(OSError):
            Disk().replace(_path(dir), [])


class ChangeReader:
    def __init__(self, dir: Path) -> None:
        self._dir, self._path, self._offset = dir, _path(dir), 0
        # Kept open, so that a new log cannot get the same inode and pass for it.
        self._known: int | None = None

    def read(self) -> set[str] | None:
        """Return the ids since the last call, or None if some may be missed, as at the first."""
        Disk().make_folder(self._path.parent)
        # Opened each time, since NFS shows another machine's writes only then.
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            status = os.fstat(descriptor)
            if self._known is None or not os.path.samestat(status, os.fstat(self._known)):
                self.close()
                self._known, self._offset = os.dup(descriptor), status.st_size
                return None
            data = os.pread(descriptor, max(status.st_size - self._offset, 0), self._offset)
        finally:
            os.close(descriptor)
        lines = data[: data.rfind(b"\n") + 1]
        self._offset += len(lines)
        if self._offset > LARGEST:
            clear_changes(self._dir)
        return set(filter(is_id, lines.decode(errors="replace").split()))

    def close(self) -> None:
        known, self._known = self._known, None
        if known is not None:
            os.close(known)
