"""Keep the state and its journal: events are applied at once, and synced before an effect.

The journal and checkpoints are written in a thread, one write at a time, off the event loop.
"""

import asyncio
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import structlog

from agent.common import threads
from agent.common.redaction import Redactor
from agent.common.threads import Clock
from agent.state import events as ev
from agent.state.apply import replay
from agent.state.base import FORMAT_VERSION
from agent.state.model import AgentState
from agent.store.journal import Position, events_newest_first, numbered
from agent.store.writer import Writer

Observer = Callable[[ev.Event], object]
ROTATE_BYTES = 5_000_000
_LOGGED = {
    ev.RunStarted: {"connection", "changes"},
    ev.Repaired: {"note"},
    ev.TaskStarted: {"task_id"},
    ev.TaskFinished: {"task_id", "status"},
    ev.CutOff: {"task_id", "what"},
    ev.Stopped: {"stop"},
    ev.Notice: {"text"},
    ev.Alert: {"text"},
}


class EventLog:
    def __init__(
        self,
        state: AgentState,
        writer: Writer,
        clock: Clock,
        redactor: Redactor,
        observer: Observer = lambda _: None,
    ) -> None:
        self.state, self.writer, self.redactor = state, writer, redactor
        self.logger = _open_logger(writer.paths.folder, redactor)
        self.on_record: Observer = lambda _: None  # before the event is on disk
        self._clock, self._observer = clock, observer
        self._synced, self._unsynced = (state, writer.journal.end), list[ev.Event]()
        self._writing = asyncio.Lock()
        self._failure: OSError | None = None
        self._checkpoint_asked = self._task_ended = False
        self._topics: dict[str, object] = {}

    def record(self, *events: ev.Event) -> None:
        now = self._clock.now()
        cleaned = [self.redactor.model(event, at=now) for event in events]
        self.state = replay(self.state, cleaned)
        self._unsynced += cleaned
        for event in cleaned:
            self._checkpoint_asked |= isinstance(event, ev.CheckpointAsked)
            self._task_ended |= self._ends_a_task(event)
            self.on_record(event)

    @property
    def is_synced(self) -> bool:
        return not self._unsynced

    def synced(self) -> tuple[AgentState, Position]:
        return self._synced

    def past(self, wanted: Callable[[str], bool]) -> Iterator[ev.Event]:
        """Yield the recorded events, newest first. Of those on disk, `wanted` selects records."""
        yield from reversed(self._unsynced.copy())
        yield from events_newest_first(self.writer.paths.journal, self._synced[1], wanted)

    async def sync(self) -> None:
        if self._unsynced or self._failure:
            await self.write()

    async def before_effect(self) -> None:
        """Sync the cause of an effect, and check that the agent is still ours."""
        await self.write(self.writer.check_ownership)

    async def write(self, *then: Callable[[], object]) -> None:
        """Sync the recorded events, and call each of `then` in turn in the same thread."""
        async with self._writing:
            if self._failure:  # nothing may follow half a record
                raise self._failure
            await self._append(self.writer.journal.append, *then)

    async def checkpoint(self) -> None:
        self._checkpoint_asked = self._task_ended = False
        await self.sync()  # first, so that observers need not wait for a large checkpoint
        async with self._writing:
            await self._in_thread(lambda: self.writer.checkpoint(self._synced[0]))

    async def checkpoint_if_due(self, *, between_tasks: bool = False) -> None:
        writer = self.writer
        if self._writing.locked() and not (self._checkpoint_asked or between_tasks):
            return  # the write under way may be that checkpoint
        after_a_task = between_tasks and self._task_ended and writer.checkpoint_is_affordable
        if after_a_task or self._checkpoint_asked or writer.checkpoint_is_due:
            await self.checkpoint()
        if writer.journal.is_full and not self._failure:
            await self.write(writer.journal.roll_if_full)

    async def salvage(self, stopped: ev.Stopped) -> None:
        """After a write has failed, try once more to store what is in memory."""
        async with self._writing:
            # A tool whose start was not synced never ran.
            self._unsynced = [one for one in self._unsynced if not isinstance(one, ev.CallStarted)]
            self.state = replay(self._synced[0], self._unsynced)
            self.record(stopped)
            await self._append(self.writer.append_after_failure)
            self._failure = None

    def notice(self, text: str, kind: type[ev.Notice] = ev.Notice) -> None:
        notice = kind(text=self.redactor.text(text), at=self._clock.now())
        self._write_to_log(notice)
        self._observer(notice)

    def notice_once(self, topic: str, text: str, occasion: object = True) -> bool:
        """Show a notice that many tasks may give. Return False if it has been shown already."""
        if is_new := self._topics.get(topic) != occasion:
            self._topics[topic] = occasion
            self.notice(text)
        return is_new

    async def _append(
        self, append: Callable[[Sequence[ev.Event]], None], *then: Callable[[], object]
    ) -> None:
        events, state, before = self._unsynced.copy(), self.state, self.writer.journal.end

        def write() -> None:
            if events:
                try:
                    append(events)
                except OSError as error:
                    self._failure = error
                    raise
            for event in events:
                self._write_to_log(event)
            for work in then:
                work()

        try:
            await self._in_thread(write)
        finally:
            if self.writer.journal.end != before:
                del self._unsynced[: len(events)]
                self._synced = state, self.writer.journal.end
                for event in numbered(events, self.writer.journal.end.seq):
                    self._observer(event)

    async def _in_thread(self, write: Callable[[], None]) -> None:
        """Write in a thread. With a mirror, that can take seconds, so the thread is not shared."""
        await threads.run_to_end(write, may_wait=bool(self.writer.check_mirror))

    def _write_to_log(self, event: ev.Event) -> None:
        if fields := _LOGGED.get(type(event)):
            self.logger.info(event.type, **event.model_dump(include=fields))

    def _ends_a_task(self, event: ev.Event) -> bool:
        """Return whether the event calls for a checkpoint. A sweep's commands may share one."""
        if isinstance(event, ev.TaskFinished) and (task := self.state.tasks.get(event.task_id)):
            return not (task.parent and task.kind == "command")
        return isinstance(event, ev.Planned)


class _LogFile:
    """This file gets a JSON line for each notable event. Its failure never stops the run."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def info(self, line: str) -> None:
        with suppress(OSError):
            descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            with os.fdopen(descriptor, "ab") as file:
                file.write(f"{line}\n".encode())
                if file.tell() > ROTATE_BYTES:
                    self._path.replace(self._path.with_suffix(".1.jsonl"))

    warning = error = info


def _open_logger(folder: Path, redactor: Redactor) -> Any:
    return structlog.BoundLogger(
        _LogFile(folder / "log.jsonl"),
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            lambda _logger, _level, entry: redactor.value(entry),
            structlog.processors.JSONRenderer(),
        ],
        context={"format_version": FORMAT_VERSION, "pid": os.getpid()},
    )
