"""Walk a workspace. Whatever lists one uses this, and so agrees on links, packages and stores."""

import os
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from agent.fs import is_recent
from agent.store.ownership import is_private, is_stored

MOST_OPENED = 1000


class Memo(NamedTuple):
    """What lets a later walk skip a folder: the times of it and of its files that matter."""

    names: list[bytes]  # "." is the folder
    ctimes: list[int]
    subfolders: list[str]
    entries: int

    def is_current(self, absolute: str) -> bool:
        """Whether those times are as they were. This is most of a snapshot's cost."""
        with suppress(OSError):
            descriptor, lstat = os.open(absolute, os.O_RDONLY | os.O_DIRECTORY), os.lstat
            try:
                return self.ctimes == [lstat(n, dir_fd=descriptor).st_ctime_ns for n in self.names]
            finally:
                os.close(descriptor)
        return False


Memos = dict[str, Memo | None]  # by a folder's path


@dataclass(slots=True)
class Folder:
    """A folder's entries, by name. Their `stat` works only until the walk goes on."""

    path: str  # relative to the root: "" or "a/b/"
    status: os.stat_result | None = None  # from before it was read
    files: list[os.DirEntry[str]] = field(default_factory=list)  # all that is not a folder
    folders: list[os.DirEntry[str]] = field(default_factory=list)  # remove one to skip it
    stored: list[str] = field(default_factory=list)  # agents' files, which neither list has
    is_environment: bool = False  # never true of the folder that the walk starts from
    is_whole: bool = True  # false once the limit on entries is reached
    is_unchanged: bool = False  # by its memo, so it was not read and the lists are empty
    entries: int = 0  # how many were read
    error: OSError | None = None

    def memo(self, ctimes: Mapping[str, int]) -> Memo | None:
        """Make a memo that watches the files with these times. None if times cannot tell."""
        has_links = any(one.is_symlink() for one in self.folders)
        if not self.status or self.error or not self.is_whole or has_links:
            return None
        ctimes = {".": self.status.st_ctime_ns, **ctimes}
        if is_recent(max(ctimes.values())):  # it could change again, and keep its times
            return None
        names, subfolders = list(map(os.fsencode, ctimes)), [one.name for one in self.folders]
        return Memo(names, list(ctimes.values()), subfolders, self.entries)


def walk(
    root: Path,
    start: str = "",
    *,
    follow_links: bool = False,
    most: int | None = None,
    memos: Mapping[str, Memo | None] = {},
) -> Iterator[Folder]:
    """Yield `start` and the folders below it: the shallowest first, hidden and linked ones last.

    With `follow_links`, a link to a folder counts as one. It is entered once, and not at all if
    it leads back to a folder that holds it or the root. `most` limits the entries that are read.
    A folder is not read again while its entry in `memos` is current.
    """
    first = f"{start.rstrip('/')}/" if start else ""
    room = sys.maxsize if most is None else most
    early, late, followed = deque([first]), deque[str](), set[str]()
    while waiting := early or late:
        path = waiting.popleft()
        absolute = os.path.join(root, path)
        if room > 0 and (memo := memos.get(path)) and memo.is_current(absolute):
            folder, names = Folder(path, is_unchanged=True, entries=memo.entries), memo.subfolders
            yield folder
        else:
            with _listed(absolute, path, max(room, 0), follow_links) as folder:
                folder.is_environment = path != first and is_environment(absolute)
                yield folder
                names = [one.name for one in folder.folders if not one.is_symlink()]
                for link in (one.name for one in folder.folders if one.is_symlink()):
                    if _is_new_way(root, absolute, link, followed):
                        late.append(f"{path}{link}/")
        room -= folder.entries
        for name in names:
            (late if name.startswith(".") else waiting).append(f"{path}{name}/")


def is_environment(folder: str) -> bool:
    """Whether a folder holds installed packages: a virtualenv, a conda environment or npm's."""
    return (
        folder.rstrip("/").endswith("/node_modules")
        or os.access(f"{folder}/pyvenv.cfg", os.F_OK)
        or os.access(f"{folder}/conda-meta", os.F_OK)
    )


def leads_back(root: Path, link: str) -> bool:
    """Whether a link leads to a folder that holds the link itself, or the root."""
    target = os.path.realpath(link)
    return any(Path(one).resolve().is_relative_to(target) for one in (os.path.dirname(link), root))


def _is_new_way(root: Path, folder: str, name: str, followed: set[str]) -> bool:
    link = os.path.join(os.path.realpath(folder), name)
    is_new = link not in followed
    followed.add(link)
    return is_new and not leads_back(root, link)


@contextmanager
def _listed(absolute: str, path: str, room: int, follow_links: bool) -> Iterator[Folder]:
    """Read a folder's entries. It stays open, which makes their `stat` faster."""
    folder, entries = Folder(path), []
    with ExitStack() as stack:
        try:
            folder.status = os.stat(absolute)
            stack.callback(os.close, descriptor := os.open(absolute, os.O_RDONLY | os.O_DIRECTORY))
            with os.scandir(descriptor) as listing:
                entries = sorted(islice(listing, room), key=attrgetter("name"))
            _sort_into(folder, absolute, entries, follow_links)
        except OSError as error:
            folder = Folder(path, folder.status, error=error)
        folder.entries, folder.is_whole = len(entries), len(entries) < room
        yield folder


def _sort_into(
    folder: Folder, absolute: str, entries: list[os.DirEntry[str]], follow_links: bool
) -> None:
    for entry in entries:
        if entry.is_dir(follow_symlinks=False) or (
            follow_links and entry.is_symlink() and os.path.isdir(absolute + entry.name)
        ):
            folder.folders.append(entry)
        else:
            folder.files.append(entry)
    # A checkpoint may be all that is left of an agent. A data set's files are too many to open.
    opens_all = not folder.path and len(entries) <= MOST_OPENED
    named = (entry for entry in folder.files if entry.name.endswith(".json"))
    checkpoints = (entry for entry in named if opens_all or is_private(absolute + entry.name))
    if any(is_stored(absolute, entry.name) for entry in chain(folder.folders, checkpoints)):
        folder.stored = [entry.name for entry in entries if is_stored(absolute, entry.name)]
        stored = set(folder.stored)
        folder.files = [entry for entry in folder.files if entry.name not in stored]
        folder.folders = [entry for entry in folder.folders if entry.name not in stored]
