"""What is recorded of one path, and of one group of changes."""

import os
import stat
from collections.abc import Iterator
from typing import BinaryIO, Literal, NamedTuple

BLOCK = 256_000  # bytes. An append, or a change in place, stores only the blocks that it touches
ROOT = "."

# Why a file's content, or a folder's list, is not stored.
OMISSIONS = {
    "size": "over --history-file-mb",
    "count": "past --history-files",
    "total": "past half of --history-mb",
    "unlisted": "too many entries to list",
    "environment": "installed packages",
    "git": "a .git folder",
    "env": "a .env file",
    "secret": "it holds a secret",
    "credentials": "credentials",
    "damaged": "its stored copy was damaged",
    "special": "a pipe, socket or device",
    "unreadable": "it could not be read",
    "changing": "it was being written",
}
OVER_BUDGET = ("size", "count", "total")
BY_DESIGN = ("git", "env")

Stamp = tuple[int, int, int, int]  # the first fields of an Entry


class Entry(NamedTuple):
    mode: int  # with the file's type
    size: int = 0
    mtime: int = 0
    ctime: int = 0  # 0 if the file must be read again to know that it has not changed
    content: tuple[str, ...] = ()  # the digests of a file's blocks, or a link's target
    omitted: str = ""

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.mode)

    @property
    def is_stored_file(self) -> bool:
        return stat.S_ISREG(self.mode) and not self.omitted

    @property
    def blocks(self) -> tuple[str, ...]:
        return self.content if self.is_stored_file else ()


Tree = dict[str, Entry]  # by path, relative to the workspace
# "unsure" is for a change that came after the last known activity of an interrupted run, "either"
# for one made while another agent was at work too, and "nobody" for a path that is only recorded
# differently.
Author = Literal["agent", "other", "unsure", "either", "undo", "nobody"]


class Step(NamedTuple):
    """The changes of one author in one snapshot."""

    number: int
    author: Author
    task_ids: tuple[str, ...]
    changes: dict[str, Entry | None]
    back_to: int = 0  # the snapshot that an undo went back to


def is_same(one: Entry | None, other: Entry | None) -> bool:
    if one is None or other is None:
        return one is other
    if one.omitted or other.omitted:
        return one[:3] == other[:3]
    return (one.mode, one.content) == (other.mode, other.content)


def stamp_of(status: os.stat_result) -> Stamp:
    if stat.S_ISDIR(status.st_mode):
        return status.st_mode, 0, 0, 0
    return status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def apply_changes(tree: Tree, changes: dict[str, Entry | None]) -> None:
    for path, entry in changes.items():
        if entry:
            tree[path] = entry
        else:
            tree.pop(path, None)


def ancestors(path: str) -> Iterator[str]:
    """Yield the folders that hold the path, from its parent up to the root."""
    while path != ROOT:
        yield (path := path.rpartition("/")[0] or ROOT)


def open_file(path: str) -> BinaryIO:
    """Open a file, without following a link or waiting on a pipe that has taken its place."""
    return os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")


def read_blocks(path: str, size: int) -> Iterator[bytes]:
    """Read the first `size` bytes only, since a log may grow for as long as it is read."""
    with open_file(path) as file:
        while size > 0 and (block := file.read(min(BLOCK, size))):
            size -= len(block)
            yield block
