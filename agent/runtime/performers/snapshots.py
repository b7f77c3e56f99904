"""Record the workspace before each task, and around each call that may change it.

A task is `active` while it runs a command or a user's tool, and what changes meanwhile is its
work. A file tool's work is known by its path.

That takes two scans for each command, which is too slow in a large workspace. There the scan after
a command runs while the model is asked, and serves the next command too if it has only just ended.
"""

import asyncio
import math
import time
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any

from agent.common import threads
from agent.common.errors import Pause
from agent.common.text import some_of
from agent.runtime.event_log import EventLog
from agent.state import events as ev
from agent.state.model import AgentState
from agent.state.queries import has_work_for_a_model
from agent.state.stopping import GRACE_SECONDS, Interrupted, StopRequest
from agent.state.task import Task
from agent.store.pack import DamagedError
from agent.workspace.authors import Authors, Presence, encoded, is_at_work, tasks_with_commands
from agent.workspace.compare import Comparer
from agent.workspace.diff import branches
from agent.workspace.history import History, Step, ancestors, not_covered
from agent.workspace.retention import Unrestorable, is_past_a_limit, trimmed, without_secrets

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

Written = dict[str, tuple[str, ...]]  # percent-encoded paths, each with the tasks that write it


class Snapshots:
    """This class decides when to take a snapshot, and tells other agents when it is at work."""

    def __init__(self, log: EventLog, stop: StopRequest) -> None:
        self._log, self._stop, self._lock = log, stop, asyncio.Lock()
        self._recorder: _Recorder | None = None  # None while no history is kept
        self._presence = Presence(log.writer.paths, log.state.options.root)
        self._active = tasks_with_commands(log.state)  # as in the state, but with no history too
        self._branches: tuple[str, ...] | None = None  # as this run has last recorded them
        self._recording: asyncio.Task[None] | None = None  # the scan while the model is asked
        self._stamped: dict[str, list[str]] = {}  # by task: what its file tool is writing now
        self._writing: dict[str, Written] = {}  # the same, as the state has it
        self._secrets = set(log.redactor.secrets)  # those that were known as the run began
        self._has_acted = False  # since the last scan

    @property
    def current(self) -> History | None:
        """Return the history if it has all that the agent has done, and otherwise None."""
        recorded = self._log.state.history
        is_behind = recorded.active or recorded.written
        return self._recorder.history if self._recorder and not is_behind else None

    async def begin(self) -> None:
        """Start the history. A plan of commands alone has none: the user wrote all that it does."""
        state, options = self._log.state, self._log.state.options
        if self._recorder or not options.history:
            return
        if not (state.history.head or options.mirror_files or has_work_for_a_model(state)):
            return
        async with self._lock:
            make = partial(_Recorder, self._log, self._stop, await self._open(), self._secrets)
            recorder = await threads.run(make)
            await self._update(tasks_with_commands(self._log.state), first=recorder)
            self._recorder = recorder
        if words := not_covered(recorder.history.tree):
            is_on = options.sandbox is None and options.default_sandbox == "on"
            guarded = GUARDED if is_on and recorder.unrestorable.guards(options)[0] else ""
            self._log.notice(f"The file history does not cover: {words}.{guarded}")

    async def paths_to_guard(self) -> list[str]:
        """List what a model's command may not change, and warn of what had to be left out."""
        if not self._recorder:
            return []
        async with self._lock:
            return self._recorder.paths_to_guard()

    async def before_task(self, task: Task) -> None:
        if not (recorder := self._recorder) or task.recorded_as != task.id:
            return
        async with self._lock:
            if self._has_acted or time.monotonic() - recorder.scanned_at >= FRESH_SECONDS:
                recorder.comparer.forget()  # on some network filesystems, folders keep their times
                await self._update(self._still_active)
            found = await threads.run(partial(branches, self._log.state.options.root))
            if found != self._branches:
                recorder.record(branches=found)
                self._branches = found

    async def before_any_change(self, task: Task) -> None:
        """Mark the task as active, since it is about to run something that may change any file."""
        async with self._lock:
            can_reuse = self._can_reuse_the_last_scan
            self._presence.enter()
            if task.recorded_as in self._active:
                return
            if self._recorder and can_reuse:
                self._active, self._has_acted = (task.recorded_as,), True
                self._recorder.record(active=self._active)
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
            if not (recorder := self._recorder):
                return ""
            if len(self._log.state.history.written) >= MOST_WRITTEN:
                await self._take_written(recorder)
            await recorder.store([path])
            paths = (path, *(one for one in ancestors(path) if one not in recorder.history.tree))
            others = [one for own in self._writing.values() for one in own.get(encoded(path), ())]
            self._writing[task.id] = dict.fromkeys(map(encoded, paths), (*others, task.id))
            self._has_acted = True
            recorder.record_saved(self._writing[task.id])
            return await threads.run(partial(recorder.history.why_not_restorable, path))

    def has_written(self, task: Task) -> None:
        self._writing.pop(task.id, None)
        with suppress(OSError):  # the call's result matters more, and it was stamped before
            self._presence.stamp(self._stamped.pop(task.id, ()))

    async def after_tasks(self) -> None:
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
        """Take a snapshot, so that the mirror has the files that the work so far has made."""
        recorded = self._log.state.history
        if self._log.state.options.mirror_files and (recorded.active or recorded.written):
            async with self._lock:
                await self._update(self._active)

    async def close(self) -> None:
        """Take a last snapshot. If that fails, the next credits the changes to the same tasks."""
        if recorder := self._recorder:
            recorder.allow(GRACE_SECONDS)
        if self._recording:
            await self._recording
        with suppress(Interrupted, OSError, Pause):
            async with self._lock:
                if self._active or self._has_acted or (recorder and recorder.has_new_secrets):
                    await self._update(tasks_with_commands(self._log.state))
        self._leave_if_idle()

    async def _settle(self) -> None:
        if self._still_active != self._active or self._has_unrecorded_writes:
            async with self._lock:
                if (active := self._still_active) != self._active:
                    await self._update(active)
                elif self._recorder and self._has_unrecorded_writes:
                    await self._take_written(self._recorder)

    def _leave_if_idle(self) -> None:
        if not (self._active or self._lock.locked()):
            self._presence.leave()

    @property
    def _is_large(self) -> bool:
        return bool(self._recorder and len(self._recorder.history.tree) >= LARGE)

    @property
    def _can_reuse_the_last_scan(self) -> bool:
        """Return whether the last scan ended less long ago than a new one would take.

        A person's edit can slip in behind any scan, and this at most doubles the time for that.
        """
        if not (self._recorder and self._is_large and self._presence.is_marked) or self._has_acted:
            return False
        age = time.monotonic() - self._recorder.scanned_at
        return age < min(self._recorder.scan_seconds, FRESH_SECONDS)

    @property
    def _still_active(self) -> tuple[str, ...]:
        paths, state = self._log.writer.paths, self._log.state
        return tuple(name for name in self._active if is_at_work(paths, state, name))

    @property
    def _has_unrecorded_writes(self) -> bool:
        return self._log.state.history.written != self._being_written

    @property
    def _being_written(self) -> Written:
        return {path: ids for own in self._writing.values() for path, ids in own.items()}

    async def _open(self) -> History:
        paths, recorded = self._log.writer.paths, self._log.state.history
        try:
            return await threads.run(lambda: History(paths, recorded.head, recorded.number))
        except DamagedError as error:
            note = f"{error} A new one begins here, so earlier changes cannot be undone."
            self._log.notice(note)
            if error.path.exists():
                await threads.run_to_end(partial(self._log.writer.set_aside, error.path))
            return History(paths, None, recorded.number)

    async def _update(self, active: tuple[str, ...], first: "_Recorder | None" = None) -> None:
        """Take a snapshot, after which these tasks are active. The caller holds the lock."""
        if not (recorder := first or self._recorder):
            self._active = active
            return
        began, written = time.time_ns(), self._being_written
        await recorder.take(None, active, written)
        self._active, self._has_acted = active, bool(active or written)
        self._presence.recorded_until(began)
        await recorder.remove_unused()

    async def _take_written(self, recorder: "_Recorder") -> None:
        """Take a snapshot of only the paths that file tools have written."""
        paths = Authors.of(self._log.state.history).written
        await recorder.take(paths, self._active, self._being_written)
        await recorder.remove_unused()


