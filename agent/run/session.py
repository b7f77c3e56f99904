"""One process's hold on an agent: all that a step needs, and the one way in which it waits."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from agent.llm.context import Context
from agent.llm.interface import Model
from agent.run.ledger import Ledger
from agent.run.stopping import GRACE_SECONDS, Interrupted, StopRequest
from agent.state import events as ev
from agent.state.model import AgentState, Request
from agent.store.history import lines_newest_first
from agent.store.inbox import Inbox
from agent.store.layout import Home
from agent.store.records import decode
from agent.tools.declare import Tool
from agent.tools.outputs import Outputs
from agent.tools.workspace import Workspace
from agent.world import World

POLL_SECONDS = 0.2

T = TypeVar("T")
Asker = Callable[[Request], Awaitable[ev.Answered | None]]


class OutOfTimeError(Exception):
    pass


@dataclass
class Session:
    home: Home
    world: World
    ledger: Ledger
    stop: StopRequest
    workspace: Workspace
    outputs: Outputs
    tools: dict[str, Tool]
    connect: Callable[[], Model]
    asker: Asker | None
    no_wait: bool
    context: Context = field(default_factory=Context)
    model: Model | None = None
    background: dict[str | None, list[str]] = field(default_factory=dict)  # by task

    def __post_init__(self) -> None:
        self.inbox = Inbox(self.home, self.world.disk)

    @property
    def state(self) -> AgentState:
        return self.ledger.state

    @property
    def root(self) -> Path:
        return self.workspace.root

    def record(self, *events: ev.Event) -> None:
        self.ledger.record(*events)

    def past(self, wanted: Callable[[str], bool]) -> Iterator[ev.Event]:
        for line in lines_newest_first(self.home.journal, self.ledger.writer.end):
            if wanted(line.decode()):
                yield from reversed(decode(line))

    def read_mail(self) -> None:
        for path, letter in self.inbox.waiting():
            if letter is None:
                self.record(ev.Repaired(note=f"Set aside inbox/{path.name}: it is unreadable."))
                self.ledger.before_effect()
                self.ledger.writer.set_aside(path)
                continue
            if isinstance(letter, ev.StopAsked):
                if letter.holder == self.ledger.writer.lease.token:
                    self.stop.by_person()
                    self.record(letter)
            elif letter.mail_id not in self.state.mail_read:
                self.record(letter)
            self.ledger.before_effect()
            self.inbox.remove(path)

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
                        self.ledger.notice(grace)
                    if now - stopped_at >= GRACE_SECONDS:
                        raise Interrupted
                if timeout is not None and now - began >= timeout:
                    raise OutOfTimeError
                first = asyncio.FIRST_COMPLETED
                await asyncio.wait((task, change), timeout=POLL_SECONDS, return_when=first)
                if not task.done():
                    self.read_mail()
                    self.ledger.before_effect()
            return task.result()
        finally:
            task.cancel()
