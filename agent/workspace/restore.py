"""Plan an undo, and write recorded files into a folder.

Writing them a second time finishes what a crash has cut off.
"""

import errno
import os
import re
import stat
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agent.common.errors import UsageError
from agent.common.fs import Disk, draft_name
from agent.common.text import some_of
from agent.state.model import AgentState
from agent.store.layout import AgentPaths
from agent.store.pack import DamagedError, block_digest
from agent.workspace.diff import Edit, edits_since
from agent.workspace.history import (
    OMISSIONS,
    OVER_BUDGET,
    ROOT,
    Entry,
    History,
    Tree,
    ancestors,
    is_same,
    not_covered,
    read_blocks,
    stamp_of,
    stored_history,
)

CHANGED_SINCE = "somebody else has changed it since"
_TRANSIENT_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EIO)
_DRAFT = re.compile(r"\.(.+)\.[0-9a-f]{8}\.tmp", re.DOTALL)


@dataclass
class UndoPlan:
    """Says what an undo is to write and remove, and what it must leave alone."""

    wanted: dict[str, Entry | None] = field(default_factory=dict)  # None is for a removal
    left: dict[str, str] = field(default_factory=dict)  # each with the cause
    task_ids: set[str] = field(default_factory=set)  # whose work it takes back


@dataclass
class Restorer:
    history: History
    disk: Disk
    root: Path
    # What may be overwritten at a path. Anything else there is somebody's unrecorded work.
    replaceable: Callable[[str], Iterable[Entry]] = lambda _: ()
    keep_times: bool = False
    left: dict[str, str] = field(default_factory=dict)  # each with the cause
    replaced: set[str] = field(default_factory=set)  # or removed

    def restore(self, wanted: Mapping[str, Entry | None]) -> None:
        """Give each path its entry, or remove it if that is None."""
        paths = sorted(wanted.keys() - {ROOT})
        folders = sorted({one for path in paths for one in ancestors(path)}, key=len)
        modes = {path: one.mode for path, one in wanted.items() if one and one.is_folder}
        for folder in folders:
            with suppress(OSError):  # what it holds is then left, with the cause
                if self._is_folder(folder) and (mode := self._make_writable(folder, wanted)):
                    modes.setdefault(folder, mode)
        for path in reversed(paths):
            with self._or_leave(path):
                self._clear(path, wanted[path])
        for path in paths:
            if (entry := wanted[path]) and path not in self.left:
                with self._or_leave(path):
                    self._put(path, entry)
        for folder in filter(self._is_folder, folders):
            self.disk.sync_folder(self.root / folder)
        for folder in sorted(
            modes.keys() - self.left.keys(), key=lambda one: (one == ROOT, -len(one))
        ):
            with self._or_leave(folder):
                if self._is_folder(folder):
                    os.chmod(self.root / folder, stat.S_IMODE(modes[folder]))

    def move_in(self, source: Path, files: Mapping[str, Entry]) -> None:
        """Move in files whose content is not stored. Those on another filesystem are left."""
        for path, entry in files.items():
            old, new = source / path, self.root / path
            if os.path.lexists(new) or not os.path.lexists(old):  # it was done before a crash
                continue
            with self._or_leave(path):
                if old.resolve() != old or stamp_of(old.lstat())[:3] != entry[:3]:
                    self.left[path] = CHANGED_SINCE
                    continue
                self.disk.move(old, new)

    def _make_writable(self, folder: str, wanted: Mapping[str, Entry | None]) -> int | None:
        """Open a folder for writing, and remove a crash's drafts. Return a mode to restore."""
        path, recorded = self.root / folder, self.history.tree.get(folder)
        mode = path.stat().st_mode
        if ~mode & stat.S_IRWXU:
            path.chmod(mode | stat.S_IRWXU)
        prefix = "" if folder == ROOT else f"{folder}/"
        for draft in filter(None, map(_DRAFT.fullmatch, os.listdir(path))):
            is_ours = any(draft_name(one.removeprefix(prefix)) == draft[1] for one in wanted)
            if is_ours and prefix + draft[0] not in self.history.tree:
                self.disk.remove(path / draft[0])
        if recorded and recorded.mode | stat.S_IRWXU == mode:  # a crash has left it writable
            mode = recorded.mode
        return mode if ~mode & stat.S_IRWXU else None

    def _clear(self, path: str, wanted: Entry | None) -> None:
        """Remove what is there, unless `_put` can take its place in one step."""
        file = self.root / path
        if not (self._is_folder(next(ancestors(path))) and os.path.lexists(file)):
            return
        found = Entry(*stamp_of(file.lstat()))
        if wanted and _holds(file, found, wanted):
            return
        if not any(_holds(file, found, one) for one in self.replaceable(path)):
            self.left[path] = CHANGED_SINCE
            return
        self.replaced.add(path)
        if found.is_folder:
            file.rmdir()
        elif not (wanted and wanted.is_stored_file and found.is_stored_file):
            self.disk.remove(file)

    def _put(self, path: str, entry: Entry) -> None:
        file = self.root / path
        for folder in reversed(list(ancestors(path))):
            if not self._is_folder(folder):
                (self.root / folder).mkdir()
        found = Entry(*stamp_of(file.lstat())) if os.path.lexists(file) else None
        if entry.is_folder:
            file.mkdir(exist_ok=True)
        elif entry.is_link:
            if not found:
                file.symlink_to(entry.content[0])
        else:
            if not (found and _holds(file, found, entry)):
                like = file if found and _can_copy_attributes(file) else None
                self.disk.replace(file, self.history.read(entry), like=like)
            file.chmod(stat.S_IMODE(entry.mode))
            if self.keep_times:
                os.utime(file, ns=(entry.mtime, entry.mtime))

    def _is_folder(self, path: str) -> bool:
        """Return whether a path is a folder that no link leads to, so writes stay in the root."""
        full = str(self.root) if path == ROOT else os.path.join(self.root, path)
        return os.path.realpath(full) == full and os.path.isdir(full) and not os.path.isabs(path)

    @contextmanager
    def _or_leave(self, path: str) -> Iterator[None]:
        try:
            yield
        except DamagedError as error:
            self.left[path] = str(error).rstrip(".")
        except OSError as error:
            if error.errno in _TRANSIENT_ERRORS:
                raise
            self.left[path] = (error.strerror or "it cannot be written").lower()


