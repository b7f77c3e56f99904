"""Puts requests to the user at the terminal, one at a time, while the work goes on."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator

from agent.runtime.event_log import EventLog
from agent.runtime.waiter import POLL_SECONDS
from agent.state import events as ev
from agent.state.model import AgentState, Request
from agent.state.queries import unanswered
from agent.stopping import StopRequest

Asker = Callable[[Request], Awaitable[ev.Answered | None]]  # None at the end of input


class ApprovalPrompt:
    def __init__(self, log: EventLog, asker: Asker | None) -> None:
        self._log, self._asker = log, asker
        self._request: Request | None = None
        self.answer: asyncio.Future[ev.Answered | None] | None = None  # while it is asking

    def still_open(self, state: AgentState) -> Request | None:
        """Return the request on the screen. It stays, even if an older one holds a task up."""
        return self._request if self.answer and self._request in state.requests else None

    async def show(self, request: Request | None) -> bool:
        """Put a request on the screen. Returns True once an answer has been recorded."""
        if self._request != request:  # it may have been answered from another terminal
            await self.close()
        if self.answer and self.answer.done():
            answered, self.answer = self.answer.result(), None
            if answered:
                self._log.record(answered, *self._for_the_batch(answered))
                return True
            self._asker = None
        if request and self._asker and not self.answer:
            await self._log.sync()
            self._request = request
            self.answer = asyncio.ensure_future(self._asker(request))
        return False

    async def ask_unrecorded(
        self, request: Request, read_inbox: Callable[[], Awaitable[None]], stop: StopRequest
    ) -> ev.Answered | None:
        """Ask without recording. Nothing else happens until the answer or a stop comes."""
        if not self._asker:
            return None
        await self._log.sync()
        self.answer = answer = asyncio.ensure_future(self._asker(request))
        try:
            while not answer.done():
                await asyncio.wait([answer], timeout=POLL_SECONDS)
                await read_inbox()
                stop.check()
            return answer.result()
        finally:
            await self.close()

    async def close(self) -> None:
        if answer := self.answer:
            self.answer = None
            answer.cancel()
            await asyncio.wait([answer])  # so that its prompt is gone before anything more is drawn

    def _for_the_batch(self, answered: ev.Answered) -> Iterator[ev.Answered]:
        shown = self._request
        for other in unanswered(self._log.state) if shown and shown.joint else ():
            if shown and other.joint and other.batch == shown.batch and other != shown:
                yield answered.model_copy(
                    update=other.model_dump(include={"number", "question", "subject"})
                )
