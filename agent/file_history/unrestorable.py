"""The person's files that the history cannot restore, and which paths a sandbox should guard."""

from collections import Counter
from collections.abc import Iterable

from agent.file_history.entry import BY_DESIGN, ROOT, Entry, Step, Tree, ancestors, apply_changes
from agent.state.options import Options

MOST_MOUNTS = 50  # each one slows the start of every command
# The sandbox has its own rules for the first three, and packages can be installed again.
_NEVER_GUARDED = (*BY_DESIGN, "credentials", "environment", "special")


class Unrestorable:
    """It follows the history step by step, to tell the agent's own files from the person's."""

    def __init__(self, steps: Iterable[Step]) -> None:
        self.made = set[str]()  # paths that the agent has made, and nobody else has changed since
        self._theirs: Tree = {}  # the other paths whose content is not stored
        self.tree: Tree = {}
        self._guards: tuple[list[str], list[str]] | None = None
        for step in steps:
            self.follow(step)

    def follow(self, step: Step) -> list[str]:
        """Take in a step. Returns the person's paths that the agent changed beyond restoring."""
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
        """While the paths are too many, put a folder in the place of those that are most of it.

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


def _is_lost(old: Entry, step: Step, path: str) -> bool:
    """Whether a step has removed or changed a path's content, and not only its mode."""
    new = step.changes[path]
    return old.omitted != "special" and (new is None or new[1:3] != old[1:3])
