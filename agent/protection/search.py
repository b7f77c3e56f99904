"""Find the protected files, repositories and .env files of a workspace of any size."""

import os
from collections import deque
from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from agent.protection.patterns import Patterns
from agent.settings import is_env_file
from agent.state.workspace_names import CACHES, is_environment

MOST_ENTRIES = 200_000
PARTLY_SEARCHED = (
    f"The workspace has over {MOST_ENTRIES:,} entries. Protected files, .git folders and .env "
    "files are looked for in the shallowest of them. A --protect pattern that starts with its "
    "folder is always found."
)


@dataclass
class Found:
    """Paths relative to the workspace. That of a protected folder ends in /."""

    protected: set[str] = field(default_factory=set)
    repositories: list[str] = field(default_factory=list)
    env_files: list[str] = field(default_factory=list)
    is_whole: bool = True


def search(
    root: Path, patterns: Patterns, starts: Iterable[str], left_out: Container[str] = ()
) -> Found:
    """At and below each of `starts`. `left_out` has absolute paths."""
    found = Found()
    for start in starts:
        is_folder = (root / start).is_dir()
        name = f"{start}/" if start and is_folder else start
        if start and patterns.matches(name) and os.path.lexists(root / start):
            found.protected.add(name)
        elif is_folder:
            _search_folder(root, name, patterns, left_out, found)
    return found


def _search_folder(
    root: Path, start: str, patterns: Patterns, left_out: Container[str], found: Found
) -> None:
    waiting, room = deque([(start, False)]), MOST_ENTRIES
    while waiting and room > 0:
        folder, is_protected = waiting.popleft()
        entries: list[os.DirEntry[str]] = []
        with suppress(OSError), os.scandir(root / folder) as listing:
            entries = list(islice(listing, room))
        room -= len(entries)
        if folder != start and is_environment(folder[:-1], {one.name for one in entries}):
            continue
        for entry in entries:
            if entry.name in CACHES or entry.path in left_out:
                continue
            is_folder = entry.is_dir(follow_symlinks=False)
            path = f"{folder}{entry.name}{'/' * is_folder}"
            if entry.name == ".git":
                found.repositories.append(path)
                continue
            if matches := bool(patterns) and not is_protected and patterns.matches(path):
                found.protected.add(path)
            if is_folder:
                waiting.append((path, is_protected or matches))
            elif is_env_file(entry.name):
                found.env_files.append(path)
    found.is_whole &= room > 0
