"""An agent's file history is a chain of packs, which ends at the one that its state names."""

import os
import re
import stat
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from agent.common.errors import UsageError
from agent.common.fs import Disk
from agent.common.text import counted, some_of
from agent.state.model import PACK, AgentState
from agent.store import pack
from agent.store.layout import AgentPaths
from agent.store.pack import BlockAddress, PackIndex, block_digest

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
    "hidden": "--hide covers it",
    "secret": "it holds a secret",
    "credentials": "credentials",
    "damaged": "its stored copy was damaged",
    "special": "a pipe, socket or device",
    "unreadable": "it could not be read",
    "changing": "it was being written",
}
OVER_BUDGET = ("size", "count", "total")
BY_DESIGN = ("git", "env", "hidden")
Stamp = tuple[int, int, int, int]  # the first fields of an Entry


class Entry(NamedTuple):
    """Holds what the history records of one path."""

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
Changes = dict[str, Entry | None]  # None is for a path that is gone
# "unsure" is for a change that came after the last known activity of an interrupted run, "either"
# for one made while another agent was at work too, and "nobody" for a path that is only recorded
# differently.
Author = Literal["agent", "other", "unsure", "either", "undo", "nobody"]


class Step(NamedTuple):
    """Holds the changes of one author in one snapshot."""

    number: int
    author: Author
    task_ids: tuple[str, ...]
    changes: Changes
    back_to: int = 0  # the snapshot that an undo went back to


class BlockSource(NamedTuple):
    """Says where a block that is not stored yet lies in the workspace."""

    path: str
    offset: int
    length: int

    def read(self, digest: str) -> bytes | None:
        """Read the block, or return None if it has changed since it was hashed."""
        with suppress(OSError):
            block = b"".join(read_blocks(self.path, self.length, self.offset))
            return block if block_digest(block) == digest else None
        return None


@dataclass
class Snapshot:
    """Says how the workspace differs from the history."""

    steps: list[Step] = field(default_factory=list)
    sources: dict[str, BlockSource] = field(default_factory=dict)
    touched: Tree = field(default_factory=dict)  # only their times differ


class History:
    def __init__(self, paths: AgentPaths, head: str | None, number: int = 0) -> None:
        """Load the packs, or raise DamagedError. A fork inherits the last snapshot's `number`."""
        self.folder, self.number = paths.file_history, number
        self.is_trimmed = False
        self._clear()
        chain = []
        while head:
            index, places = pack.read_index(self.folder / head)
            chain.append((head, [_step(*fields) for fields in index.steps], places))
            self.is_trimmed |= index.is_trimmed
            head = index.parent
        for name, steps, places in reversed(chain):
            self._add_pack(name, steps, places)

    def _clear(self) -> None:
        self.packs: list[str] = []
        self.steps: list[Step] = []
        self.tree: Tree = {}
        self.places: dict[str, BlockAddress] = {}
        self.stored_files = self.stored_bytes = 0  # of the files in `tree` whose content is stored
        self.size = 0  # of its packs, in bytes
        self.later_changes = 0  # how many its steps hold, after the first snapshot
        self._unsaved: dict[str, BlockSource] = {}

    @property
    def head(self) -> str:
        return self.packs[-1]

    def tree_at(self, number: int) -> Tree:
        tree: Tree = {}
        for step in self.steps:
            if step.number <= number:
                apply_changes(tree, step.changes)
        return tree

    def read(self, entry: Entry) -> Iterator[bytes]:
        for digest in entry.blocks:
            if place := self.places.get(digest):
                yield pack.read_block(self.folder, place, digest)
            elif block := self._unsaved[digest].read(digest):
                yield block
            else:
                raise BlockingIOError(0, "It is being written", self._unsaved[digest].path)

    def why_not_restorable(self, path: str) -> str:
        """Say why the path's content cannot be restored, or return "" if nothing is lost."""
        if not (entry := self.tree.get(path)):
            return ""
        try:
            deque(self.read(entry), maxlen=0)
        except pack.DamagedError:
            return OMISSIONS["damaged"]
        return OMISSIONS.get(entry.omitted, "")

    def assume(self, snapshot: Snapshot) -> None:
        """Apply the snapshot in memory only, to look at what has not been recorded yet."""
        self._unsaved |= snapshot.sources
        self._add_steps(snapshot.steps)

    def save(self, snapshot: Snapshot, disk: Disk, check_stop: Callable[[], None]) -> None:
        """Store a snapshot as a new pack. If this raises, the history is as it was."""

        def blocks() -> Iterator[tuple[str, bytes]]:
            lost = set()
            for digest, source in snapshot.sources.items():
                check_stop()
                if block := source.read(digest):
                    yield digest, pack.compress(block)
                else:
                    lost.add(digest)
            for step in steps if lost else ():
                for path, entry in step.changes.items():
                    if entry and not lost.isdisjoint(entry.blocks):
                        step.changes[path] = Entry(*entry[:3], omitted="changing")

        if steps := snapshot.steps:
            name = _new_name(steps[0].number)
            index = PackIndex(self.head if self.packs else None, steps)
            self._add_pack(name, steps, pack.write_pack(disk, self.folder / name, blocks(), index))
        self.tree |= snapshot.touched

    def rewrite(self, steps: list[Step], disk: Disk, check_stop: Callable[[], None]) -> None:
        """Replace the history with one pack of these steps. The old packs are then `unused`."""
        entries = (entry for step in steps for entry in step.changes.values() if entry)

        def blocks() -> Iterator[tuple[str, bytes]]:
            for digest in dict.fromkeys(digest for entry in entries for digest in entry.blocks):
                check_stop()
                yield digest, pack.read_compressed(self.folder, self.places[digest])

        name = _new_name(self.number)
        index = PackIndex(None, steps, self.is_trimmed or steps[0].number > self.steps[0].number)
        places = pack.write_pack(disk, self.folder / name, blocks(), index)
        self.is_trimmed = index.is_trimmed
        self._clear()
        self._add_pack(name, steps, places)

    def unused(self) -> list[Path]:
        """List the files that a crash, a failed snapshot or a rewrite has left."""
        names = os.listdir(self.folder) if self.folder.is_dir() else []
        ours = (name for name in names if re.fullmatch(rf"{PACK}|\.{PACK}\.\w+\.tmp", name))
        return [self.folder / name for name in sorted(set(ours) - set(self.packs))]

    def remove_unused(self, disk: Disk) -> None:
        """Delete the unused packs, which is safe only once the journal has recorded the head."""
        for path in self.unused():
            disk.remove(path)

    def verify(self) -> None:
        """Raise DamagedError unless every block is as it was stored."""
        for digest, place in self.places.items():
            pack.read_block(self.folder, place, digest)

    def _add_pack(self, name: str, steps: list[Step], places: dict[str, BlockAddress]) -> None:
        self.packs.append(name)
        self.size += os.path.getsize(f"{self.folder}/{name}")
        self.places |= places
        self._add_steps(steps)

    def _add_steps(self, steps: list[Step]) -> None:
        self.steps += steps
        for step in steps:
            old, new = sizes_of(map(self.tree.get, step.changes)), sizes_of(step.changes.values())
            self.stored_files += len(new) - len(old)
            self.stored_bytes += sum(new) - sum(old)
            self.later_changes += len(step.changes) if step.number > self.steps[0].number else 0
            apply_changes(self.tree, step.changes)
            self.number = max(self.number, step.number)


