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
                    self._on_stop(message)
                elif message.mail_id not in log.state.mail_read:
                    log.record(message)
                await log.before_effect()
                await log.write(
                    partial(self._inbox.remove if message else log.writer.set_aside, path)
                )

    def _on_stop(self, message: ev.StopAsked) -> None:
        """One for any worker is recorded by any run, so that it does not stop a later one."""
        log, is_for_workers = self._log, message.holder == ev.ANY_WORKER
        if message.holder == log.writer.lease.token or is_for_workers:
            if message.mail_id in log.state.mail_read:
                return
            if not is_for_workers or self._stop.others_wait:
                self._stop.by_user()
            log.record(message)
