"""Digests of the files that tasks name as their `inputs`."""

import glob
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from agent.protection.digests import content_digest
from agent.protection.walk import walk
from agent.store.ownership import is_stored
from agent.tools.workspace import Workspace

MISSING = "missing-missing"
LARGEST_READ = 64_000_000  # a larger file is judged by its size and time


def digest(root: Path, pattern: str, confined: bool = False) -> str:
    """Return the digest of a file, of all that is in a folder, or of all that a glob matches.

    Its second half is of the files in linked subfolders. What a model names is `confined` to the
    workspace, as its file tools are.
    """
    workspace = Workspace(root)
    if confined and not workspace.can_read(os.path.expanduser(pattern)):
        return MISSING
    files = _files(root, pattern)
    found = sorted(one for one in files if not confined or workspace.can_read(str(one[0])))
    direct = _digest_of(root, [path for path, is_linked in found if not is_linked])
    linked = _digest_of(root, [path for path, is_linked in found if is_linked])
    return f"{direct}-{linked}"


def is_same(stored: str, now: str) -> bool:
    """Compare two digests. Formats 1 and 2 stored only the first half."""
    return stored in (now, now.partition("-")[0])


def _digest_of(root: Path, files: list[Path]) -> str:
    whole, found = hashlib.sha256(), False
    for path in files:
        try:
            status = path.stat()
            if status.st_size > LARGEST_READ:
                content = b"%d %d" % (status.st_size, status.st_mtime_ns)
            else:
                content = content_digest(str(path), status)
        except OSError:
            continue
        whole.update(os.fsencode(os.path.relpath(path, root)) + b"\0" + content)
        found = True
    return whole.hexdigest()[:16] if found else "missing"


def _files(root: Path, pattern: str) -> Iterator[tuple[Path, bool]]:
    """Yield each file, and whether a link inside a matching folder leads to it."""
    if "\0" in pattern:
        return
    pattern = os.path.expanduser(pattern)
    for name in [pattern] if os.path.lexists(root / pattern) else _matches(root, pattern):
        if os.path.isfile(root / name):
            yield root / name, False
            continue
        linked = set[str]()
        for folder in walk(root, name, follow_links=True):
            is_linked = folder.path in linked
            visible = (one for one in folder.folders if not one.name.startswith("."))
            folder.folders = [one for one in visible if one.name != "__pycache__"]
            below = (one for one in folder.folders if is_linked or one.is_symlink())
            linked.update(f"{folder.path}{one.name}/" for one in below)
            inside = (root / folder.path / one.name for one in folder.files if one.name[0] != ".")
            yield from ((path, is_linked) for path in inside if os.path.isfile(path))


def _matches(root: Path, pattern: str) -> Iterator[str]:
    """Expand a glob. The walk expands `**`, since `glob` goes round and round a loop of links."""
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
            yield from _matches(root, glob.escape(folder.path) + below)
