"""Decide what the history drops, for its budget or a secret, and find what it cannot restore."""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import groupby, pairwise

from agent.common.redaction import Redactor
from agent.state.options import Options
from agent.store.pack import DamagedError, read_block
from agent.workspace.history import (
    BY_DESIGN,
    ROOT,
    Entry,
    History,
    Step,
    Tree,
    ancestors,
    apply_changes,
)

MOST_PACKS = 1000
KEPT = 0.75  # of a limit, so that the next snapshot does not reach it again
LEAST_CHANGES = 150_000  # the limit on changes held in memory is never lower
ENTRY_BYTES = 60  # the size of one entry in an index
MOST_MOUNTS = 50  # each one slows the start of every command
# The sandbox has its own rules for the first three, and packages can be installed again.
_NEVER_GUARDED = (*BY_DESIGN, "credentials", "environment", "special")


class Unrestorable:
    """Follows the history to find the person's files that it cannot restore, and guards them."""

    def __init__(self, steps: Iterable[Step]) -> None:
        self.made = set[str]()  # paths that the agent has made, and nobody else has changed since
        self._theirs: Tree = {}  # the other paths whose content is not stored
        self.tree: Tree = {}
        self._guards: tuple[list[str], list[str]] | None = None
        for step in steps:
            self.follow(step)

    def follow(self, step: Step) -> list[str]:
        """Take in a step. Return the person's paths that the agent changed beyond restoring."""
        is_agents = step.author in ("agent", "unsure", "either")
        changed = {path: self._theirs.pop(path) for path in step.changes if path in self._theirs}
        moved = {one[1:3] for path, one in changed.items() if one.size and not step.changes[path]}
        for path, new in sorted(step.changes.items()):  # a folder comes before what it holds
            if not new or step.author == "other":
                self.made.discard(path)
            elif is_agents and path not in changed and new[1:3] not in moved:
                if new.omitted or path not in self.tree:
                    self.made.add(path)
            elif step.author == "nobody" and next(ancestors(path), None) in self.made:
                self.made.add(path)  # its folder had not been listed
            if new and new.omitted and path not in self.made:
                self._theirs[path] = new
            if self._guards and self._may_change_the_guards(path, changed, self._guards[0]):
                self._guards = None
        apply_changes(self.tree, step.changes)
        return [path for path, old in changed.items() if is_agents and _is_lost(old, step, path)]

    def guards(self, options: Options) -> tuple[list[str], list[str]]:
        """Return the paths to make read-only, the largest first, and those that do not fit."""
        if self._guards is None:
            inside = (one for one in options.writable if f"{one}/".startswith(f"{options.root}/"))
            writable = tuple(f"{one}/" for one in inside)
            sizes = {
                path: entry.size
                for path, entry in self._theirs.items()
                if entry.omitted not in _NEVER_GUARDED
                and not f"{options.root}/{path}/".startswith(writable)
            }
            self._guards = self._choose(sizes) if sizes else ([], [])
        return self._guards

    def _may_change_the_guards(self, path: str, changed: Tree, guarded: list[str]) -> bool:
        is_inside = any(one in guarded for one in ancestors(path))
        return is_inside or path in changed or path in self._theirs

    def _choose(self, sizes: dict[str, int]) -> tuple[list[str], list[str]]:
        in_use = {ROOT, *(one for path in self.made for one in ancestors(path))}
        candidates = self._with_whole_folders(sizes, in_use)
        guarded, mounts = list[str](), set[str]()
        for path in sorted(candidates.keys() - in_use, key=lambda one: (-candidates[one], one)):
            # Each folder above it is mounted too, so that it cannot be renamed.
            needed = {path, *ancestors(path)} - mounts - {ROOT}
            if len(mounts) + len(needed) <= MOST_MOUNTS:
                guarded.append(path)
                mounts |= needed
        whole = set(guarded)
        return guarded, sorted(path for path in sizes if whole.isdisjoint((path, *ancestors(path))))

    def _with_whole_folders(self, sizes: dict[str, int], in_use: set[str]) -> dict[str, int]:
        """While there are too many paths, replace those that fill most of a folder by the folder.

        Nothing can be added to such a folder, so one that holds the agent's work is never taken.
        """
        entries = Counter(next(ancestors(path), None) for path in self.tree)
        held: dict[str, dict[str, int]] = {}  # by folder
        for path, size in sizes.items():
            held.setdefault(next(ancestors(path), ROOT), {})[path] = size
        above = {one for folder in held for one in (folder, *ancestors(folder))} - {ROOT}
        mounts = len(sizes) + len(above)
        for folder in sorted(above - in_use, key=lambda one: (-one.count("/"), -entries[one], one)):
            if mounts > MOST_MOUNTS and 2 * len(held.get(folder, ())) > entries[folder]:
                paths = held.pop(folder)
                held.setdefault(next(ancestors(folder)), {})[folder] = sum(paths.values())
                mounts -= len(paths)
        return {path: size for paths in held.values() for path, size in paths.items()}


