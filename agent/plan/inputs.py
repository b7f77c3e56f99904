"""Digests of the files that tasks name as their `inputs`."""

import glob
import hashlib
import os
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from agent.tools.workspace import Workspace

MISSING = "missing"
LARGEST_READ = 64_000_000  # a larger file is judged by its size and time


def digest(root: Path, pattern: str, confined: bool = False) -> str:
    """Of a file, of all that is in a folder, or of all that a glob matches.

    What a model names is `confined` to the workspace, as its file tools are.
    """
    workspace = Workspace(root, is_stored_state=lambda _: False)
    if confined and not workspace.can_read(os.path.expanduser(pattern)):
        return MISSING
    whole, found = hashlib.sha256(), False
    for path in sorted(_files(root, pattern)):
        if confined and not workspace.can_read(str(path)):
            continue
        try:
            stat = path.stat()
            content = _content(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        except OSError:
            continue
        whole.update(os.fsencode(os.path.relpath(path, root)) + b"\0" + content)
        found = True
    return whole.hexdigest()[:16] if found else MISSING


def _files(root: Path, pattern: str) -> Iterator[Path]:
    if "\0" in pattern:
        return
    pattern = os.path.expanduser(pattern)
    literal = os.path.lexists(root / pattern)
    names = [pattern] if literal else glob.glob(pattern, root_dir=root, recursive=True)
    for path in (root / name for name in names):
        if os.path.isfile(path):
            yield path
        for parent, folders, files in os.walk(path):
            folders[:] = [name for name in folders if name[0] != "." and name != "__pycache__"]
            inside = (Path(parent, name) for name in files if name[0] != ".")
            yield from filter(os.path.isfile, inside)


@lru_cache(maxsize=4096)  # the members of a sweep share their script
def _content(path: Path, size: int, modified: int, changed: int) -> bytes:
    if size > LARGEST_READ:
        return b"%d %d" % (size, modified)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
