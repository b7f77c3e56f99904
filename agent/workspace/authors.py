"""Tell who changed a file: a task whose call or command was running, another agent or a person."""

import hashlib
import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes

from agent.common.errors import UsageError
from agent.state.attempt import InTool
from agent.state.model import AgentState, FileHistory
from agent.state.queries import live_jobs
from agent.store.checkpoint import load
from agent.store.job_files import JobFolder, is_running
from agent.store.layout import WORKERS, AgentPaths
from agent.store.lease import RENEWALS_PER_LEASE, Holder, holder_of, live_holder
from agent.workspace.history import Author, Stamp
from agent.workspace.protection import state_folder

KEPT_SECONDS = 30 * 86_400  # a stamp, or the folder of a workspace in which no agent works


@dataclass(frozen=True)
class Authors:
    """Names the tasks that may have changed any file, and those that wrote particular ones."""

    active: tuple[str, ...] = ()
    written: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by path
    until: float | None = None  # epoch seconds after which the active tasks did nothing

    @staticmethod
    def of(history: FileHistory, until: float | None = None) -> "Authors":
        written = {os.fsdecode(unquote_to_bytes(k)): ids for k, ids in history.written.items()}
        return Authors(history.active, written, until or history.until)

    def of_change(
        self, path: str, stamp: Stamp | None, overlaps: Callable[[str], bool]
    ) -> tuple[Author, tuple[str, ...]]:
        """Say who changed a path. `overlaps` tells whether another agent was at work on it."""
        task_ids = tuple(dict.fromkeys((*self.active, *self.written.get(path, ()))))
        if not task_ids:
            return "other", ()
        if self.until and stamp and stamp[3] / 1e9 > self.until:
            return "unsure", task_ids
        return "either" if path not in self.written and overlaps(path) else "agent", task_ids


class Presence:
    """Tells which of this user's agents have a call or a command running, and in which workspace.

    Each workspace has a folder outside it, in which an agent keeps a marker while it is at work.
    So the folder's modification time says when any agent last began or ended there, and a marker's
    own time says since when its agent's changes have not been recorded. A file tool changes only
    one path, so it leaves a stamp for that path instead: a file with the agent's name and the time.
    Each call of a tool passes through here, so paths are strings, which cost less.
    """

    def __init__(self, paths: AgentPaths, workspace: Path) -> None:
        self._workspace, self._text = str(workspace), os.fsencode(paths.folder.resolve())
        self._own = _name_of(self._text)
        # The second serves an account whose home folder cannot be written.
        self._tops = (f"{state_folder()}/at-work", f"{paths.dir}/{WORKERS}/at-work")
        self._markers = self._places(f"{_name_of(self._workspace)}/{self._own}")
        self._existing = self._markers  # those that may be there, at first from an earlier run
        self.is_marked = False

    def enter(self) -> None:
        """Mark the agent as at work. A marker that an earlier run has left keeps its time."""
        if not self.is_marked:
            marker = _in_either(self._markers, self._mark)
            self._existing, self.is_marked = self._existing or [marker], True

    def leave(self) -> None:
        for marker in self._existing:
            with suppress(OSError):
                os.unlink(marker)
        self._existing, self.is_marked = [], False

    def stamp(self, paths: Iterable[str]) -> None:
        """Note that a file tool changes these paths of the workspace at this moment."""
        for path in paths:
            _in_either(self._stamps(path), self._stamp)

    def recorded_until(self, nanoseconds: int) -> None:
        """Note that all that changed before this moment is in the agent's file history."""
        for marker in self._existing:
            with suppress(OSError):
                if os.stat(marker).st_mtime_ns < nanoseconds:
                    os.utime(marker, ns=(nanoseconds, nanoseconds))

    def overlaps(self) -> Callable[[str], bool]:
        """Return a test of whether another agent could have made an unrecorded change of a path."""
        since, known = max(map(_time_of, self._markers)), dict[str, bool]()

        def was_used(folder: str) -> bool:
            if folder not in known:
                places = self._places(_name_of(folder))
                here = any(self._has_another_since(one, since) for one in places)
                known[folder] = here or (folder != "/" and was_used(os.path.dirname(folder)))
            return known[folder]

        def is_contested(path: str) -> bool:
            stamps = (Path(one) for one in self._stamps(path) if _time_of(one) > since)
            folder = os.path.dirname(f"{self._workspace}/{path}")
            return was_used(folder) or any(one.read_bytes() != self._text for one in stamps)

        return lambda path: bool(since) and is_contested(path)

    def _places(self, name: str) -> list[str]:
        return [f"{top}/{name}" for top in self._tops]

    def _stamps(self, path: str) -> list[str]:
        return self._places(_name_of(f"{self._workspace}/{path}") + ".written")

    def _mark(self, marker: str) -> None:
        try:
            with open(marker, "xb", buffering=0) as file:
                file.write(self._text)
            os.utime(marker)  # so that it is never older than its folder
        except FileExistsError:
            pass
        except FileNotFoundError:
            _prepare((folder := Path(marker).parent).parent)
            folder.mkdir(exist_ok=True)
            self._mark(marker)

    def _stamp(self, stamp: str) -> None:
        _prepare((file := Path(stamp)).parent)
        file.write_bytes(self._text)
        os.utime(stamp, ns=(time.time_ns(),) * 2)  # the filesystem's own clock lags

    def _has_another_since(self, place: str, since: int) -> bool:
        try:
            names = os.listdir(place)
        except OSError:
            return False
        others = (Path(place, name) for name in names if name != self._own)
        return any(_has_worked_since(one, since) for one in others) or _time_of(place) > since


