"""Walk a workspace, match its paths against patterns, and take digests of its files.

Whatever searches a workspace uses `walk`, or `expand_glob` for a shell's pattern, and so agrees on
links, packages and agents' own files.
"""

import glob
import hashlib
import os
import re
import stat
import sys
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, islice
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from agent.common.errors import UsageError
from agent.common.fs import is_recent
from agent.store.ownership import is_private, is_stored

MOST_OPENED = 1000  # entries at the top, among which any .json file is tried as a checkpoint
MOST_HASHED = 1000  # files; past this, or the next, a size and a time stand in
LARGEST_HASHED = 16_000_000  # bytes
_WILDCARD = re.compile(r"[*?\[\\]")


class Memo(NamedTuple):
    """Holds the times of a folder and its files, so that a later walk can skip it if they stay."""

    names: list[bytes]  # "." is the folder
    ctimes: list[int]
    subfolders: list[str]
    entries: int

    def is_current(self, absolute: str) -> bool:
        """Return whether the folder and its files keep their times. Snapshots mostly do this."""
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
    """Holds a folder's entries, sorted by name. Their `stat` works only until the walk goes on."""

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
        """Make a memo of the files with these times, or return None if times cannot tell."""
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
    max_entries: int = sys.maxsize,
    memos: Mapping[str, Memo | None] = {},
) -> Iterator[Folder]:
    """Yield `start` and the folders below it: the shallowest first, hidden and linked ones last.

    With `follow_links`, a link to a folder counts as one. It is entered once, and not at all if
    it leads back to a folder that holds it or the root. `max_entries` limits how many are read.
    A folder is not read again while its entry in `memos` is current.
    """
    first = f"{start.rstrip('/')}/" if start else ""
    early, late, followed = deque([first]), deque[str](), set[str]()
    while waiting := early or late:
        path = waiting.popleft()
        absolute = os.path.join(root, path)
        if max_entries > 0 and (memo := memos.get(path)) and memo.is_current(absolute):
            folder, names = Folder(path, is_unchanged=True, entries=memo.entries), memo.subfolders
            yield folder
        else:
            folder, descriptor = _listed(absolute, path, max(max_entries, 0), follow_links)
            try:
                folder.is_environment = path != first and is_environment(absolute)
                yield folder
                names = [one.name for one in folder.folders if not one.is_symlink()]
                for link in (one.name for one in folder.folders if one.is_symlink()):
                    if _is_new_way(root, absolute, link, followed):
                        late.append(f"{path}{link}/")
            finally:
                if descriptor is not None:
                    os.close(descriptor)
        max_entries -= folder.entries
        for name in names:
            (late if name.startswith(".") else waiting).append(f"{path}{name}/")


def expand_glob(root: Path, pattern: str) -> Iterator[str]:
    """Yield the paths that a shell's pattern matches, which may lie outside the root.

    The walk expands `**`, since `glob` would go round and round a loop of links.
    """
    head, deep, _ = f"/{pattern}/".partition("/**/")
    if not deep:
        names = glob.glob(pattern, root_dir=root)
        yield from (name for name in names if not is_stored(*os.path.split(root / name)))
        return
    rest = pattern[len(head) + 3 :]
    for start in glob.glob(head[1:] or "/", root_dir=root) if head else [""]:
        if start and not rest:
            yield start
        for folder in walk(root, start, follow_links=True):
            folder.folders = [one for one in folder.folders if not one.name.startswith(".")]
            below = rest or ("*/" if pattern.endswith("/") else "*")
            yield from expand_glob(root, glob.escape(folder.path) + below)


def is_environment(folder: str) -> bool:
    """Return whether a folder is a virtualenv, a conda environment or npm's packages."""
    return (
        folder.rstrip("/").endswith("/node_modules")
        or os.access(f"{folder}/pyvenv.cfg", os.F_OK)
        or os.access(f"{folder}/conda-meta", os.F_OK)
    )


def leads_back(root: Path, link: str) -> bool:
    """Return whether a link leads to a folder that holds the link itself, or the root."""
    target = os.path.realpath(link)
    return any(Path(one).resolve().is_relative_to(target) for one in (os.path.dirname(link), root))


def _is_new_way(root: Path, folder: str, name: str, followed: set[str]) -> bool:
    link = os.path.join(os.path.realpath(folder), name)
    is_new = link not in followed
    followed.add(link)
    return is_new and not leads_back(root, link)


