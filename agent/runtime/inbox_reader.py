"""Journal the messages that other processes have left, and then delete them."""

import asyncio
from functools import partial

from agent import threads
from agent.runtime.event_log import EventLog
from agent.state import events as ev
from agent.stopping import StopRequest
from agent.store.inbox import Inbox


class InboxReader:
    def __init__(self, log: EventLog, stop: StopRequest) -> None:
        self._log, self._stop = log, stop
        self._inbox = Inbox(log.writer.home, log.writer.disk)
        self._reading = asyncio.Lock()

    async def read(self) -> None:
        if self._inbox.is_empty():
            return
        log = self._log
        async with self._reading:
            for path, message in await threads.run(self._inbox.waiting):
                if message is None:
                    log.record(ev.Repaired(note=f"Set aside inbox/{path.name}: it is unreadable."))
                elif isinstance(message, ev.StopAsked):
                    if message.holder == log.writer.lease.token:
                        self._stop.by_user()
                        log.record(message)
                elif message.mail_id not in log.state.mail_read:
                    log.record(message)
                await log.before_effect()
                await log.write(
                    partial(self._inbox.remove if message else log.writer.set_aside, path)
                )
