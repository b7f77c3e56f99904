"""Whose work a change is. All that changes while a task is at work is taken to be its own."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import quote, unquote_to_bytes

from agent.file_history.entry import Author, Stamp
from agent.jobs.folder import JobFolder
from agent.state.attempt import InTool, Job
from agent.state.file_history import FileHistory
from agent.state.model import AgentState
from agent.state.queries import live_jobs
from agent.store.layout import Home


@dataclass(frozen=True)
class Authors:
    active: tuple[str, ...] = ()
    written: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by path
    until: float | None = None  # in seconds since the epoch, after which those did nothing

    @staticmethod
    def of(history: FileHistory, until: float | None = None) -> "Authors":
        written = {os.fsdecode(unquote_to_bytes(k)): ids for k, ids in history.written.items()}
        return Authors(history.active, written, until)

    def of_change(self, path: str, stamp: Stamp | None) -> tuple[Author, tuple[str, ...]]:
        task_ids = tuple(dict.fromkeys((*self.active, *self.written.get(path, ()))))
        if not task_ids:
            return "other", ()
        is_late = self.until and stamp and stamp[3] / 1e9 > self.until
        return "unsure" if is_late else "agent", task_ids


def encoded(path: str) -> str:
    """As the state can hold it, whatever its bytes are."""
    return quote(os.fsencode(path))


def last_sign_of_work(home: Home, state: AgentState) -> float | None:
    """Of an agent that no process runs. None if its work may have gone on to any time."""
    if any(isinstance(task.phase, InTool) for task in state.tasks.in_progress()):
        return None
    ends = [_end_of(home, job) for job in live_jobs(state)]
    return None if None in ends else max(filter(None, (state.updated_at.timestamp(), *ends)))


def _end_of(home: Home, job: Job) -> float | None:
    files = JobFolder(home.folder, job)
    exit = files.exit()
    with suppress(OSError):
        return files.ended_at if exit and not exit.left_behind else None
    return None
