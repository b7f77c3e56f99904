"""List a workspace, the shallowest entries first, up to a limit."""

import os
import stat
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from agent.file_history.entry import ROOT, Stamp, ancestors, stamp_of
from agent.fs import naming
from agent.state.options import Options
from agent.state.workspace_names import is_environment
from agent.store.ownership import stored_names

LEAST_LISTED = 60_000  # entries; or twice --history-files


@dataclass
class Listing:
    stamps: dict[str, Stamp] = field(default_factory=dict)
    unlisted: dict[str, str] = field(default_factory=dict)  # folders, each with the omission
    unknown: set[str] = field(default_factory=set)  # paths that may or may not be there


@dataclass(frozen=True)
class Scanner:
    options: Options
    dir: Path  # where agents are kept

    def scan(self, check_stop: Callable[[], None]) -> Listing:
        """Raises OSError if the workspace is gone, which must not pass for an empty one."""
        root, listing = self.options.root, Listing()
        with naming(root):
            listing.stamps[ROOT] = stamp_of(os.stat(root))
        most = max(2 * self.options.history_files, LEAST_LISTED)
        visible, hidden = deque([ROOT]), deque[str]()  # such as ~/.cache, which can wait
        while waiting := visible or hidden:
            folder, room = waiting.popleft(), most - len(listing.stamps)
            check_stop()
            try:
                inner = self._list(folder, room, listing)
            except OSError:
                listing.unlisted[folder] = "unreadable"
                continue
            for path in inner:
                (hidden if "/." in f"/{path}" else visible).append(path)
        return listing

    def add(self, paths: Iterable[str], listing: Listing) -> None:
        """Look these up one by one, where the folders that hold them have not been listed."""
        missing = [path for path in paths if path not in listing.stamps]
        wanted = {one for path in missing for one in (path, *ancestors(path))}
        for path in sorted(wanted - listing.stamps.keys(), key=lambda one: (one != ROOT, one)):
            folder = next(ancestors(path), None)
            if folder in listing.unknown:
                listing.unknown.add(path)
            elif folder is None or folder in listing.unlisted:
                try:
                    listing.stamps[path] = stamp_of(os.lstat(f"{self.options.workspace}/{path}"))
                except (FileNotFoundError, NotADirectoryError):
                    continue
                except OSError:
                    listing.unknown.add(path)
                else:
                    if stat.S_ISDIR(listing.stamps[path][0]):
                        listing.unlisted[path] = listing.unlisted.get(folder or "", "unlisted")

    def _list(self, folder: str, room: int, listing: Listing) -> list[str]:
        """Returns the folders in it. This loop is most of a snapshot's cost."""
        if (is_git := folder.rpartition("/")[2] == ".git") or room <= 0:
            listing.unlisted[folder] = "git" if is_git else "unlisted"
            return []
        absolute = os.path.normpath(f"{self.options.workspace}/{folder}")
        prefix, stamps, inner = "" if folder == ROOT else f"{folder}/", listing.stamps, []
        descriptor = os.open(absolute, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            with os.scandir(descriptor) as entries:
                names = {entry.name for entry in islice(entries, room)}
            if folder != ROOT and is_environment(folder, names):
                listing.unlisted[folder] = "environment"
                return []
            if len(names) == room:
                listing.unlisted[folder] = "unlisted"
            for name in sorted(names - self._own_names(absolute)):
                try:
                    status = os.lstat(name, dir_fd=descriptor)
                except FileNotFoundError:
                    continue
                mode, path = status.st_mode, prefix + name
                if stat.S_ISDIR(mode):
                    stamps[path] = stamp_of(status)
                    inner.append(path)
                else:  # as `stamp_of`, without the call
                    stamps[path] = mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        finally:
            os.close(descriptor)
        return inner

    def _own_names(self, folder: str) -> set[str]:
        """The names in this folder that hold agents' records or their mirror."""
        places = (os.path.split(one) for one in (str(self.dir), self.options.mirror or ""))
        names = {name for parent, name in places if parent == folder}
        has_agents = folder in (str(self.dir), f"{self.options.workspace}/checkpoints")
        return names | stored_names(Path(folder)) if has_agents else names
