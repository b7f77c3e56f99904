"""Compare a workspace with its history. Nothing here writes."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace

from agent.file_history.authors import Authors
from agent.file_history.contents import Contents
from agent.file_history.entry import OVER_BUDGET, Author, Entry, Step, ancestors, is_same
from agent.file_history.history import History, Snapshot
from agent.file_history.presence import Presence
from agent.file_history.scan import Listing, Scanner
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
        self._history, self._options, self._cleaner = history, options, cleaner
        self._scanner, self._check_stop = Scanner(options, home.dir), check_stop
        self._presence = Presence(home, options.root)

    def workspace(self, authors: Authors, *, with_new_budgets: bool = False) -> Snapshot:
        tree, listing = self._history.tree, self._scanner.scan(self._check_stop)
        unseen = tree.keys() - listing.stamps.keys()
        missing = (path for path in unseen if not (tree[path].omitted or tree[path].is_folder))
        self._scanner.add((*missing, *authors.written), listing)
        stamps = {
            path: stamp
            for path in listing.fresh
            if (stamp := listing.stamps.get(path))
            if (old := tree.get(path)) is None
            or old[:4] != stamp
            or (not stamp[3] and old.omitted != listing.unlisted.get(path, ""))  # of a folder
            or (with_new_budgets and old.omitted in ("", *OVER_BUDGET))
        }
        gone = {path for path in unseen if path not in listing.stamps} - listing.unknown
        snapshot = Snapshot()
        contents = Contents(self._history, self._options, self._cleaner, snapshot.sources)
        changes: Changes = dict(contents.entries(stamps, gone, authors.written, self._check_stop))
        for path in listing.unlisted.keys() & stamps.keys():
            changes[path] = Entry(*stamps[path], omitted=listing.unlisted[path])
        self._add(changes | dict.fromkeys(sorted(gone)), listing, authors, snapshot)
        return snapshot

    def paths(self, paths: Collection[str], authors: Authors) -> Snapshot:
        """A snapshot of only these paths and the folders that they are in."""
        tree, listing, snapshot = self._history.tree, Listing(), Snapshot()
        self._scanner.add(paths, listing)
        asked = {one for path in paths for one in (path, *ancestors(path))}
        gone = (asked & tree.keys()) - listing.stamps.keys() - listing.unknown
        contents = Contents(self._history, self._options, self._cleaner, snapshot.sources)
        changes: Changes = dict(contents.entries(listing.stamps, gone, asked, self._check_stop))
        for path in listing.unlisted:
            # A folder that a file tool has made holds nothing else, so it is like the one above.
            above = (tree[one] for one in ancestors(path) if one in tree)
            like = tree.get(path) or (next(above, None) if path in authors.written else None)
            omitted = like.omitted if like and like.is_folder else "unlisted"
            changes[path] = Entry(*listing.stamps[path], omitted=omitted)
        self._add(changes | dict.fromkeys(gone), Listing(listing.stamps), authors, snapshot)
        return snapshot

    def _add(self, changes: Changes, now: Listing, authors: Authors, snapshot: Snapshot) -> None:
        tree, groups = (
            self._history.tree,
            defaultdict[tuple[Author, tuple[str, ...]], Changes](dict),
        )
        authors = replace(authors, overlaps=self._presence.overlaps())
        outputs = _own_outputs(self._options.workspace)
        for path, new in changes.items():
            old = tree.get(path)
            if old and new and is_same(old, new) and old.omitted == new.omitted:
                snapshot.touched[path] = new
            elif (
                not tree
                or is_same(old, new)
                or path in outputs
                or self._is_due_to_unlisted_folder(path, now, authors)
            ):
                groups["nobody", ()][path] = new
            else:
                groups[authors.of_change(path, now.stamps.get(path))][path] = new
        number = self._history.number + 1
        snapshot.steps += (Step(number, *author, group) for author, group in groups.items())

    def _is_due_to_unlisted_folder(self, path: str, now: Listing, authors: Authors) -> bool:
        """Whether its folder was not listed before, or is not now."""
        tree = self._history.tree
        if path not in tree:
            folder = next(tree[one] for one in ancestors(path) if one in tree)
            return folder.is_folder and bool(folder.omitted) and path not in authors.written
        if path in now.stamps or not (tree[path].omitted or tree[path].is_folder):
            return False
        return next(one for one in ancestors(path) if one in now.stamps) in now.unlisted


def _own_outputs(workspace: str) -> set[str]:
    """The files that this process prints to, such as nohup.out."""
    paths = set()
    for descriptor in (1, 2):
        with suppress(OSError):
            paths.add(os.readlink(f"/proc/self/fd/{descriptor}").removeprefix(f"{workspace}/"))
    return paths
