"""Digests of files, which are read again only when they may have changed."""

import hashlib
import os
import stat
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import lru_cache
from pathlib import Path

from agent.fs import is_recent

MOST_HASHED = 1000  # files; past this, or the next, a size and a time stand in
LARGEST_HASHED = 16_000_000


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
    """Make the digests few enough for the state: of many, one for each folder near the top."""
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
