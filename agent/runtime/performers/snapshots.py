"""When the workspace is recorded: around each task, and each file before a file tool writes it.

What changes while a task is `active`, from its first command or user's tool until it ends or waits,
is that task's work. A file tool's work is known by its path.
"""

import asyncio
import math
import time
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import TypeVar

from agent import threads
from agent.errors import Pause
from agent.file_history.authors import Authors, encoded
from agent.file_history.compare import Comparer
from agent.file_history.coverage import not_covered
from agent.file_history.edits import changes_by
from agent.file_history.entry import ancestors
from agent.file_history.history import History, Snapshot
from agent.file_history.pack import DamagedError
from agent.file_history.secrets import without_secrets
from agent.file_history.trimming import trimmed
from agent.runtime.event_log import EventLog
from agent.settings import workspace_secrets
from agent.state import events as ev
from agent.state.model import AgentState
from agent.state.queries import has_work_for_a_model, live_jobs
from agent.state.readiness import wait_of
from agent.state.task import Task
from agent.stopping import GRACE_SECONDS, Interrupted, StopRequest

FRESH_SECONDS = 0.1  # for which the snapshot after one task also serves as that before the next
MOST_WRITTEN = 100  # paths in the state, before a snapshot clears them
TRIMMED = (
    "The file history has reached its budget (--history-mb), so its oldest changes were dropped. "
    "--diff and --undo no longer reach them."
)

T = TypeVar("T")
Written = Mapping[str, tuple[str, ...]]