def stored_history(paths: AgentPaths, state: AgentState) -> History:
    """Return the history that the state names. Raise UsageError if there is none."""
    if state.history.head:
        return History(paths, state.history.head, state.history.number)
    cause = "no model has worked for it, and a plan's own commands are not recorded"
    if not state.options.history:
        cause = "it ran with --no-history"
    elif state.connection:
        cause = "none was kept when it last ran"
    raise UsageError(f"Agent {paths.id} has no file history: {cause}.")


def not_covered(tree: Tree, *, everything: bool = False) -> str:
    """Describe what is left out, if anything. .git and .env files count with `everything`."""
    by_cause = defaultdict[str, list[str]](list)
    for path, entry in tree.items():
        if entry.omitted and (everything or entry.omitted not in BY_DESIGN):
            by_cause[entry.omitted].append(f"{path}/" if entry.is_folder else path)
    parts = (
        f"{_named(paths)} ({words})"
        for cause, words in OMISSIONS.items()
        if (paths := by_cause[cause])
    )
    return "; ".join(parts)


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


def apply_changes(tree: Tree, changes: Changes) -> None:
    for path, entry in changes.items():
        if entry:
            tree[path] = entry
        else:
            tree.pop(path, None)


def ancestors(path: str) -> Iterator[str]:
    """Yield the folders that hold the path, from its parent up to the root."""
    while path != ROOT:
        yield (path := path.rpartition("/")[0] or ROOT)


def read_blocks(path: str, size: int, offset: int = 0) -> Iterator[bytes]:
    """Read only `size` bytes, since a log may grow for as long as it is read.

    It neither follows a link nor waits on a pipe that has taken the file's place.
    """
    descriptor, end = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), offset + size
    try:
        while offset < end and (block := os.pread(descriptor, min(BLOCK, end - offset), offset)):
            offset += len(block)
            yield block
    finally:
        os.close(descriptor)


def sizes_of(entries: Iterable[Entry | None]) -> list[int]:
    """List the sizes of those entries that are files whose content is stored."""
    return [entry.size for entry in entries if entry and entry.is_stored_file]


def _step(
    number: int, author: Author, task_ids: list[str], changes: dict[str, Any], back_to: int
) -> Step:
    """Make a step from its fields, as a pack's JSON holds them."""
    entries = {
        path: one and Entry._make((*one[:4], tuple(one[4]), one[5]))
        for path, one in changes.items()
    }
    return Step(number, author, tuple(task_ids), entries, back_to)


def _new_name(number: int) -> str:
    """Name a pack. The random part sets it apart from another copy's in a mirror."""
    return f"{number:08d}-{os.urandom(4).hex()}.pack"


def _named(paths: list[str]) -> str:
    shallowest = sorted(paths, key=lambda path: (path.rstrip("/").count("/"), path))
    if len(paths) <= 5:
        return some_of(shallowest)
    noun = "folder" if paths[0].endswith("/") else "file"
    return f"{counted(len(paths), noun)}, such as {some_of(shallowest[:3])}"
