"""List a workspace, the shallowest entries first, up to a limit.

A workspace is scanned twice for each command, so a folder is listed again only if it, or a file in
it, has changed.
"""

import os
import stat
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from agent.file_history.entry import ROOT, Stamp, ancestors, stamp_of
from agent.protection.off_limits import state_folder
from agent.protection.walk import Folder, Memo, walk
from agent.state.options import Options

LEAST_LISTED = 60_000  # entries; or twice --history-files


@dataclass
class Scan:
    """What a look at the workspace, or at some of its paths, has found."""

    stamps: dict[str, Stamp] = field(default_factory=dict)
    unlisted: dict[str, str] = field(default_factory=dict)  # folders, each with the omission
    unknown: set[str] = field(default_factory=set)  # paths that may or may not be there
    fresh: list[str] = field(default_factory=list)  # paths that the last scan may not have had


class _Seen(NamedTuple):
    """What a scan has found in one folder."""

    stamps: dict[str, Stamp]  # its own too
    omission: str
    memo: Memo | None


class Scanner:
    def __init__(self, options: Options, dir: Path) -> None:
        """`dir` is where agents are kept."""
        self._root, self._seen = options.root, dict[str, _Seen]()
        self._most = max(2 * options.history_files, LEAST_LISTED)
        places = (str(dir), options.mirror or "", os.path.realpath(state_folder()))
        self._own = {place.removeprefix(f"{options.workspace}/") for place in places}

    def forget(self) -> None:
        """Have the next scan list every folder again."""
        self._seen = {}

    def scan(self, check_stop: Callable[[], None]) -> Scan:
        """Raises OSError if the workspace is gone, which must not pass for an empty one."""
        scan, seen = Scan(), dict[str, _Seen]()
        scan.stamps[ROOT] = stamp_of(os.stat(self._root))
        memos = {path: one.memo for path, one in self._seen.items()}
        for folder in walk(self._root, most=self._most, memos=memos):
            check_stop()
            name = folder.path[:-1] or ROOT
            if folder.is_unchanged:
                found = self._seen[folder.path]
            else:
                found = self._read(folder)
                scan.fresh += (name, *found.stamps)
            seen[folder.path] = found
            scan.stamps |= found.stamps
            if found.omission:
                scan.unlisted[name] = found.omission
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
                    scan.stamps[path] = stamp_of(os.lstat(f"{self._root}/{path}"))
                except (FileNotFoundError, NotADirectoryError):
                    continue
                except OSError:
                    scan.unknown.add(path)
                else:
                    scan.fresh.append(path)
                    if stat.S_ISDIR(scan.stamps[path][0]):
                        scan.unlisted[path] = scan.unlisted.get(folder or "", "unlisted")

    def _read(self, folder: Folder) -> _Seen:
        """Stamp a folder's entries, and keep the walk out of those that are not recorded."""
        stamps = {folder.path[:-1] or ROOT: stamp_of(folder.status)} if folder.status else {}
        omission, ctimes = "", {}
        if (is_git := f"/{folder.path}".endswith("/.git/")) or folder.is_environment:
            omission, folder.files, folder.folders = "git" if is_git else "environment", [], []
        elif folder.error or not folder.is_whole:
            omission = "unreadable" if folder.error else "unlisted"
        folder.folders = [one for one in folder.folders if folder.path + one.name not in self._own]
        for entry in (*folder.folders, *folder.files):
            try:
                status = entry.stat(follow_symlinks=False)
            except FileNotFoundError:
                continue
            except OSError:
                omission = "unreadable"
                continue
            stamps[folder.path + entry.name] = stamp_of(status)
            if not stat.S_ISDIR(status.st_mode):
                ctimes[entry.name] = status.st_ctime_ns
        return _Seen(stamps, omission, None if omission == "unreadable" else folder.memo(ctimes))