def is_past_a_limit(history: History, options: Options) -> bool:
    most_bytes, most_changes = _limits(options)
    is_too_long = len(history.packs) > MOST_PACKS or history.later_changes > most_changes
    return is_too_long or history.size > most_bytes


def trimmed(history: History, options: Options, is_needed: Callable[[int], bool]) -> list[Step]:
    """Return the steps that the history is to be rewritten as.

    `is_needed` says whether an undo or a fork may go back to the snapshot with a given number.
    """
    most_bytes, most_changes = _limits(options)
    seen, size, count = set[str](), 0, -len(history.tree)
    steps = _without_drafts(history.steps, is_needed)
    numbers = sorted({step.number for step in steps})
    first = numbers[-1]  # the oldest snapshot that stays
    current: list[Entry | None] = list(history.tree.values())
    for number, entries in [(first, current), *reversed(_replaced(steps))]:
        new = {digest for entry in entries if entry for digest in entry.blocks} - seen
        size += sum(history.places[digest].length for digest in new) + ENTRY_BYTES * len(entries)
        seen |= new
        count += len(entries)
        is_newest_change = first == numbers[-1]
        if not is_newest_change and (size > most_bytes * KEPT or count > most_changes * KEPT):
            break
        first = number
    earlier = Unrestorable(step for step in steps if step.number <= first)
    # What the agent had made by then stays its own, though no longer that of any task.
    own = Step(first, "agent", (), {path: earlier.tree.pop(path) for path in sorted(earlier.made)})
    start = Step(first, "nobody", (), dict(earlier.tree))
    return [start, own, *(step for step in steps if step.number > first)]


def without_secrets(
    history: History, redactor: Redactor, check_stop: Callable[[], None]
) -> list[Step]:
    """Return the history's steps, with no content for each file that holds a secret."""
    overlap = max((len(one.encode(errors="replace")) for one in redactor.secrets), default=1)
    starts, ends, omitted = dict[str, bytes](), dict[str, bytes](), dict[str, str]()
    for digest, place in history.places.items():
        check_stop()
        try:
            block = read_block(history.folder, place, digest)
        except DamagedError:
            block, omitted[digest] = b"", "damaged"
        starts[digest], ends[digest] = block[:overlap], block[-overlap:]
        if redactor.secret_in(block):
            omitted[digest] = "secret"

    def cleaned(entry: Entry | None) -> Entry | None:
        if entry is None:
            return None
        joints = (ends[one] + starts[other] for one, other in pairwise(entry.blocks))
        causes = [omitted[one] for one in entry.blocks if one in omitted]
        if any(map(redactor.secret_in, joints)):
            causes.append("secret")
        return entry._replace(content=(), omitted=causes[0]) if causes else entry

    return [
        step._replace(changes={path: cleaned(entry) for path, entry in step.changes.items()})
        for step in history.steps
    ]


def _limits(options: Options) -> tuple[float, int]:
    """Return the most bytes on disk, and the most changes in memory."""
    return options.history_mb * 1e6, max(LEAST_CHANGES, 5 * options.history_files)


def _without_drafts(steps: list[Step], is_needed: Callable[[int], bool]) -> list[Step]:
    """Drop each version of a path that the same author replaced before any task began."""
    next_author: dict[str, object] = {}
    kept = []
    for step in reversed(steps):
        if is_needed(step.number):
            next_author.clear()
        author = step.author, step.task_ids
        changes = {k: entry for k, entry in step.changes.items() if next_author.get(k) != author}
        next_author |= dict.fromkeys(step.changes, author)
        if changes:
            kept.append(step._replace(changes=changes))
    return kept[::-1]


def _replaced(steps: list[Step]) -> list[tuple[int, list[Entry | None]]]:
    """List each snapshot but the last, with those of its entries that the next replaced."""
    tree: Tree = {}
    found, previous = [], None
    for number, group in groupby(steps, lambda step: step.number):
        changes = {path: entry for step in group for path, entry in step.changes.items()}
        if previous is not None:
            found.append((previous, list(map(tree.get, changes))))
        apply_changes(tree, changes)
        previous = number
    return found


def _is_lost(old: Entry, step: Step, path: str) -> bool:
    """Return whether a step has removed or changed a path's content, and not only its mode."""
    new = step.changes[path]
    return old.omitted != "special" and (new is None or new[1:3] != old[1:3])
