"""Find the protected files, repositories and .env files of a workspace of any size."""

import os
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from agent.fs import is_recent
from agent.protection.patterns import Patterns
from agent.protection.walk import Folder, leads_back, walk
from agent.settings import is_env_file
from agent.state.workspace_names import CACHES

MOST_ENTRIES = 200_000
PARTLY_SEARCHED = (
    f"The workspace has over {MOST_ENTRIES:,} entries. Protected files, .git folders and .env "
    "files are looked for in the shallowest of them. A --protect pattern that starts with its "
    "folder is always found."
)


@dataclass
class Found:
    """Paths relative to the workspace. That of a protected folder ends in /."""

    root: Path = Path()
    protected: set[str] = field(default_factory=set)
    repositories: list[str] = field(default_factory=list)
    env_files: list[str] = field(default_factory=list)
    stored: list[str] = field(default_factory=list)  # agents' files, or a folder of only those
    links: set[str] = field(default_factory=set)  # inside the protected folders
    is_whole: bool = True
    # The folders that held none of these: when each last changed, its subfolders and its size.
    plain: dict[str, tuple[int, list[str], int]] = field(default_factory=dict)

    @cached_property
    def link_targets(self) -> set[str]:
        """The absolute paths of what is protected by way of a link."""
        paths = (str(self.root / name) for name in self.protected | self.links)
        linked = (path for path in paths if os.path.realpath(path) != path)
        return {os.path.realpath(path) for path in linked if not leads_back(self.root, path)}


def search(
    root: Path,
    patterns: Patterns,
    starts: Iterable[str],
    left_out: Container[str] = (),
    earlier: Found | None = None,
) -> Found:
    """Search at and below each of `starts`. `left_out` has absolute paths.

    A folder in which the `earlier` search found nothing is read again only if it has changed.
    """
    found = Found(root, plain=earlier.plain if earlier else {})
    for start in starts:
        is_folder = (root / start).is_dir()
        name = f"{start}/" if start and is_folder else start
        if start and patterns.matches(name) and os.path.lexists(root / start):
            found.protected.add(name)
        if is_folder:
            _search_folder(root, name, patterns, left_out, found)
    return found


def files_in(root: Path, paths: Iterable[str], left_out: Container[str]) -> Iterator[str]:
    """Yield each file, and those in each folder, however many. `left_out` has absolute paths."""
    for path in paths:
        if not (root / path).is_dir():
            yield path
        elif not leads_back(root, str(root / path)):
            for folder in walk(root, path, follow_links=True):
                _prune(root, folder, left_out)
                yield from (folder.path + entry.name for entry in folder.files)


def _search_folder(
    root: Path, start: str, patterns: Patterns, left_out: Container[str], found: Found
) -> None:
    inside = {start} & found.protected  # the protected folders, and those below them
    settled: dict[str, int] = {}  # the ctime of each folder whose next change would show in it

    def known(path: str) -> tuple[list[str], int] | None:
        with suppress(OSError):
            if not is_recent(changed := os.stat(f"{root}/{path}").st_ctime_ns):
                settled[path] = changed
            if (plain := found.plain.get(path)) and plain[0] == changed:
                return plain[1:]
        return None

    for folder in walk(root, start, follow_links=bool(patterns), most=MOST_ENTRIES, known=known):
        found.is_whole &= folder.is_whole
        if folder.is_environment:
            folder.folders.clear()
            continue
        count, has_names = len(folder.files) + len(folder.folders), _note_names(folder, found)
        _prune(root, folder, left_out)
        has_match = bool(patterns) and _match(folder, patterns, inside, found)
        has_links = any(entry.is_symlink() for entry in folder.folders)
        is_plain = folder.is_whole and not (folder.error or has_names or has_match or has_links)
        if is_plain and folder.path in settled:
            names = [entry.name for entry in folder.folders]
            found.plain[folder.path] = settled[folder.path], names, count


def _note_names(folder: Folder, found: Found) -> bool:
    """Note a folder's agents, repository and .env files, and return whether it has any."""
    if folder.path and folder.stored and not (folder.files or folder.folders):
        found.stored.append(folder.path)
    else:
        found.stored += (folder.path + name for name in folder.stored)
    if has_git := any(entry.name == ".git" for entry in (*folder.folders, *folder.files)):
        found.repositories.append(f"{folder.path}.git")
    env_files = [folder.path + entry.name for entry in folder.files if is_env_file(entry.name)]
    found.env_files += env_files
    return bool(folder.stored or has_git or env_files)


def _match(folder: Folder, patterns: Patterns, inside: set[str], found: Found) -> bool:
    """Note a folder's protected entries, and return whether it is protected or has any."""
    has_match = is_inside = folder.path in inside
    for entries, ending in ((folder.files, ""), (folder.folders, "/")):
        for entry in entries:
            path = folder.path + entry.name + ending
            if is_inside and entry.is_symlink():
                found.links.add(path)
            elif not is_inside and patterns.matches(path):
                found.protected.add(path)
                has_match = True
            if ending and (is_inside or path in found.protected):
                inside.add(path)
    return has_match


def _prune(root: Path, folder: Folder, left_out: Container[str]) -> None:
    folder.folders = [
        entry
        for entry in folder.folders
        if entry.name not in (".git", *CACHES)
        and os.path.join(root, folder.path + entry.name) not in left_out
    ]
