"""Write recorded files into a folder. Doing it again finishes what a crash has cut off."""

import errno
import os
import re
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from agent.file_history.entry import ROOT, Entry, ancestors, read_blocks, stamp_of
from agent.file_history.history import History
from agent.file_history.pack import DamagedError, digest_of
from agent.fs import Disk, draft_name

CHANGED_SINCE = "somebody else has changed it since"
_TRANSIENT_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EIO)
_DRAFT = re.compile(r"\.(.+)\.[0-9a-f]{8}\.tmp", re.DOTALL)


@dataclass
class Restorer:
    history: History
    disk: Disk
    root: Path
    # What may be overwritten at a path. Anything else there is somebody's unrecorded work.
    replaceable: Callable[[str], Iterable[Entry]] = lambda _: ()
    keep_times: bool = False
    left: dict[str, str] = field(default_factory=dict)  # each with the cause
    replaced: set[str] = field(default_factory=set)  # or removed

    def restore(self, wanted: Mapping[str, Entry | None]) -> None:
        """Give each path its entry, or remove it if that is None."""
        paths = sorted(wanted.keys() - {ROOT})
        folders = sorted({one for path in paths for one in ancestors(path)}, key=len)
        modes = {path: one.mode for path, one in wanted.items() if one and one.is_folder}
        for folder in folders:
            with suppress(OSError):  # what it holds is then left, with the cause
                if self._is_folder(folder) and (mode := self._make_writable(folder, wanted)):
                    modes.setdefault(folder, mode)
        for path in reversed(paths):
            with self._or_leave(path):
                self._clear(path, wanted[path])
        for path in paths:
            if (entry := wanted[path]) and path not in self.left:
                with self._or_leave(path):
                    self._put(path, entry)
        for folder in filter(self._is_folder, folders):
            self.disk.sync_folder(self.root / folder)
        for folder in sorted(
            modes.keys() - self.left.keys(), key=lambda one: (one == ROOT, -len(one))
        ):
            with self._or_leave(folder):
                if self._is_folder(folder):
                    os.chmod(self.root / folder, stat.S_IMODE(modes[folder]))

    def move_in(self, source: Path, files: Mapping[str, Entry]) -> None:
        """Move in files whose content is not stored. Those on another filesystem are left."""
        for path, entry in files.items():
            old, new = source / path, self.root / path
            if os.path.lexists(new) or not os.path.lexists(old):  # it was done before a crash
                continue
            with self._or_leave(path):
                if old.resolve() != old or stamp_of(old.lstat())[:3] != entry[:3]:
                    self.left[path] = CHANGED_SINCE
                    continue
                self.disk.move(old, new)

    def _make_writable(self, folder: str, wanted: Mapping[str, Entry | None]) -> int | None:
        """Open a folder for writing, and remove a crash's drafts. Returns a mode to restore."""
        path, recorded = self.root / folder, self.history.tree.get(folder)
        mode = path.stat().st_mode
        if ~mode & stat.S_IRWXU:
            path.chmod(mode | stat.S_IRWXU)
        prefix = "" if folder == ROOT else f"{folder}/"
        for draft in filter(None, map(_DRAFT.fullmatch, os.listdir(path))):
            is_ours = any(draft_name(one.removeprefix(prefix)) == draft[1] for one in wanted)
            if is_ours and prefix + draft[0] not in self.history.tree:
                self.disk.remove(path / draft[0])
        if recorded and recorded.mode | stat.S_IRWXU == mode:  # a crash has left it writable
            mode = recorded.mode
        return mode if ~mode & stat.S_IRWXU else None

    def _clear(self, path: str, wanted: Entry | None) -> None:
        """Remove what is there, unless `_put` can take its place in one step."""
        file = self.root / path
        if not (self._is_folder(next(ancestors(path))) and os.path.lexists(file)):
            return
        found = Entry(*stamp_of(file.lstat()))
        if wanted and holds(file, found, wanted):
            return
        if not any(holds(file, found, one) for one in self.replaceable(path)):
            self.left[path] = CHANGED_SINCE
            return
        self.replaced.add(path)
        if found.is_folder:
            file.rmdir()
        elif not (wanted and wanted.is_stored_file and found.is_stored_file):
            self.disk.remove(file)

    def _put(self, path: str, entry: Entry) -> None:
        file = self.root / path
        for folder in reversed(list(ancestors(path))):
            if not self._is_folder(folder):
                (self.root / folder).mkdir()
        found = Entry(*stamp_of(file.lstat())) if os.path.lexists(file) else None
        if entry.is_folder:
            file.mkdir(exist_ok=True)
        elif entry.is_link:
            if not found:
                file.symlink_to(entry.content[0])
        else:
            if not (found and holds(file, found, entry)):
                like = file if found and _can_copy_attributes(file) else None
                self.disk.replace(file, self.history.read(entry), like=like)
            file.chmod(stat.S_IMODE(entry.mode))
            if self.keep_times:
                os.utime(file, ns=(entry.mtime, entry.mtime))

    def _is_folder(self, path: str) -> bool:
        """Whether it is a folder that no link leads to, so that writes stay in the root."""
        full = str(self.root) if path == ROOT else os.path.join(self.root, path)
        return os.path.realpath(full) == full and os.path.isdir(full) and not os.path.isabs(path)

    @contextmanager
    def _or_leave(self, path: str) -> Iterator[None]:
        try:
            yield
        except DamagedError as error:
            self.left[path] = str(error).rstrip(".")
        except OSError as error:
            if error.errno in _TRANSIENT_ERRORS:
                raise
            self.left[path] = (error.strerror or "it cannot be written").lower()


def holds(file: Path, found: Entry, entry: Entry) -> bool:
    """Whether the file has the entry's type and content."""
    if stat.S_IFMT(found.mode) != stat.S_IFMT(entry.mode) or found.size != entry.size:
        return False
    if found.is_folder or found[:4] == entry[:4]:
        return True
    if found.is_link:
        return (os.readlink(file),) == entry.content
    try:
        return tuple(map(digest_of, read_blocks(str(file), found.size))) == entry.content
    except PermissionError:
        return found.mtime == entry.mtime


def _can_copy_attributes(file: Path) -> bool:
    return sys.platform == "linux" and os.geteuid() in (0, file.stat().st_uid)
