"""Compare a workspace with its history. Nothing here writes."""

import os
import stat
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from agent.common.fs import is_recent
from agent.common.redaction import Redactor
from agent.common.settings import is_env_file, workspace_secrets
from agent.state.options import Options
from agent.store.layout import CREDENTIALS, AgentPaths
from agent.store.pack import block_digest
from agent.workspace.authors import Authors, Presence
from agent.workspace.history import (
    BLOCK,
    OVER_BUDGET,
    ROOT,
    Author,
    BlockSource,
    Changes,
    Entry,
    History,
    Snapshot,
    Stamp,
    Step,
    Tree,
    ancestors,
    is_same,
    read_blocks,
    sizes_of,
    stamp_of,
)
from agent.workspace.protection import state_folder
from agent.workspace.walk import Folder, Memo, Patterns, escaped, walk

LEAST_LISTED = 60_000  # entries; or twice --history-files
# Of --history-mb, what the files as they are now may take. The rest is for earlier versions.
SHARE = 0.5
SHARE_WITH_WANTED = 0.75  # for a path that a file tool writes


@dataclass
class _Scan:
    """Holds what a look at the workspace, or at some of its paths, has found."""

    stamps: dict[str, Stamp] = field(default_factory=dict)
    unlisted: dict[str, str] = field(default_factory=dict)  # folders, each with the omission
    unknown: set[str] = field(default_factory=set)  # paths that may or may not be there
    fresh: list[str] = field(default_factory=list)  # paths that the last scan may not have had
    may_have_env_file: bool = True  # at the top


class _Seen(NamedTuple):
    """Holds what a scan has found in one folder."""

    stamps: dict[str, Stamp]  # its own too
    omission: str
    memo: Memo | None


class _WorkspaceScanner:
    """Lists a workspace, the shallowest entries first, up to a limit.

    Each command takes two scans, so a folder is listed again only if it or its files have changed.
    """

    def __init__(self, options: Options, dir: Path) -> None:
        self._root, self.seen = options.root, dict[str, _Seen]()
        targets = (os.path.relpath(one, options.root) for one in options.hidden_targets)
        self.hidden = Patterns((*options.hide, *(f"/{escaped(one)}" for one in targets)))
        self._max_entries = max(2 * options.history_files, LEAST_LISTED)
        places = (str(dir), options.mirror or "", os.path.realpath(state_folder()))
        self._own = {place.removeprefix(f"{options.workspace}/") for place in places}

    def scan(self, check_stop: Callable[[], None]) -> _Scan:
        """List the workspace. Raise OSError if it is gone, which must not pass for empty."""
        scan, seen = _Scan(), dict[str, _Seen]()
        scan.stamps[ROOT] = stamp_of(os.stat(self._root))
        memos = {path: one.memo for path, one in self.seen.items()}
        for folder in walk(self._root, max_entries=self._max_entries, memos=memos):
            check_stop()
            name = folder.path[:-1] or ROOT
            if folder.is_unchanged:
                found = self.seen[folder.path]
            else:
                found = self._read(folder)
                scan.fresh += (name, *found.stamps)
            seen[folder.path] = found
            scan.stamps |= found.stamps
            if found.omission:
                scan.unlisted[name] = found.omission
        self.seen = seen
        scan.may_have_env_file = ROOT in scan.unlisted or any(map(is_env_file, seen[""].stamps))
        return scan

    def add(self, paths: Iterable[str], scan: _Scan) -> None:
        """Add these paths to the scan one by one, if their folders have not been listed."""
        missing = [path for path in paths if path not in scan.stamps]
        wanted = {one for path in missing for one in (path, *ancestors(path))}
        for path in sorted(wanted - scan.stamps.keys(), key=lambda one: (one != ROOT, one)):
            folder = next(ancestors(path), None)
            if folder in scan.unknown:
                scan.unknown.add(path)
            elif folder is None or folder in scan.unlisted:
                try:
                    scan.stamps[path] = stamp_of(os.lstat(f"{self._root}/{path}"))
                except (FileNotFoundError, NotADirectoryError):
                    continue
                except OSError:
                    scan.unknown.add(path)
                else:
                    scan.fresh.append(path)
                    if stat.S_ISDIR(scan.stamps[path][0]):
                        scan.unlisted[path] = scan.unlisted.get(folder or "", "unlisted")

    def _read(self, folder: Folder) -> _Seen:
        """Stamp a folder's entries, and keep the walk out of those that are not recorded."""
        stamps = {folder.path[:-1] or ROOT: stamp_of(folder.status)} if folder.status else {}
        omission, ctimes = "", {}
        if (is_git := f"/{folder.path}".endswith("/.git/")) or folder.is_environment:
            omission, folder.files, folder.folders = "git" if is_git else "environment", [], []
        elif folder.path and self.hidden and self.hidden.matches(folder.path):
            omission, folder.files, folder.folders = "hidden", [], []
        elif folder.error or not folder.is_whole:
            omission = "unreadable" if folder.error else "unlisted"
        folder.folders = [one for one in folder.folders if folder.path + one.name not in self._own]
        for entry in (*folder.folders, *folder.files):
            try:
                status = entry.stat(follow_symlinks=False)
            except FileNotFoundError:
                continue
            except OSError:
                omission = "unreadable"
                continue
            stamps[folder.path + entry.name] = stamp_of(status)
            if not stat.S_ISDIR(status.st_mode):
                ctimes[entry.name] = status.st_ctime_ns
        return _Seen(stamps, omission, None if omission == "unreadable" else folder.memo(ctimes))


