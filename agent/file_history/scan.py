"""List a workspace, the shallowest entries first, up to a limit.

A workspace is scanned twice for each command, so a folder is listed again only if it, or a file in
it, has changed.
"""

import os
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from agent.file_history.entry import ROOT, Stamp, ancestors, stamp_of
from agent.file_history.presence import state_folder
from agent.fs import is_recent, naming
from agent.protection.walk import Folder, walk
from agent.state.options import Options

LEAST_LISTED = 60_000  # entries; or twice --history-files


@dataclass
class Scan:
    """What a look at the workspace, or at some of its paths, has found."""

    stamps: dict[str, Stamp] = field(default_factory=dict)
    unlisted: dict[str, str] = field(default_factory=dict)  # folders, each with the omission
    unknown: set[str] = field(default_factory=set)  # paths that may or may not be there
    fresh: list[str] = field(default_factory=list)  # paths that the last scan may not have had


@dataclass(slots=True)
class _Seen:
    """What a scan has found in one folder."""

    stamps: dict[str, Stamp] = field(default_factory=dict)  # its own too
    omission: str = ""
    subfolders: list[str] = field(default_factory=list)
    count: int = 0  # of its entries
    names: list[bytes] = field(default_factory=list)  # of itself and its files, if times can tell
    ctimes: list[int] = field(default_factory=list)  # of those

    def is_current(self, absolute: str) -> bool:
        """Whether nothing in the folder has changed. This is most of a snapshot's cost."""
        with suppress(OSError):
            descriptor, lstat = os.open(absolute, os.O_RDONLY | os.O_DIRECTORY), os.lstat
            try:
                return self.ctimes == [lstat(n, dir_fd=descriptor).st_ctime_ns for n in self.names]
            finally:
                os.close(descriptor)
        return False


class Scanner:
    def __init__(self, options: Options, dir: Path) -> None:
        """`dir` is where agents are kept."""
        self.options, self._seen = options, dict[str, _Seen]()
        places = (str(dir), options.mirror or "", os.path.realpath(state_folder()))
        self._own = {place.removeprefix(f"{options.workspace}/") for place in places}

    def forget(self) -> None:
        """Have the next scan list every folder again."""
        self._seen = {}

    def scan(self, check_stop: Callable[[], None]) -> Scan:
        """Raises OSError if the workspace is gone, which must not pass for an empty one."""
        root, scan, seen = self.options.root, Scan(), dict[str, _Seen]()
        with naming(root):
            scan.stamps[ROOT] = stamp_of(os.stat(root))
        statuses: dict[str, os.stat_result] = {}  # of folders, from before they were listed

        def known(path: str) -> tuple[list[str], int] | None:
            check_stop()
            absolute, earlier = f"{self.options.workspace}/{path}", self._seen.get(path)
            if earlier and earlier.names and earlier.is_current(absolute):
                seen[path] = earlier
                return earlier.subfolders, earlier.count
            with suppress(OSError):
                statuses[path] = os.stat(absolute)
            return None

        most = max(2 * self.options.history_files, LEAST_LISTED)
        for folder in walk(root, most=most, known=known):
            seen[folder.path] = found = self._read(folder, statuses.get(folder.path))
            scan.fresh += (folder.path[:-1] or ROOT, *found.stamps)
        for path, found in seen.items():
            scan.stamps |= found.stamps
            if found.omission:
                scan.unlisted[path[:-1] or ROOT] = found.omission
        self._seen = seen
        return scan

    def add(self, paths: Iterable[str], scan: Scan) -> None:
        """Look these up one by one, where the folders that hold them have not been listed."""
        missing = [path for path in paths if path not in scan.stamps]
        wanted = {one for path in missing for one in (path, *ancestors(path))}
        for path in sorted(wanted - scan.stamps.keys(), key=lambda one: (one != ROOT, one)):
            folder = next(ancestors(path), None)
            if folder in scan.unknown:
                scan.unknown.add(path)
            elif folder is None or folder in scan.unlisted:
                try:
                    scan.stamps[path] = stamp_of(os.lstat(f"{self.options.workspace}/{path}"))
                except (FileNotFoundError, NotADirectoryError):
                    continue
                except OSError:
                    scan.unknown.add(path)
                else:
                    scan.fresh.append(path)
                    if stat.S_ISDIR(scan.stamps[path][0]):
                        scan.unlisted[path] = scan.unlisted.get(folder or "", "unlisted")

    def _read(self, folder: Folder, status: os.stat_result | None) -> _Seen:
        """Stamp a folder's entries, and keep the walk out of those that are not recorded."""
        seen = _Seen(count=len(folder.files) + len(folder.folders) + len(folder.stored))
        if status:
            seen.stamps[folder.path[:-1] or ROOT] = stamp_of(status)
        if (is_git := f"/{folder.path}".endswith("/.git/")) or folder.is_environment:
            seen.omission, folder.files, folder.folders = "git" if is_git else "environment", [], []
        elif folder.error or not folder.is_whole:
            seen.omission = "unreadable" if folder.error else "unlisted"
        folder.folders = [one for one in folder.folders if folder.path + one.name not in self._own]
        seen.subfolders = [one.name for one in folder.folders]
        names, ctimes = [b"."], [status.st_ctime_ns if status else 0]
        for entry in (*folder.folders, *folder.files):
            try:
                stamp = seen.stamps[folder.path + entry.name] = stamp_of(
                    entry.stat(follow_symlinks=False)
                )
            except FileNotFoundError:
                continue
            except OSError:
                seen.omission = "unreadable"
                continue
            if not stat.S_ISDIR(stamp[0]):
                names.append(os.fsencode(entry.name))
                ctimes.append(stamp[3])
        # A file that has only just changed can change again and keep its times.
        is_settled = status and not is_recent(max(ctimes))
        if is_settled and seen.omission not in ("unreadable", "unlisted"):
            seen.names, seen.ctimes = names, ctimes
        return seen
