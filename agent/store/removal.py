"""Deleting an agent. Nothing is deleted unasked, and nothing that is at work."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from agent.fs import Disk
from agent.store.layout import Home
from agent.store.lease import Lease


def files_of(home: Home) -> list[Path]:
    """In an order in which what is left after a crash is still this agent, to be deleted again."""
    inside = sorted(home.folder.iterdir()) if home.folder.is_dir() else []
    backups = map(home.backup, reversed(home.backups()))
    return [*backups, *(path for path in inside if path.name != "lease"), home.checkpoint]


def size_of(home: Home) -> int:
    files = (file for path in files_of(home) for file in (path, *path.glob("**/*")))
    return sum(file.stat().st_size for file in files if file.is_file())


def delete(home: Home, disk: Disk, lease_seconds: float, check: Callable[[], None]) -> None:
    """`check` runs under the lease, and raises if the agent must stay."""
    disk.make_folder(home.folder)
    lease = Lease(home, lease_seconds)
    while not lease.try_to_take():
        pass
    try:
        check()
        for path in files_of(home):
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else disk.remove(path)
    finally:
        lease.release()
        with suppress(OSError):
            home.folder.rmdir()
    disk.sync_folder(home.dir)
