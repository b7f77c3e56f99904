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
        self._reading, self._has_read = asyncio.Lock(), False

    async def read(self) -> None:
        is_first, self._has_read = not self._has_read, True
        if self._inbox.is_empty():
            return
        log = self._log
        async with self._reading:
            for path, message in await threads.run(self._inbox.waiting):
                if message is None:
                    log.record(ev.Repaired(note=f"Set aside inbox/{path.name}: it is unreadable."))
                elif isinstance(message, ev.StopAsked):
                    self._on_stop(message, was_waiting=is_first)
                elif message.mail_id not in log.state.mail_read:
                    log.record(message)
                await log.before_effect()
                await log.write(
                    partial(self._inbox.remove if message else log.writer.set_aside, path)
                )

    def _on_stop(self, message: ev.StopAsked, *, was_waiting: bool) -> None:
        """A person who resumes an agent overrules a stop that no worker has carried out."""
        log, is_for_any = self._log, message.holder == ev.ANY_WORKER
        is_for_this_run = is_for_any or message.holder == log.writer.lease.token
        if is_for_this_run and message.mail_id not in log.state.mail_read:
            if self._stop.is_a_workers or not (is_for_any and was_waiting):
                self._stop.by_user()
            log.record(message)
