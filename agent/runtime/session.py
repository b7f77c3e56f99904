"""One process's hold on an agent: all that a step needs, and the one way in which it waits."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from agent.backends import Backends
from agent.jobs.runner import JobRunner
from agent.llm.context import Context
from agent.llm.interface import Model
from agent.runtime.event_log import EventLog
from agent.state import events as ev
from agent.state.model import AgentState, Request
from agent.state.queries import in_progress
from agent.stopping import GRACE_SECONDS, Interrupted, StopRequest
from agent.store.history import lines_newest_first
from agent.store.inbox import Inbox
from agent.store.layout import Home
from agent.store.records import decode
from agent.tools.declare import Tool
from agent.tools.outputs import Outputs
from agent.tools.workspace import Workspace

POLL_SECONDS = 0.2

T = TypeVar("T")
Asker = Callable[[Request], Awaitable[ev.Answered | None]]


class OutOfTimeError(Exception):
    pass


@dataclass
class Session:
    home: Home
    backends: Backends
    ledger: EventLog
    stop: StopRequest
    workspace: Workspace
    outputs: Outputs
    tools: dict[str, Tool]
    connect: Callable[[], Model]
    asker: Asker | None
    no_wait: bool
    patience: float  # with a scheduler that does not answer, in seconds
    context: Context = field(default_factory=Context)
    model: Model | None = None
    connected: bool = False  # what is known of the model has been learnt
    calls_under_way: int = 0

    def __post_init__(self) -> None:
        self.inbox = Inbox(self.home, self.backends.disk)
        disk, cleaner, notice = self.backends.disk, self.ledger.cleaner, self.ledger.notice
        self.jobs = JobRunner(self.home.folder, self.root, disk, cleaner, self.patience, notice)
        self.connecting = asyncio.Lock()
        self._fixed: dict[tuple[str | None, str], list[str]] = {}
        self._noticed: dict[str, object] = {}
        self._listened = 0.0

    @property
    def state(self) -> AgentState:
        return self.ledger.state

    @property
    def root(self) -> Path:
        return self.workspace.root

    def record(self, *events: ev.Event) -> None:
        self.ledger.record(*events)

    def fixed_for(self, task_id: str | None, part: str, make: Callable[[], list[str]]) -> list[str]:
        """A part of a task's prompt, made once so that the prompt stays the same bytes."""
        if (task_id, part) not in self._fixed:
            at_work = {task.id for task in in_progress(self.state)} | {task_id}
            self._fixed = {key: text for key, text in self._fixed.items() if key[0] in at_work}
            self._fixed[task_id, part] = make()
        return self._fixed[task_id, part]

    def notice_once(self, topic: str, text: str, occasion: object = True) -> bool:
        """Many tasks can have the same news. Returns whether this was the first to bring it."""
        if is_news := self._noticed.get(topic) != occasion:
            self._noticed[topic] = occasion
            self.ledger.notice(text)
        return is_news

    def past(self, wanted: Callable[[str], bool]) -> Iterator[ev.Event]:
        for line in lines_newest_first(self.home.journal, self.ledger.writer.end):
            if wanted(line.decode()):
                yield from reversed(decode(line))

    def read_mail(self) -> None:
        for path, message in self.inbox.waiting():
            if message is None:
                self.record(ev.Repaired(note=f"Set aside inbox/{path.name}: it is unreadable."))
                self.ledger.before_effect()
                self.ledger.writer.set_aside(path)
                continue
            if isinstance(message, ev.StopAsked):
                if message.holder == self.ledger.writer.lease.token:
                    self.stop.by_person()
                    self.record(message)
            elif message.mail_id not in self.state.mail_read:
                self.record(message)
            self.ledger.before_effect()
            self.inbox.remove(path)

    def listen(self) -> None:
        """Take in mail, and make sure that the agent is still ours, however many tasks ask."""
        if time.monotonic() - self._listened >= POLL_SECONDS / 2 and not self.stop.is_fault:
            self._listened = time.monotonic()
            self.read_mail()
            self.ledger.before_effect()

    async def attend(
        self, work: Awaitable[T], *, grace: str | None = None, timeout: float | None = None
    ) -> T:
        """Wait for work, with an ear for mail and for a stop.

        A stop cancels the work: at once, or, given `grace` to announce, if it does not end soon.
        """
        task = asyncio.ensure_future(work)
        began, stopped_at = time.monotonic(), None
        try:
            while not task.done():
                change, now = self.stop.next_change(), time.monotonic()
                if self.stop.stop:
                    if grace is None or self.stop.ends_commands:
                        raise Interrupted
                    if stopped_at is None:
                        stopped_at = now
                        self.notice_once(grace, grace)
                    if now - stopped_at >= GRACE_SECONDS:
                        raise Interrupted
                if timeout is not None and now - began >= timeout:
                    raise OutOfTimeError
                first = asyncio.FIRST_COMPLETED
                await asyncio.wait((task, change), timeout=POLL_SECONDS, return_when=first)
                if not task.done():
                    self.listen()
            return task.result()
        finally:
            task.cancel()