class Snapshots:
    def __init__(self, log: EventLog, stop: StopRequest) -> None:
        self._log, self._stop = log, stop
        self._history: History | None = None  # None until it is kept
        self._lock, self._check_stop = asyncio.Lock(), stop.check
        self._writing: dict[str, Written] = {}  # by task: what its file tool is writing now
        self._secrets = set(log.cleaner.secrets)  # those that the history is known not to hold
        self._taken_at, self._has_acted, self._is_cancelled = -math.inf, False, False

    @property
    def current(self) -> History | None:
        """The history, if it has all that the agent has done."""
        recorded = self._log.state.history
        return None if recorded.active or recorded.written else self._history

    async def begin(self) -> None:
        """A plan of commands alone has no history: the user wrote all that it does."""
        state, options = self._log.state, self._log.state.options
        is_wanted = state.history.head or options.mirror_files or has_work_for_a_model(state)
        if self._history or not (options.history and is_wanted):
            return
        async with self._lock:
            history = await self._open()
            await self._take(history, self._running(), is_first=True)
            self._history = history
        await self._remove_unused(history)
        if words := not_covered(history.tree):
            self._log.notice(f"The file history does not cover: {words}.")

    async def before_task(self, task: Task) -> None:
        is_fresh = not self._has_acted and time.monotonic() - self._taken_at < FRESH_SECONDS
        if task.recorded_as == task.id and not is_fresh:
            await self._update(lambda active: active)

    async def before_any_change(self, task: Task) -> None:
        """The task is about to run something that may change any file."""
        name, self._has_acted = task.recorded_as, True
        if self._lock.locked() or name not in self._log.state.history.active:
            await self._update(lambda active: (*active, name), unless_active=name)

    async def before_writing(self, task: Task, path: str) -> None:
        """Call `has_written` afterwards."""
        if not (history := self._history):
            return
        if len(self._log.state.history.written) >= MOST_WRITTEN:
            await self._update(lambda active: active)
        async with self._lock:
            recorded, self._has_acted = self._log.state.history, True
            authors = Authors.of(recorded)
            await self._save(history, lambda comparer: comparer.paths([path], authors))
            paths = (path, *(one for one in ancestors(path) if one not in history.tree))
            keys = map(encoded, paths)
            others = [one for own in self._writing.values() for one in own.get(encoded(path), ())]
            self._writing[task.id] = written = dict.fromkeys(keys, (*others, task.id))
            self._log.record(
                ev.FileSaved(head=history.head, number=history.number, written=written)
            )

    def has_written(self, task: Task) -> None:
        self._writing.pop(task.id, None)

    async def after_tasks(self, now: datetime) -> None:
        """Record the work of the tasks that have ended or begun to wait."""
        await self.begin()
        state = self._log.state
        names = {name for own in state.history.written.values() for name in own}
        idle = {
            name for name in (*state.history.active, *names) if not _is_at_work(state, name, now)
        }
        if idle:
            await self._update(lambda active: tuple(one for one in active if one not in idle))

    async def after_calls(self) -> None:
        await self.for_the_mirror()

    async def changed_by(self, task_ids: Container[str] | None) -> list[str] | None:
        """List the paths that these tasks, or all, may have changed. None if that is not known."""
        if not (history := self._history) or history.is_trimmed:
            return None
        if not self.current:
            await self._update(lambda active: active)
        async with self._lock:
            return [one.path for one in await threads.run(lambda: changes_by(history, task_ids))]

    async def for_the_mirror(self) -> None:
        """So that the mirror has the files that the work so far has made."""
        recorded = self._log.state.history
        if self._log.state.options.mirror_files and (recorded.active or recorded.written):
            await self._update(lambda active: active)

    async def close(self) -> None:
        """If this fails, the next snapshot credits the changes to the same tasks."""
        deadline = time.monotonic() + GRACE_SECONDS

        def check_stop() -> None:
            if time.monotonic() > deadline:
                self._stop.check()

        self._check_stop, self._is_cancelled = check_stop, False
        recorded = self._log.state.history
        if recorded.active or recorded.written or self._has_new_secrets:
            with suppress(Interrupted, OSError, Pause):
                await self._update(lambda _: self._running())

    @property
    def _has_new_secrets(self) -> bool:
        return not self._secrets.issuperset(self._log.cleaner.secrets)

    def _running(self) -> tuple[str, ...]:
        """The active tasks whose commands go on without a runner."""
        state = self._log.state
        busy = {task.recorded_as for task in state.tasks.in_progress() if live_jobs(state, task)}
        busy |= {one.task_id for one in state.background if not one.ended}
        return tuple(name for name in state.history.active if name in busy)

    async def _open(self) -> History:
        home, recorded = self._log.writer.home, self._log.state.history
        try:
            return await threads.run(lambda: History(home, recorded.head, recorded.number))
        except DamagedError as error:
            note = f"{error} A new one begins here, so earlier changes cannot be undone."
            self._log.notice(note)
            if error.path.exists():
                await threads.run_to_end(partial(self._log.writer.set_aside, error.path))
            return History(home, None, recorded.number)

    async def _update(
        self, active: Callable[[tuple[str, ...]], tuple[str, ...]], unless_active: str = ""
    ) -> None:
        if history := self._history:
            async with self._lock:
                if unless_active not in (before := self._log.state.history.active):
                    await self._take(history, active(before))

    async def _take(
        self, history: History, active: tuple[str, ...], *, is_first: bool = False
    ) -> None:
        log, authors = self._log, Authors.of(self._log.state.history)
        written = {path: ids for own in self._writing.values() for path, ids in own.items()}
        self._has_acted = bool(active or written)
        await self._save(history, lambda one: one.workspace(authors, with_new_budgets=is_first))
        is_rewritten = await self._remove_secrets(history) | await self._trim(history)
        self._taken_at, before = time.monotonic(), log.state.history
        fields = {"head": history.head, "number": history.number, "active": active}
        is_new = is_first and history.steps[0].number > before.number
        if (
            before.until
            or written != before.written
            or any(getattr(before, k) != v for k, v in fields.items())
        ):
            log.record(
                ev.FilesRecorded.model_validate(fields | {"written": written, "first": is_new})
            )
        if is_rewritten:
            await self._remove_unused(history)

    async def _save(self, history: History, compare: Callable[[Comparer], Snapshot]) -> None:
        log, options = self._log, self._log.state.options
        comparer = Comparer(history, options, log.writer.home.dir, log.cleaner, self._check)

        def save() -> None:
            log.cleaner.learn_all(workspace_secrets(options.root))  # a command may write a .env
            if (snapshot := compare(comparer)).steps:
                log.writer.check_ownership()
            history.save(snapshot, log.writer.disk, self._check)

        try:
            await self._in_thread(save)
        except (FileNotFoundError, NotADirectoryError):
            if options.root.is_dir():
                raise
            raise Pause("workspace", f"The workspace {options.root} is gone.") from None

    async def _remove_secrets(self, history: History) -> bool:
        """Such as a key from --api-key-command, which is not known at the first snapshot."""
        log, secrets = self._log, set(self._log.cleaner.secrets)

        def rewrite() -> bool:
            if index := without_secrets(history, log.cleaner, self._check):
                history.rewrite(index, log.writer.disk, self._check)
            return bool(index)

        is_rewritten = self._has_new_secrets and await self._in_thread(rewrite)
        self._secrets = secrets
        return is_rewritten

    async def _trim(self, history: History) -> bool:
        log, first = self._log, history.steps[0].number

        def rewrite() -> bool:
            if index := trimmed(history, log.state.options):
                history.rewrite(index, log.writer.disk, self._check)
            return bool(index)

        if history.head == log.state.history.head or not await self._in_thread(rewrite):
            return False
        if history.steps[0].number > first:
            log.notice_once("history", TRIMMED)
        return True

    async def _remove_unused(self, history: History) -> None:
        if await threads.run(history.unused):
            await self._log.before_effect()
            await self._log.write(lambda: history.remove_unused(self._log.writer.disk))

    async def _in_thread(self, work: Callable[[], T]) -> T:
        """A cancellation ends the work early, and waits for that."""
        future = threads.run(work)
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError:
            self._is_cancelled = True
            with suppress(Exception):
                await threads.uncancelled(future)
            raise
        return future.result()

    def _check(self) -> None:
        if self._is_cancelled:
            raise Interrupted
        self._check_stop()


def _is_at_work(state: AgentState, name: str, now: datetime) -> bool:
    if any(one.task_id == name and not one.ended for one in state.background):
        return True
    if not ((task := state.tasks.get(name)) and task.status == "in_progress"):
        return False
    return task.is_sweep or bool(task.job) or not wait_of(state, task, now)