def encoded(path: str) -> str:
    """Percent-encode a path, so that the state can hold it whatever its bytes are."""
    return quote(os.fsencode(path))


def tasks_with_commands(state: AgentState) -> tuple[str, ...]:
    """List the tasks whose commands go on without a runner."""
    busy = [task.recorded_as for task in state.tasks.in_progress() if live_jobs(state, task)]
    busy += (one.task_id for one in state.background if not one.ended)
    return tuple(dict.fromkeys(busy))


def is_at_work(paths: AgentPaths, state: AgentState, task_id: str) -> bool:
    """Return whether a call or a command of the task may be changing files now."""
    jobs = (one.job for one in state.background if one.task_id == task_id and not one.ended)
    if any(not JobFolder(paths.folder, job).exit() for job in jobs):
        return True
    if not ((task := state.tasks.get(task_id)) and task.status == "in_progress"):
        return False
    if task.is_sweep and state.requests:  # its commands may all be waiting for a person
        return any(one.job and one.parent == task_id for one in state.tasks.in_progress())
    return task.is_sweep or bool(task.job) or isinstance(task.phase, InTool)


def last_sign_of_work(paths: AgentPaths, state: AgentState, holder: Holder | None) -> float | None:
    """Return when a stopped agent last did work, or None while one of its commands runs.

    `holder` is the last process that had its lease, if that has died.
    """
    if state.history.until:
        return state.history.until
    ends = [state.updated_at.timestamp()]
    if any(isinstance(task.phase, InTool) for task in state.tasks.in_progress()):
        next_renewal = holder.renewed_at + holder.duration / RENEWALS_PER_LEASE if holder else 0
        ends.append(next_renewal)
    for job in live_jobs(state):
        if is_running(paths.folder, job):
            return None
        ends.append(JobFolder(paths.folder, job).ended_at())
    return max(ends)


def check_not_a_copy(dir: Path, state: AgentState) -> None:
    """Raise UsageError if the agent's records have been copied together with its workspace.

    The copy lies where the workspace lay, as seen from the records, and the original still has
    records of its own. It has none if these were moved.
    """
    dir, original, name = dir.resolve(), state.options.origin, state.identity.id
    way = state.options.workspace_from_dir
    for above in () if way else (dir, *dir.parents):  # formats 1 and 2 do not store the way
        if AgentPaths(original / dir.relative_to(above), name).journal.is_dir():
            way = os.path.relpath(above, dir)
    if not way or state.options.moves_between_machines:
        return
    copy = (dir / way).resolve()
    with suppress(OSError):
        records = AgentPaths(original / os.path.relpath(dir, copy), name)
        if records.journal.is_dir() and not (records.dir.samefile(dir) or copy.samefile(original)):
            raise UsageError(
                f"Agent {name} worked in {original}, and these records are in a copy of that. "
                f"Say whose files to change: --workspace {copy} or --workspace {original}."
            )


def _in_either(paths: list[str], write: Callable[[str], None]) -> str:
    """Write the first path or, failing that, the second. Return the one that was written."""
    try:
        write(path := paths[0])
    except OSError:
        write(path := paths[1])
    return path


def _has_worked_since(marker: Path, since: int) -> bool:
    """Return whether a marker's agent has worked since then. A marker can outlast its run."""
    with suppress(OSError, UsageError):
        folder = Path(os.fsdecode(marker.read_bytes()))
        paths = AgentPaths(folder.parent, folder.name)
        if not folder.name or live_holder(paths):  # it is empty while it is being written
            return True
        if state := _state_of(paths, _time_of(paths.checkpoint)):
            until = last_sign_of_work(paths, state, holder_of(paths))
            return until is None or until > since / 1e9
    return False


@lru_cache(maxsize=16)
def _state_of(paths: AgentPaths, _saved_at: int) -> AgentState | None:
    """Load an idle agent only once, until its next run saves a checkpoint."""
    return loaded.state if (loaded := load(paths)) else None


def _prepare(top: Path) -> None:
    top.mkdir(0o700, parents=True, exist_ok=True)
    _remove_old(top)


@cache
def _remove_old(top: Path) -> None:
    """Once in each process, remove old stamps, and the folders of workspaces no longer used."""
    for path in top.iterdir():
        if _time_of(path) / 1e9 < time.time() - KEPT_SECONDS:
            with suppress(OSError):
                (path.rmdir if path.is_dir() else path.unlink)()


def _time_of(path: Path | str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return 0


@lru_cache(maxsize=256)
def _name_of(path: str | bytes) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:32]
