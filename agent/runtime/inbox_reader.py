"""Journal the messages that other processes have left, and then delete them."""

import asyncio
from functools import partial
from pathlib import Path

from agent import threads
from agent.runtime.event_log import EventLog
from agent.state import events as ev
from agent.state.model import Stop
from agent.stopping import StopRequest
from agent.store.inbox import Inbox, InboxMessage


class InboxReader:
    def __init__(self, log: EventLog, stop: StopRequest) -> None:
        self._log, self._stop = log, stop
        self._inbox = Inbox(log.writer.home, log.writer.disk)
        self._reading, self._has_read = asyncio.Lock(), False
        # These stay unread until the run has stopped, so that a kill leaves them for the next.
        self._stops_under_way: dict[Path, ev.StopAsked] = {}

    async def read(self) -> None:
        is_first, self._has_read = not self._has_read, True
        if self._inbox.is_empty():
            return
        log = self._log
        async with self._reading:
            for path, message in await threads.run(self._inbox.waiting):
                if message is None:
                    log.record(ev.Repaired(note=f"Set aside inbox/{path.name}: it is unreadable."))
                elif message.mail_id not in log.state.mail_read:
                    self._handle(path, message, was_waiting=is_first)
                if path not in self._stops_under_way:
                    await log.before_effect()
                    await log.write(
                        partial(self._inbox.remove if message else log.writer.set_aside, path)
                    )

    async def record_the_end(self, stop: Stop) -> None:
        """Record the end of the run, in one write with the stops that it carries out."""
        done = {} if stop.status == "crashed" else self._stops_under_way
        self._log.record(*done.values(), ev.Stopped(stop=stop))
        for path in done:
            await self._log.write(partial(self._inbox.remove, path))

    def _handle(self, path: Path, message: InboxMessage, *, was_waiting: bool) -> None:
        if not isinstance(message, ev.StopAsked):
            self._log.record(message)
        elif message.holder != ev.ANY_WORKER:
            if message.holder == self._log.writer.lease.token:
                self._stop.by_user()
                self._log.record(message)
        elif was_waiting and self._stop.lifts(message.at):
            self._log.record(message)  # a person who resumes the agent overrules it
        elif path not in self._stops_under_way:
            self._stop.by_user()
            self._stops_under_way[path] = message