class Comparer:
    """Takes snapshots: what has changed, who changed it, and which contents fit the budgets."""

    def __init__(
        self,
        history: History,
        options: Options,
        paths: AgentPaths,
        redactor: Redactor,
        check_stop: Callable[[], None] = lambda: None,
    ) -> None:
        self._history, self._options, self._redactor = history, options, redactor
        self._check_stop, user_home = check_stop, os.path.realpath(os.path.expanduser("~"))
        self._credentials = tuple(f"{user_home}/{name}/" for name in CREDENTIALS)
        self._scanner = _WorkspaceScanner(options, paths.dir)
        self._presence = Presence(paths, options.root)
        self._outputs = _own_outputs(options.workspace)

    def forget(self) -> None:
        """Have the next snapshot look at every path again."""
        self._scanner.seen = {}

    def workspace(self, authors: Authors, *, with_new_budgets: bool = False) -> Snapshot:
        """Take a snapshot of the whole workspace."""
        tree, scan = self._history.tree, self._scanner.scan(self._check_stop)
        if scan.may_have_env_file:
            self._learn_secrets()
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
            or (with_new_budgets and old.omitted in ("", "hidden", *OVER_BUDGET))
        }
        gone = unseen - scan.stamps.keys() - scan.unknown
        entries, sources = self._entries(stamps, gone, authors.written)
        for path in scan.unlisted.keys() & stamps.keys():
            entries[path] = Entry(*stamps[path], omitted=scan.unlisted[path])
        return self._snapshot(entries | dict.fromkeys(sorted(gone)), sources, scan, authors)

    def paths(self, paths: Collection[str], authors: Authors) -> Snapshot:
        """Take a snapshot of only these paths and the folders that they are in."""
        tree, scan = self._history.tree, _Scan()
        self._learn_secrets()
        self._scanner.add(paths, scan)
        asked = {one for path in paths for one in (path, *ancestors(path))}
        gone = (asked & tree.keys()) - scan.stamps.keys() - scan.unknown
        entries, sources = self._entries(scan.stamps, gone, asked)
        for path in scan.unlisted:
            # A folder that a file tool has made holds nothing else, so it is like the one above.
            above = (tree[one] for one in ancestors(path) if one in tree)
            like = tree.get(path) or (next(above, None) if path in authors.written else None)
            omitted = like.omitted if like and like.is_folder else "unlisted"
            entries[path] = Entry(*scan.stamps[path], omitted=omitted)
        return self._snapshot(entries | dict.fromkeys(gone), sources, _Scan(scan.stamps), authors)

    def _learn_secrets(self) -> None:
        """Learn the secrets of the .env files, since a command may just have written one."""
        self._redactor.learn_all(workspace_secrets(self._options.root))

    def _snapshot(
        self, changes: Changes, sources: dict[str, BlockSource], now: _Scan, authors: Authors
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

    def _is_due_to_unlisted_folder(self, path: str, now: _Scan, authors: Authors) -> bool:
        """Return whether a path only seems new or gone, because a scan did not list its folder."""
        tree = self._history.tree
        if path not in tree:
            folder = next(tree[one] for one in ancestors(path) if one in tree)
            return folder.is_folder and bool(folder.omitted) and path not in authors.written
        if path in now.stamps or not (tree[path].omitted or tree[path].is_folder):
            return False
        return next(one for one in ancestors(path) if one in now.stamps) in now.unlisted

    def _entries(
        self, stamps: dict[str, Stamp], gone: Iterable[str], wanted: Container[str]
    ) -> tuple[Tree, dict[str, BlockSource]]:
        """Return each path's entry, and where the blocks that the history lacks are.

        `wanted` paths come first, and are not held to the budget for the number of files.
        """
        sources: dict[str, BlockSource] = {}
        entries = {path: self._unread(path, stamp) for path, stamp in stamps.items()}
        files = [path for path, entry in entries.items() if entry.is_stored_file]
        tree, most_bytes = self._history.tree, self._options.history_mb * 1e6
        replaced = sizes_of(map(tree.get, (*stamps, *gone)))
        stored_files = self._history.stored_files - len(replaced)
        most_files = max(self._options.history_files - stored_files, 0)
        stored_bytes = self._history.stored_bytes - sum(replaced)

        def rank(path: str) -> int:
            return 0 if path in wanted else 1 if path in tree and tree[path].is_stored_file else 2

        files.sort(key=rank)  # stable, so the shallowest still come first
        surplus = {path for path in files[most_files:] if path not in wanted}
        for path in sorted(files, key=lambda path: (rank(path), entries[path].size)):
            entry, share = entries[path], SHARE_WITH_WANTED if path in wanted else SHARE
            if path in surplus or stored_bytes + entry.size > most_bytes * share:
                entries[path] = entry._replace(omitted="count" if path in surplus else "total")
            else:
                entries[path] = self._read(path, entry, sources)
                stored_bytes += entry.size if entries[path].is_stored_file else 0
        return entries, sources

    def _unread(self, path: str, stamp: Stamp) -> Entry:
        entry, name = Entry(*stamp), path.rpartition("/")[2]
        if entry.is_folder:
            return entry
        if name == ".git" or is_env_file(name):
            return entry._replace(omitted="git" if name == ".git" else "env")
        if f"{self._options.workspace}/{path}/".startswith(self._credentials):
            return entry._replace(omitted="credentials")
        if entry.is_link:
            try:
                return entry._replace(content=(os.readlink(f"{self._options.workspace}/{path}"),))
            except OSError:
                return Entry(*stamp[:3], omitted="changing")
        if self._scanner.hidden and self._scanner.hidden.covers(path):
            return entry._replace(omitted="hidden")
        if not stat.S_ISREG(entry.mode):
            return entry._replace(omitted="special")
        is_large = entry.size > self._options.history_file_mb * 1e6
        return entry._replace(omitted="size") if is_large else entry

    def _read(self, path: str, entry: Entry, sources: dict[str, BlockSource]) -> Entry:
        old, absolute = self._history.tree.get(path), f"{self._options.workspace}/{path}"
        if old and old[:4] == entry[:4] and (old.is_stored_file or old.omitted == "secret"):
            return old
        entry = entry._replace(ctime=0) if is_recent(entry.ctime) else entry
        blocks: list[tuple[str, BlockSource]] = []
        overlap, tail = 4 * max(map(len, self._redactor.secrets), default=1), b""
        try:
            for block in read_blocks(absolute, entry.size):
                self._check_stop()
                if self._redactor.secrets and self._redactor.secret_in(tail + block):
                    return entry._replace(omitted="secret")
                tail = block[-overlap:]
                blocks.append(
                    (block_digest(block), BlockSource(absolute, len(blocks) * BLOCK, len(block)))
                )
        except OSError:
            if old and old.is_stored_file and old[1:3] == entry[1:3]:  # only its mode has changed
                return entry._replace(content=old.content)
            return Entry(*entry[:3], omitted="unreadable")
        if sum(source.length for _, source in blocks) != entry.size:
            return Entry(*entry[:3], omitted="changing")
        sources.update(one for one in blocks if one[0] not in self._history.places)
        return entry._replace(content=tuple(digest for digest, _ in blocks))


def _own_outputs(workspace: str) -> set[str]:
    """Find the files that this process prints to, such as nohup.out."""
    paths = set()
    for descriptor in (1, 2):
        with suppress(OSError):
            paths.add(os.readlink(f"/proc/self/fd/{descriptor}").removeprefix(f"{workspace}/"))
    return paths