def _listed(
    absolute: str, path: str, max_entries: int, follow_links: bool
) -> tuple[Folder, int | None]:
    """Read a folder's entries. The caller closes its descriptor, which speeds up their `stat`."""
    folder, entries, descriptor = Folder(path), [], None
    try:
        folder.status = os.stat(absolute)
        descriptor = os.open(absolute, os.O_RDONLY | os.O_DIRECTORY)
        with os.scandir(descriptor) as listing:
            entries = sorted(islice(listing, max_entries), key=attrgetter("name"))
        _sort_into(folder, absolute, entries, follow_links)
    except OSError as error:
        folder = Folder(path, folder.status, error=error)
    folder.entries, folder.is_whole = len(entries), len(entries) < max_entries
    return folder, descriptor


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


class Patterns:
    """Matches paths as the lines of a .gitignore do, for `--protect` and its like."""

    def __init__(self, patterns: Sequence[str] = ()) -> None:
        self._patterns, self._spec = patterns, GitIgnoreSpec.from_lines(patterns)

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def matches(self, path: str) -> bool:
        """Return whether a relative path matches. A folder does if all that it could hold does."""
        path = f"{path}\0" if path.endswith("/") else path
        if "\n" in path and self._spec.match_file(path.replace("\n", "\r")):
            return True  # to pathspec, no folder's name has a line feed
        return self._spec.match_file(path)

    def covers(self, path: str) -> bool:
        """Return whether a path matches, or lies in a folder that does."""
        folders = (path[: slash.end()] for slash in re.finditer("/", path))
        return any(map(self.matches, (path, *folders)))

    @property
    def starts(self) -> list[str]:
        """List the paths at or below which all matches lie. "" is the whole workspace."""
        found = set()
        for pattern in self._patterns:
            parts = pattern.strip("/").split("/") if "/" in pattern.rstrip("/") else []
            wild = next((n for n, part in enumerate(parts) if _WILDCARD.search(part)), len(parts))
            found.add("/".join(parts[:wild]))
        return sorted(found)


def escaped(name: str) -> str:
    """Return the pattern that matches just this name."""
    return re.sub(r"[*?\[\]\\]| $", r"\\\g<0>", name).replace("\n", "?")


def as_pattern(given: str, root: Path, flag: str) -> str:
    """Turn what a person gave to a flag, which may be a path, into the pattern that is stored."""
    path = Path(os.path.normpath(root / os.path.expanduser(given)))
    if not path.is_relative_to(root):  # it may be reached through a link, as /tmp is on macOS
        path = Path(os.path.realpath(path.parent), path.name)
    if not given.strip() or given.startswith("!"):
        raise UsageError(f"{flag} {given!r}: give the files, such as 'tests/**'.")
    if not path.is_relative_to(root):
        raise UsageError(f"{flag} {given}: that is outside the workspace, {root}.")
    if path == root:
        return "*"
    name = str(path.relative_to(root))
    is_anchored = name != given.rstrip("/")
    if os.path.lexists(path):
        name = escaped(name)
    pattern = f"/{name}" if is_anchored else re.sub("^#", r"\\#", name)
    try:
        is_valid = all(one.include for one in GitIgnoreSpec.from_lines([pattern]).patterns)
    except (ValueError, re.error):
        is_valid = False
    if not is_valid:
        raise UsageError(f"{flag} {given}: that is no file, and no valid pattern.")
    return pattern


def content_digest(path: str, status: os.stat_result) -> bytes:
    """Return the SHA-256 of a file that has this status, from the cache if it is unchanged."""
    if is_recent(status.st_ctime_ns):
        return _sha256(path)
    return _cached(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(maxsize=16_384)
def _cached(path: str, *version: int) -> bytes:
    return _sha256(path)


def _sha256(path: str) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def digests_of(root: Path, paths: Collection[str]) -> dict[str, str]:
    """Return the digest of each path that exists. Links are followed."""
    by_content = len(paths) <= MOST_HASHED
    digests = ((path, _digest(os.path.join(root, path), by_content)) for path in paths)
    return {path: digest for path, digest in digests if digest}


def _digest(path: str, by_content: bool) -> str:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return f"no file: {os.path.realpath(path)}"
        if not by_content or status.st_size > LARGEST_HASHED:
            return f"{status.st_size} bytes at {status.st_mtime_ns}"
        return content_digest(path, status).hex()[:32]
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except OSError:
        return "unreadable"


def grouped(digests: Mapping[str, str]) -> dict[str, str]:
    """Merge the digests by folder if they are too many for the state to hold."""
    if len(digests) <= MOST_HASHED:
        return dict(digests)
    for depth in (2, 1, 0):
        groups = defaultdict[str, list[str]](list)
        for path in sorted(digests):
            folder = "/".join(path.split("/")[:-1][:depth]) or "."
            groups[f"{folder}/"].append(f"{path} {digests[path]}")
        if len(groups) <= MOST_HASHED:
            break
    return {
        k: hashlib.sha256(ascii(lines).encode()).hexdigest()[:32] for k, lines in groups.items()
    }
