"""Find the protected files, repositories and .env files of a workspace of any size."""

import os
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from agent.protection.patterns import Patterns
from agent.protection.walk import Folder, Memos, leads_back, walk
from agent.settings import is_env_file
from agent.state.workspace_names import CACHES

MOST_ENTRIES = 200_000
PARTLY_SEARCHED = (
    f"The workspace has over {MOST_ENTRIES:,} entries. Protected files, .git folders and .env "
    "files are looked for in the shallowest of them. A --protect pattern that starts with its "
    "folder is always found."
)
_SCRIPTS = tuple(".py .ipynb .sh .jl .R .js .ts .yaml .yml .toml .json .cfg Makefile".split())
_INSTALLED = frozenset("bin lib lib64 include share pkgs envs".split())  # in an environment


@dataclass
class Found:
    """Paths relative to the workspace. That of a protected folder ends in /."""

    root: Path = Path()
    protected: set[str] = field(default_factory=set)
    repositories: list[str] = field(default_factory=list)
    env_files: list[str] = field(default_factory=list)
    stored: list[str] = field(default_factory=list)  # agents' files, or a folder of only those
    links: set[str] = field(default_factory=set)  # inside the protected folders
    scripts: list[str] = field(default_factory=list)  # and settings, in the folders that were read
    is_whole: bool = True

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
    memos: Memos | None = None,
) -> Found:
    """Search at and below each of `starts`. `left_out` has absolute paths.

    `memos` gains the folders in which nothing is found, for the next search to skip.
    """
    found, memos = Found(root), {} if memos is None else memos
    for start in starts:
        is_folder = (root / start).is_dir()
        name = f"{start}/" if start and is_folder else start
        if start and patterns.matches(name) and os.path.lexists(root / start):
            found.protected.add(name)
        if is_folder:
            _search_folder(name, patterns, left_out, memos, found)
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
    start: str, patterns: Patterns, left_out: Container[str], memos: Memos, found: Found
) -> None:
    root, follow = found.root, bool(patterns)
    inside = {start} & found.protected  # the protected folders, and those below them
    for folder in walk(root, start, follow_links=follow, most=MOST_ENTRIES, memos=memos):
        if folder.is_unchanged:
            continue
        found.is_whole &= folder.is_whole
        has_names = _note_names(folder, found)
        if folder.path.endswith("node_modules/") and folder.is_environment:
            folder.folders = []
        elif folder.is_environment:  # as after `python -m venv .`, it may be a project too
            folder.folders = [one for one in folder.folders if one.name not in _INSTALLED]
        _prune(root, folder, left_out)
        has_match = bool(patterns) and _match(folder, patterns, inside, found)
        memos[folder.path] = None if has_names or has_match else folder.memo({})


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
    found.scripts += (folder.path + one.name for one in folder.files if one.name.endswith(_SCRIPTS))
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