def not_yet_stored(history: History, number: int) -> list[str]:
    """List the agent's files that the budgets left out. Once stored, they can be removed."""
    entries = ((path, history.tree.get(path)) for path in edits_since(history, number))
    return [path for path, entry in entries if entry and entry.omitted in OVER_BUDGET]


def plan_undo(history: History, number: int) -> UndoPlan:
    plan, tree, every = UndoPlan(), history.tree, edits_since(history, number)
    changed = {path: edits for path, own in every.items() if (edits := _outstanding(own))}
    plan.task_ids.update(
        name for own in every.values() for one in own for name in one.step.task_ids
    )
    only_copies = _only_copies(changed, tree)
    for path, edits in changed.items():
        if is_same(before := edits[0].before, now := tree.get(path)):
            continue
        if cause := _why_not(edits, now) or only_copies.get(path):
            if before and before.is_stored_file:
                cause += "; --fork --with-files can write the earlier one"
            plan.left[path] = cause
        else:
            plan.wanted[path] = before
    _leave_what_is_blocked(plan, history)
    return plan


def restore_workspace(
    paths: AgentPaths, state: AgentState, given: Mapping[str, Any], disk: Disk
) -> list[str]:
    """Bring the workspace up to the history for `--mirror-files`, and return what to tell the user.

    That is done after a download, or if the workspace is missing or empty.
    """
    if not (state.options.mirror_files and given.get("mirror_files", True) and state.history.head):
        if paths.restoring.exists():
            disk.remove(paths.restoring)
        return []
    root = Path(given.get("workspace", state.options.workspace)).resolve()
    if not paths.restoring.exists():
        if root.is_dir() and any(root.iterdir()):
            return []
    elif "workspace" not in given and (begun := paths.restoring.read_text()) not in ("", str(root)):
        raise UsageError(f"A restore of the workspace was cut off. Give --workspace {begun} again.")
    try:
        history = stored_history(paths, state)
        root.mkdir(parents=True, exist_ok=True)
    except DamagedError as error:
        raise UsageError(
            f"{error} Copy the workspace yourself, and give --no-mirror-files."
        ) from None
    except OSError as error:
        cause = f"The workspace {root} cannot be made ({error.strerror})."
        raise UsageError(f"{cause} Name another with --workspace.") from None
    disk.replace(paths.restoring, [os.fsencode(root)])
    versions = defaultdict[str, list[Entry]](list)  # only these are overwritten or removed
    for step in history.steps:
        for path, entry in step.changes.items():
            if entry and not entry.omitted:
                versions[path].append(entry)
    now = {path: history.tree.get(path) for path in versions}
    restorer = Restorer(history, disk, root, versions.__getitem__, keep_times=True)
    restorer.restore({path: one for path, one in now.items() if not (one and one.omitted)})
    disk.remove(paths.restoring)
    disk.sync_folder(paths.file_history)
    return list(_remarks(history, state, restorer))


