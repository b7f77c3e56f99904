"""Compare a workspace with its history. Nothing here writes."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress

from agent.file_history.authors import Authors
from agent.file_history.contents import Contents
from agent.file_history.entry import OVER_BUDGET, Author, Entry, Step, Tree, ancestors, is_same
from agent.file_history.history import History, Snapshot, Source
from agent.file_history.presence import Presence
from agent.file_history.scan import Scan, Scanner
from agent.state.clean import Cleaner
from agent.state.options import Options
from agent.store.layout import Home

Changes = dict[str, Entry | None]


class Comparer:
    def __init__(
        self,
        history: History,
        options: Options,
        home: Home,
        cleaner: Cleaner,
        check_stop: Callable[[], None] = lambda: None,
    ) -> None:
        self._history, self._check_stop = history, check_stop
        self._scanner = Scanner(options, home.dir)
        self._contents = Contents(history, options, cleaner, check_stop)
        self._presence = Presence(home, options.root)
        self._outputs = _own_outputs(options.workspace)

    def forget(self) -> None:
        """Have the next snapshot look at every path again."""
        self._scanner.forget()

    def workspace(self, authors: Authors, *, with_new_budgets: bool = False) -> Snapshot:
        """Take a snapshot of the whole workspace."""
        tree, scan = self._history.tree, self._scanner.scan(self._check_stop)
        unseen = tree.keys() - scan.stamps.keys()
        missing = (path for path in unseen if not (tree[path].omitted or tree[path].is_folder))
        self._scanner.add((*missing, *authors.written), scan)
        stamps = {
            path: stamp
            for path in scan.fresh
            if (stamp := scan.stamps.get(path))
            if (old := tree.get(path)) is None
            or old[:4] != stamp
            or (not stamp[3] and old.omitted != scan.unlisted.get(path, ""))  # of a folder
            or (with_new_budgets and old.omitted in ("", *OVER_BUDGET))
        }
        gone = unseen - scan.stamps.keys() - scan.unknown
        entries, sources = self._contents.read(stamps, gone, authors.written)
        for path in scan.unlisted.keys() & stamps.keys():
            entries[path] = Entry(*stamps[path], omitted=scan.unlisted[path])
        return self._snapshot(entries | dict.fromkeys(sorted(gone)), sources, scan, authors)

    def paths(self, paths: Collection[str], authors: Authors) -> Snapshot:
        """Take a snapshot of only these paths and the folders that they are in."""
        tree, scan = self._history.tree, Scan()
        self._scanner.add(paths, scan)
        asked = {one for path in paths for one in (path, *ancestors(path))}
        gone = (asked & tree.keys()) - scan.stamps.keys() - scan.unknown
        entries, sources = self._contents.read(scan.stamps, gone, asked)
        for path in scan.unlisted:
            # A folder that a file tool has made holds nothing else, so it is like the one above.
            above = (tree[one] for one in ancestors(path) if one in tree)
            like = tree.get(path) or (next(above, None) if path in authors.written else None)
            omitted = like.omitted if like and like.is_folder else "unlisted"
            entries[path] = Entry(*scan.stamps[path], omitted=omitted)
        return self._snapshot(entries | dict.fromkeys(gone), sources, Scan(scan.stamps), authors)

    def _snapshot(
        self, changes: Changes, sources: dict[str, Source], now: Scan, authors: Authors
    ) -> Snapshot:
        """Group the changes by author, and set apart the paths whose times alone differ."""
        tree, touched, overlaps = self._history.tree, Tree(), self._presence.overlaps()
        groups = defaultdict[tuple[Author, tuple[str, ...]], Changes](dict)
        for path, new in changes.items():
            old = tree.get(path)
            if old and new and is_same(old, new) and old.omitted == new.omitted:
                touched[path] = new
            elif (
                not tree
                or is_same(old, new)
                or path in self._outputs
                or self._is_due_to_unlisted_folder(path, now, authors)
            ):
                groups["nobody", ()][path] = new
            else:
                groups[authors.of_change(path, now.stamps.get(path), overlaps)][path] = new
        number = self._history.number + 1
        steps = [Step(number, *author, group) for author, group in groups.items()]
        return Snapshot(steps, sources, touched)

    def _is_due_to_unlisted_folder(self, path: str, now: Scan, authors: Authors) -> bool:
        """Whether its folder was not listed before, or is not now."""
        tree = self._history.tree
        if path not in tree:
            folder = next(tree[one] for one in ancestors(path) if one in tree)
            return folder.is_folder and bool(folder.omitted) and path not in authors.written
        if path in now.stamps or not (tree[path].omitted or tree[path].is_folder):
            return False
        return next(one for one in ancestors(path) if one in now.stamps) in now.unlisted


def _own_outputs(workspace: str) -> set[str]:
    """Find the files that this process prints to, such as nohup.out."""
    paths = set()
    for descriptor in (1, 2):
        with suppress(OSError):
            paths.add(os.readlink(f"/proc/self/fd/{descriptor}").removeprefix(f"{workspace}/"))
    return paths
