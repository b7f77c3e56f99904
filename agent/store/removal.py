"""Deleting an agent: the files that Stayer made for it, and no others."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from agent.fs import Disk
from agent.store.changes import clear_changes
from agent.store.git import stop_ignoring
from agent.store.layout import Home
from agent.store.lease import Lease
from agent.store.ownership import entries, is_folder, is_foreign_json, own_backups, remove_if_empty


def files_of(home: Home, latest: int) -> list[Path]:
    """List the agent's files in an order for deleting: what a crash leaves is still the agent."""
    backups = map(home.backup, reversed(own_backups(home, latest)))
    inside = (path for path, is_own in entries(home) if is_own and path != home.folder / "lease")
    checkpoint = [] if is_foreign_json(home.checkpoint) else [home.checkpoint]
    return [*home.drafts(), *backups, *inside, *checkpoint]


def size_of(home: Home, latest: int) -> int:
    return sum(file.lstat().st_size for file in files_of(home, latest) if file.is_file())


def left_alone(home: Home, latest: int) -> list[Path]:
    """List the files among the agent's, or named like them, that Stayer did not make."""
    own = set(files_of(home, latest))
    beside = (home.checkpoint, *map(home.backup, home.backups()))
    inside = (path for path, is_own in entries(home) if not is_own)
    return [*(path for path in beside if path not in own), *inside]


def delete(
    home: Home, latest: int, disk: Disk, lease_seconds: float, check: Callable[[], object]
) -> None:
    """Delete the agent. `check` runs under its lease, and raises if the agent must stay."""
    disk.make_folder(home.folder)
    try:
        with Lease(home, lease_seconds).held():
            check()
            for path in files_of(home, latest):
                if is_folder(path):
                    with suppress(OSError):  # it holds a file of the user's
                        path.rmdir()
                else:
                    disk.remove(path)
    finally:
        remove_if_empty(home.folder)
    disk.sync_folder(home.dir)
    with suppress(OSError):
        stop_ignoring(home)
    clear_changes(home.dir)  # an id can name its user