def _holds(file: Path, found: Entry, entry: Entry) -> bool:
    """Return whether the file has the entry's type and content."""
    if stat.S_IFMT(found.mode) != stat.S_IFMT(entry.mode) or found.size != entry.size:
        return False
    if found.is_folder or found[:4] == entry[:4]:
        return True
    if found.is_link:
        return (os.readlink(file),) == entry.content
    try:
        return tuple(map(block_digest, read_blocks(str(file), found.size))) == entry.content
    except PermissionError:
        return found.mtime == entry.mtime


def _can_copy_attributes(file: Path) -> bool:
    return sys.platform == "linux" and os.geteuid() in (0, file.stat().st_uid)


def _why_not(edits: list[Edit], now: Entry | None) -> str:
    before, authors = edits[0].before, [edit.step.author for edit in edits]
    if "unsure" in authors:
        return "it changed after the run's last sign of life"
    if "either" in authors:
        return "another agent was at work at the same time"
    if "other" in authors:
        return CHANGED_SINCE if authors[-1] == "other" else "somebody else has changed it too"
    if before and now and before.is_folder and now.is_folder:
        return ""
    if before and before.omitted:
        return f"{'not covered' if now else 'gone, and not covered'}: {OMISSIONS[before.omitted]}"
    if now and now.omitted and not (before and now.omitted == "size"):  # that can be moved aside
        return f"not covered: {OMISSIONS[now.omitted]}"
    return ""


def _only_copies(changed: dict[str, list[Edit]], tree: Tree) -> dict[str, str]:
    """Find the paths that may be the new names of what is gone, and cannot be restored."""
    files, folders = dict[object, str](), dict[int, str]()
    for path, edits in changed.items():
        if (before := edits[0].before) and before.omitted and not is_same(before, tree.get(path)):
            if not before.is_folder:
                files[before.size, before.mtime] = path
            elif before.omitted != "environment" and path not in tree:
                folders[edits[-1].step.number] = path
    found, moved = {}, {}
    for path, edits in changed.items():  # a folder comes before what it holds
        if not (now := tree.get(path)):
            continue
        if now.is_folder and not edits[0].before and edits[0].step.number in folders:
            moved[path] = folders[edits[0].step.number]
        within = (moved[one] for one in (path, *ancestors(path)) if one in moved)
        if lost := next(within, None) or files.get((now.size, now.mtime)):
            found[path] = f"it may be all that is left of {lost}"
    return found


def _outstanding(edits: list[Edit]) -> list[Edit]:
    """Select the edits since the path was last as the agent found it."""
    kept: list[Edit] = []
    for edit in edits:
        if kept or edit.step.task_ids:
            kept.append(edit)
        if kept and is_same(kept[0].before, edit.after):
            kept.clear()
    return kept


def _leave_what_is_blocked(plan: UndoPlan, history: History) -> None:
    staying = (path for path in history.tree if path not in plan.wanted)
    for folder in {one for path in staying for one in ancestors(path)} & plan.wanted.keys():
        if not ((entry := plan.wanted[folder]) and entry.is_folder):
            del plan.wanted[folder]
            plan.left[folder] = "it holds files that stay"
    for path in [path for path, entry in plan.wanted.items() if entry]:
        for folder in ancestors(path):
            if (entry := plan.wanted.get(folder, history.tree.get(folder))) and not entry.is_folder:
                plan.wanted.pop(path, None)
                plan.left[path] = f"{folder} is no longer a folder"


def _remarks(history: History, state: AgentState, restorer: Restorer) -> Iterator[str]:
    yield f"Restored the workspace {restorer.root} from the file history."
    if restorer.replaced:
        yield f"Replaced or removed, as earlier versions: {some_of(sorted(restorer.replaced), 20)}."
    if left := restorer.left:
        yield f"Left as they were: {some_of((f'{p} ({why})' for p, why in left.items()), 10, 200)}."
    if words := not_covered(history.tree, everything=True):
        yield f"Not restored, since the file history does not cover them: {words}."
    writers = (name for names in state.history.written.values() for name in names)
    if names := dict.fromkeys((*state.history.active, *writers)):
        yield f"The latest changes of these tasks may be missing: {some_of(names)}."
