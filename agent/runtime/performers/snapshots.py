"""When the workspace is recorded: before each task, and around each call that may change it.

A task is `active` while a command or a user's tool of its runs, and what changes meanwhile is its
work. A file tool's work is known by its path.

That takes two scans for each command, which is too slow in a large workspace. There the scan after
a command runs while the model is asked, and serves the next command too if it has only just ended.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import TypeVar

from agent import threads
from agent.errors import Pause
from agent.file_history.authors import Authors, encoded, is_at_work, tasks_with_commands
from agent.file_history.compare import Comparer
from agent.file_history.coverage import not_covered
from agent.file_history.entry import OMISSIONS, ancestors
from agent.file_history.git import branches
from agent.file_history.history import History, Snapshot
from agent.file_history.pack import DamagedError
from agent.file_history.presence import Presence
from agent.file_history.secrets import without_secrets
from agent.file_history.trimming import is_past_a_limit, trimmed
from agent.file_history.unrestorable import Unrestorable
from agent.runtime.event_log import EventLog
from agent.settings import workspace_secrets
from agent.state import events as ev
from agent.state.queries import has_work_for_a_model
from agent.state.task import Task
from agent.state.words import some_of
from agent.stopping import GRACE_SECONDS, Interrupted, StopRequest

FRESH_SECONDS = 0.1  # for which the snapshot after one task also serves as that before the next
LARGE = 2000  # paths in a workspace, from which a scan takes long enough to be worth hiding
MOST_WRITTEN = 100  # paths in the state, before a snapshot clears them
TRIMMED = (
    "The file history has reached its budget (--history-mb), so its oldest changes were dropped. "
    "--diff and --undo no longer reach them."
)
GUARDED = " A model's commands need approval to change such files of yours."
UNGUARDED = (
    "The file history cannot restore these, and they are too many for the sandbox to guard: {}. "
    "--protect FOLDER guards a whole folder."
)
LOST = "The agent changed, moved or deleted what the file history cannot restore: {}."

T = TypeVar("T")
Written = Mapping[str, tuple[str, ...]]


class Snapshots:
    def __init__(self, log: EventLog, stop: StopRequest) -> None:
        self._log, self._stop = log, stop
        self._history: History | None = None  # None until it is kept
        self._comparer: Comparer | None = None  # it remembers the last scan
        self._presence = Presence(log.writer.home, log.state.options.root)
        self._active = tasks_with_commands(
            self._log.state
        )  # as in the state, but also where no history is kept
        self._branches: tuple[str, ...] | None = None  # as this run has last recorded them
        self._earlier = log.state.history.number  # the last snapshot of earlier runs
        self._starts = set[int]()  # the snapshots at which tasks have begun in this run
        self._tasks_started = log.state.tasks_started
        self._recording: asyncio.Task[None] | None = None  # the scan while the model is asked
        self._scan_seconds = 0.0  # how long the last one took
        self._unrestorable, self._unguarded = Unrestorable(()), set[str]()
        self._warnings: list[str] = []  # for the next record
        self._lock, self._check_stop = asyncio.Lock(), stop.check
        self._stamped: dict[str, list[str]] = {}  # by task: those paths, even with no history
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
            self._unrestorable = await threads.run(partial(Unrestorable, history.steps))
            await self._take(history, tasks_with_commands(self._log.state), is_first=True)
            self._history = history
        await self._remove_unused(history)
        if words := not_covered(history.tree):
            is_on = options.sandbox is None and options.default_sandbox == "on"
            guarded = GUARDED if is_on and self._unrestorable.guards(options)[0] else ""
            self._log.notice(f"The file history does not cover: {words}.{guarded}")

    async def paths_to_guard(self) -> list[str]:
        """List what a model's command may not change, and warn of what had to be left out."""
        if not (history := self._history):
            return []
        options = self._log.state.options
        async with self._lock:
            guarded, unguarded = self._unrestorable.guards(options)
            if not self._unguarded.issuperset(unguarded):
                self._warn(UNGUARDED, [one for one in unguarded if one not in self._unguarded])
                self._unguarded.update(unguarded)
                self._log.notice(self._warnings[-1])
                self._record(history)
        return [str(options.root / path) for path in guarded]

    async def before_task(self, task: Task) -> None:
        if not (history := self._history) or task.recorded_as != task.id:
            return
        async with self._lock:
            if self._has_acted or time.monotonic() - self._taken_at >= FRESH_SECONDS:
                self._comparer = None  # on some network filesystems, a folder's times never change
                await self._update(self._still_active)
            found = await threads.run(partial(branches, self._log.state.options.root))
            if found != self._branches:
                self._record(history, branches=found)
                self._branches = found

    async def before_any_change(self, task: Task) -> None:
        """The task is about to run something that may change any file."""
        async with self._lock:
            can_reuse = self._can_reuse_the_last_scan
            self._presence.enter()
            if task.recorded_as in self._active:
                return
            if self._history and can_reuse:
                self._active, self._has_acted = (task.recorded_as,), True
                self._record(self._history, active=self._active)
            else:
                await self._update((*self._still_active, task.recorded_as))

    async def before_writing(self, task: Task, path: str) -> str:
        """Store a file before a file tool changes it. Call `has_written` afterwards.

        Returns why the history cannot restore its content, if one is kept and it cannot.
        """
        async with self._lock:
            root = self._log.state.options.root
            new_folders = (one for one in ancestors(path) if not (root / one).exists())
            self._stamped[task.id] = [path, *new_folders]
            self._presence.stamp(self._stamped[task.id])
            if not (history := self._history):
                return ""
            if len(self._log.state.history.written) >= MOST_WRITTEN:
                await self._take_written(history)
            await self._save_paths(history, [path])
            paths = (path, *(one for one in ancestors(path) if one not in history.tree))
            keys = map(encoded, paths)
            others = [one for own in self._writing.values() for one in own.get(encoded(path), ())]
            self._writing[task.id] = written = dict.fromkeys(keys, (*others, task.id))
            self._has_acted = True
            self._note_starts()
            self._log.record(
                ev.FileSaved(head=history.head, number=history.number, written=written)
            )
            return await threads.run(partial(_why_not_restorable, history, path))

    def has_written(self, task: Task) -> None:
        self._writing.pop(task.id, None)
        with suppress(OSError):  # the call's result matters more, and it was stamped before
            self._presence.stamp(self._stamped.pop(task.id, ()))

    async def after_tasks(self, now: datetime) -> None:
        await self.begin()
        await self._settle()
        self._leave_if_idle()

    async def after_calls(self) -> None:
        """Record what the finished calls did, so that no later change is taken for theirs."""

        async def record() -> None:
            with suppress(Interrupted, OSError, Pause):  # `after_tasks` then meets it again
                await self._settle()

        if not self._is_large or self._log.state.options.mirror_files:
            await self._settle()
            self._leave_if_idle()
            await self.for_the_mirror()
        elif not self._recording or self._recording.done():
            self._recording = asyncio.create_task(record())

    async def for_the_mirror(self) -> None:
        """So that the mirror has the files that the work so far has made."""
        recorded = self._log.state.history
        if self._log.state.options.mirror_files and (recorded.active or recorded.written):
            async with self._lock:
                await self._update(self._active)

    async def close(self) -> None:
        """If this fails, the next snapshot credits the changes to the same tasks."""
        deadline = time.monotonic() + GRACE_SECONDS

        def check_stop() -> None:
            if time.monotonic() > deadline:
                self._stop.check()

        self._check_stop, self._is_cancelled = check_stop, False
        if self._recording:
            await self._recording
        with suppress(Interrupted, OSError, Pause):
            async with self._lock:
                if self._active or self._has_acted or self._has_new_secrets:
                    await self._update(tasks_with_commands(self._log.state))
        self._leave_if_idle()

    @property
    def _has_new_secrets(self) -> bool:
        return not self._secrets.issuperset(self._log.cleaner.secrets)

    async def _settle(self) -> None:
        if self._still_active != self._active or self._has_unrecorded_writes:
            async with self._lock:
                if (active := self._still_active) != self._active:
                    await self._update(active)
                elif self._history and self._has_unrecorded_writes:
                    await self._take_written(self._history)

    def _leave_if_idle(self) -> None:
        if not (self._active or self._lock.locked()):
            self._presence.leave()

    @property
    def _is_large(self) -> bool:
        return bool(self._history and len(self._history.tree) >= LARGE)

    @property
    def _can_reuse_the_last_scan(self) -> bool:
        """Whether it ended less long ago than it took, and the marker has been up since.

        A person's edit can slip in behind any scan, and this at most doubles the time for that.
        """
        is_fresh = time.monotonic() - self._taken_at < min(self._scan_seconds, FRESH_SECONDS)
        is_unchanged = bool(self._presence.is_marked) and not self._has_acted
        return self._is_large and is_fresh and is_unchanged

    @property
    def _still_active(self) -> tuple[str, ...]:
        home, state = self._log.writer.home, self._log.state
        return tuple(name for name in self._active if is_at_work(home, state, name))

    @property
    def _has_unrecorded_writes(self) -> bool:
        return self._log.state.history.written != self._being_written

    @property
    def _being_written(self) -> dict[str, tuple[str, ...]]:
        return {path: ids for own in self._writing.values() for path, ids in own.items()}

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

    async def _update(self, active: tuple[str, ...]) -> None:
        """Take a snapshot, after which these tasks are active. The caller holds the lock."""
        if self._history:
            await self._take(self._history, active)
        self._active = active

    async def _take(
        self, history: History, active: tuple[str, ...], *, is_first: bool = False
    ) -> None:
        authors, began = Authors.of(self._log.state.history), time.time_ns()
        written = self._being_written
        await self._save(history, lambda one: one.workspace(authors, with_new_budgets=is_first))
        self._taken_at, self._scan_seconds = time.monotonic(), (time.time_ns() - began) / 1e9
        await self._finish(history, active, written, is_first=is_first)
        self._has_acted = bool(active or written)
        self._presence.recorded_until(began)

    async def _take_written(self, history: History) -> None:
        """Take a snapshot of only the paths that file tools have written."""
        written = self._being_written
        await self._save_paths(history, Authors.of(self._log.state.history).written)
        await self._finish(history, self._active, written)

    async def _finish(
        self, history: History, active: tuple[str, ...], written: Written, *, is_first: bool = False
    ) -> None:
        is_rewritten = await self._remove_secrets(history) | await self._trim(history)
        before = self._log.state.history
        if self._warnings or before != replace(
            before, head=history.head, active=active, written=dict(written), until=None
        ):
            is_new = is_first and history.steps[0].number > before.number
            self._record(history, active=active, written=written, first=is_new)
        self._active = active
        if is_rewritten:
            self._unrestorable = await threads.run(partial(Unrestorable, history.steps))
            await self._remove_unused(history)

    def _record(self, history: History, **changes: object) -> None:
        self._note_starts()
        before = self._log.state.history
        fields: dict[str, object] = {"head": history.head, "number": history.number}
        fields |= {"active": before.active, "written": before.written, "warnings": self._warnings}
        self._log.record(ev.FilesRecorded.model_validate(fields | changes))
        self._warnings = []

    def _warn(self, text: str, paths: list[str]) -> None:
        if paths:
            self._warnings.append(text.format(some_of(paths, 10, 200)))

    def _is_a_models(self, task_id: str) -> bool:
        task = self._log.state.tasks.get(task_id)
        return not (task and task.definition.command) or task.definition.source == "model"

    def _note_starts(self) -> None:
        if self._tasks_started != (state := self._log.state).tasks_started:
            self._tasks_started = state.tasks_started
            self._starts.add(state.history.number)

    async def _save_paths(self, history: History, paths: Collection[str]) -> None:
        authors = Authors.of(self._log.state.history)
        await self._save(history, lambda comparer: comparer.paths(paths, authors))

    async def _save(self, history: History, compare: Callable[[Comparer], Snapshot]) -> None:
        log, options, home = self._log, self._log.state.options, self._log.writer.home
        comparer = self._comparer or Comparer(history, options, home, log.cleaner, self._check)
        self._comparer = None  # if this fails, what it has seen is not in the history

        def save() -> None:
            log.cleaner.learn_all(workspace_secrets(options.root))  # a command may write a .env
            if (snapshot := compare(comparer)).steps:
                log.writer.check_ownership()
            history.save(snapshot, log.writer.disk, self._check)
            for step in snapshot.steps:
                lost = self._unrestorable.follow(step)
                if any(map(self._is_a_models, step.task_ids)):
                    self._warn(LOST, lost)

        try:
            await self._in_thread(save)
        except (FileNotFoundError, NotADirectoryError):
            if options.root.is_dir():
                raise
            raise Pause("workspace", f"The workspace {options.root} is gone.") from None
        self._comparer = comparer

    async def _remove_secrets(self, history: History) -> bool:
        """Such as a key from --api-key-command, which is not known at the first snapshot."""
        log, secrets = self._log, set(self._log.cleaner.secrets)

        def rewrite() -> bool:
            steps = without_secrets(history, log.cleaner, self._check)
            if differs := steps != history.steps:
                history.rewrite(steps, log.writer.disk, self._check)
            return differs

        is_rewritten = self._has_new_secrets and await self._in_thread(rewrite)
        self._secrets = secrets
        return is_rewritten

    async def _trim(self, history: History) -> bool:
        log, first, latest = self._log, history.steps[0].number, self._log.state.history.number

        def is_needed(number: int) -> bool:
            return number <= self._earlier or number in self._starts or number == latest

        def rewrite() -> None:
            history.rewrite(trimmed(history, options, is_needed), log.writer.disk, self._check)

        options = log.state.options
        if history.head == log.state.history.head or not is_past_a_limit(history, options):
            return False
        await self._in_thread(rewrite)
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


def _why_not_restorable(history: History, path: str) -> str:
    if not (entry := history.tree.get(path)):
        return ""
    try:
        deque(history.read(entry), maxlen=0)
    except DamagedError:
        return OMISSIONS["damaged"]
    return OMISSIONS.get(entry.omitted, "")
