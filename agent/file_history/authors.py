"""Who made a change. What changes while a task's call or command runs is that task's work."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from urllib.parse import quote, unquote_to_bytes

from agent.file_history.entry import Author, Stamp
from agent.jobs.folder import JobFolder, is_running
from agent.state.attempt import InTool, Job
from agent.state.file_history import FileHistory
from agent.state.model import AgentState
from agent.state.queries import live_jobs
from agent.store.layout import Home
from agent.store.lease import Holder
from agent.store.renewal import RENEWALS_PER_LEASE


@dataclass(frozen=True)
class Authors:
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


def encoded(path: str) -> str:
    """Percent-encode a path, so that the state can hold it whatever its bytes are."""
    return quote(os.fsencode(path))


def tasks_with_commands(state: AgentState) -> tuple[str, ...]:
    """List the tasks whose commands go on without a runner."""
    busy = [task.recorded_as for task in state.tasks.in_progress() if live_jobs(state, task)]
    busy += (one.task_id for one in state.background if not one.ended)
    return tuple(dict.fromkeys(busy))


def is_at_work(home: Home, state: AgentState, task_id: str) -> bool:
    """Whether a call or a command of the task may be changing files now."""
    jobs = (one.job for one in state.background if one.task_id == task_id and not one.ended)
    if any(not JobFolder(home.folder, job).exit() for job in jobs):
        return True
    if not ((task := state.tasks.get(task_id)) and task.status == "in_progress"):
        return False
    if task.is_sweep and state.requests:  # its commands may all be waiting for a person
        return any(one.job and one.parent == task_id for one in state.tasks.in_progress())
    return task.is_sweep or bool(task.job) or isinstance(task.phase, InTool)


def last_sign_of_work(home: Home, state: AgentState, holder: Holder | None) -> float | None:
    """Return when a stopped agent last did work, or None while one of its commands runs.

    `holder` is the last process that had its lease, if that has died.
    """
    if state.history.until:
        return state.history.until
    ends: list[float | None] = [state.updated_at.timestamp()]
    if any(isinstance(task.phase, InTool) for task in state.tasks.in_progress()):
        next_renewal = holder.renewed_at + holder.duration / RENEWALS_PER_LEASE if holder else 0
        ends.append(next_renewal)
    ends += (_end_of(home, job) for job in live_jobs(state))
    return None if None in ends else max(filter(None, ends))


def _end_of(home: Home, job: Job) -> float | None:
    return None if is_running(home.folder, job) else JobFolder(home.folder, job).ended_at()
