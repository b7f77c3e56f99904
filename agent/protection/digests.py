"""Digests of files, which are read again only when they may have changed."""

import hashlib
import os
import stat
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from agent.fs import is_recent
from agent.state.workspace_names import CACHES

MOST_HASHED, LARGEST_HASHED = 1000, 16_000_000  # past either, a size and a time stand in


class Digests:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._known: dict[str, tuple[tuple[int, ...], str]] = {}

    def of(self, paths: Collection[str]) -> dict[str, str]:
        """The digest of each path that exists. Links are followed."""
        by_content = len(paths) <= MOST_HASHED
        digests = ((path, self._digest(path, by_content=by_content)) for path in paths)
        return {path: digest for path, digest in digests if digest}

    def _digest(self, name: str, *, by_content: bool) -> str:
        path = f"{self._root}/{name}" if name[0] != "/" else name
        try:
            status = os.stat(path)  # noqa: PTH116
            if not stat.S_ISREG(status.st_mode):
                return f"no file: {os.path.realpath(path)}"
            if not by_content or status.st_size > LARGEST_HASHED:
                return f"{status.st_size} bytes at {status.st_mtime_ns}"
            version = (status.st_ino, status.st_size, status.st_ctime_ns)
            if (known := self._known.get(name)) and known[0] == version:
                return known[1]
            may_change_unseen = is_recent(status.st_ctime_ns)
            with Path(path).open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()[:32]
        except (FileNotFoundError, NotADirectoryError):
            return ""
        except OSError:
            return "unreadable"
        if not may_change_unseen:
            self._known[name] = version, digest
        return digest


def files_in(root: Path, paths: Iterable[str], left_out: Collection[str]) -> Iterator[str]:
    """Each file, and those in each folder. `left_out` has absolute paths."""
    for path in paths:
        if not (root / path).is_dir():
            yield path
        for folder, folders, names in os.walk(root / path):
            kept = (one for one in folders if one not in (".git", *CACHES))
            folders[:] = [one for one in kept if f"{folder}/{one}" not in left_out]
            relative = os.path.relpath(folder, root)
            yield from (f"{relative}/{name}" for name in names)


def grouped(digests: Mapping[str, str]) -> dict[str, str]:
    """Few enough to keep in the state: of many files, a digest for each folder near the top."""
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