class _Recorder:
    """A recorder adds snapshots to the history, one at a time, and names them in the journal."""

    def __init__(
        self, log: EventLog, stop: StopRequest, history: History, secrets: set[str]
    ) -> None:
        """Begin with a history that is known to hold none of the `secrets`."""
        self._log, self._stop, self.history, self._secrets = log, stop, history, secrets
        state = log.state
        self.comparer = Comparer(
            history, state.options, log.writer.paths, log.redactor, self._check
        )
        self.unrestorable, self._unguarded = Unrestorable(history.steps), set[str]()
        self.scanned_at, self.scan_seconds = -math.inf, 0.0
        self._earlier = state.history.number  # the last snapshot of earlier runs
        self._starts = set[int]()  # the snapshots at which tasks have begun in this run
        self._tasks_started = state.tasks_started
        self._warnings: list[str] = []  # for the next record
        self._is_first = self._may_have_unused = True
        self._has_dropped_changes = False  # in this run
        self._is_cancelled, self._grace_ends = False, -math.inf

    @property
    def has_new_secrets(self) -> bool:
        return not self._secrets.issuperset(self._log.redactor.secrets)

    def allow(self, seconds: float) -> None:
        """Let snapshots go on for this long, though the run is stopping."""
        self._is_cancelled, self._grace_ends = False, time.monotonic() + seconds

    async def take(
        self, paths: Collection[str] | None, active: tuple[str, ...], written: Written
    ) -> None:
        """Store a snapshot, and record that these tasks and paths are at work from now on."""
        await self.store(paths)
        was, head = self._log.state.history, self.history.head
        is_news = was.until or (was.head, was.active, was.written) != (head, active, written)
        if is_news or self._warnings:
            is_new = self._is_first and self.history.steps[0].number > was.number
            self.record(active=active, written=written, first=is_new)
        self._is_first = False

    async def store(self, paths: Collection[str] | None) -> None:
        """Store these paths, or the whole workspace. A cancellation ends that early, and waits."""
        state = self._log.state
        storing = threads.run(partial(self._store, paths, state))
        try:
            await asyncio.wait([storing])
            storing.result()
        except asyncio.CancelledError:
            self._is_cancelled = True
            await threads.outwait(storing)
            raise
        except (FileNotFoundError, NotADirectoryError):
            if state.options.root.is_dir():
                raise
            raise Pause("workspace", f"The workspace {state.options.root} is gone.") from None
        if self._has_dropped_changes:
            self._log.notice_once("history", TRIMMED)

    def record(self, **changes: Any) -> None:
        was, history = self._log.state.history, self.history
        fields: dict[str, Any] = {"active": was.active, "written": was.written} | changes
        fields["warnings"] = self._warnings
        self._note_starts()
        self._log.record(ev.FilesRecorded(head=history.head, number=history.number, **fields))
        self._warnings = []

    def record_saved(self, written: Written) -> None:
        history = self.history
        self._note_starts()
        self._log.record(ev.FileSaved(head=history.head, number=history.number, written=written))

    def paths_to_guard(self) -> list[str]:
        options = self._log.state.options
        guarded, unguarded = self.unrestorable.guards(options)
        if new := [path for path in unguarded if path not in self._unguarded]:
            self._unguarded.update(new)
            self._warnings.append(UNGUARDED.format(some_of(new, 10, 200)))
            self._log.notice(self._warnings[-1])
            self.record()
        return [str(options.root / path) for path in guarded]

    async def remove_unused(self) -> None:
        """Delete the packs that a crash or a rewrite has left, once the journal has the head."""
        if not self._may_have_unused:
            return
        if await threads.run(self.history.unused):
            await self._log.before_effect()
            await self._log.write(partial(self.history.remove_unused, self._log.writer.disk))
        self._may_have_unused = False

    def _note_starts(self) -> None:
        if self._tasks_started != (state := self._log.state).tasks_started:
            self._tasks_started = state.tasks_started
            self._starts.add(state.history.number)

    def _store(self, paths: Collection[str] | None, state: AgentState) -> None:
        log, history, began = self._log, self.history, time.monotonic()
        try:
            authors = Authors.of(state.history)
            if paths is None:
                snapshot = self.comparer.workspace(authors, with_new_budgets=self._is_first)
            else:
                snapshot = self.comparer.paths(paths, authors)
            if snapshot.steps:
                log.writer.check_ownership()
            history.save(snapshot, log.writer.disk, self._check)
        except BaseException:
            self.comparer.forget()  # what it has seen is not in the history
            raise
        if paths is None:
            self.scanned_at, self.scan_seconds = time.monotonic(), time.monotonic() - began
        for step in snapshot.steps:
            lost = self.unrestorable.follow(step)
            if lost and any(_is_a_models(state, name) for name in step.task_ids):
                self._warnings.append(LOST.format(some_of(lost, 10, 200)))
        # Such as a key from --api-key-command, which is not known at the first snapshot.
        if self.has_new_secrets:
            secrets = set(log.redactor.secrets)
            if (steps := without_secrets(history, log.redactor, self._check)) != history.steps:
                self._rewrite(steps)
            self._secrets = secrets
        if history.head != state.history.head and is_past_a_limit(history, state.options):
            oldest = history.steps[0].number
            self._rewrite(trimmed(history, state.options, self._is_needed))
            self._has_dropped_changes = history.steps[0].number > oldest

    def _is_needed(self, number: int) -> bool:
        """Return whether an undo or a fork may go back to the snapshot with this number."""
        is_latest = number == self._log.state.history.number
        return number <= self._earlier or number in self._starts or is_latest

    def _rewrite(self, steps: list[Step]) -> None:
        self.history.rewrite(steps, self._log.writer.disk, self._check)
        self.unrestorable, self._may_have_unused = Unrestorable(steps), True

    def _check(self) -> None:
        if self._is_cancelled:
            raise Interrupted
        if time.monotonic() > self._grace_ends:
            self._stop.check()


def _is_a_models(state: AgentState, task_id: str) -> bool:
    task = state.tasks.get(task_id)
    return not (task and task.definition.run) or task.definition.source == "model"
