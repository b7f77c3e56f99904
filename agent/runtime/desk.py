"""Puts requests to the person at the terminal, one at a time, while the work goes on."""

import asyncio

from agent.runtime.session import Session
from agent.state import events as ev
from agent.state.model import Request


class Desk:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._request: Request | None = None
        self.asking: tuple[asyncio.Future[ev.Answered | None], ...] = ()  # one at most

    async def put(self, requests: list[Request]) -> bool:
        """Keep the first of them before the person. True once an answer has been recorded."""
        session = self._session
        if self._request not in requests:  # it may have been answered from another terminal
            await self.close()
        if self.asking and self.asking[0].done():
            answer, self.asking = self.asking[0].result(), ()
            if answer:
                session.record(answer)
                return True
            session.asker = None  # the input has ended
        if requests and session.asker and not self.asking:
            session.ledger.sync()
            self._request = requests[0]
            self.asking = (asyncio.ensure_future(session.asker(self._request)),)
        return False

    async def close(self) -> None:
        asking, self.asking = self.asking, ()
        for typed in asking:
            typed.cancel()
            await asyncio.wait([typed])  # so that its prompt is gone before anything more is drawn
