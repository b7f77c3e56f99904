"""The tasks in flight. Each has a coroutine, and all share one loop and one ledger.

A task that waits for a person or a timer holds no place among them. One that has paused keeps its
place, so that whatever stopped it stops at most --parallel tasks.
"""

import asyncio
from datetime import datetime
from itertools import islice
from typing import Any

from agent.errors import Pause
from agent.runtime.clock_changes import ClockWatch
from agent.runtime.desk import Desk
from agent.runtime.session import POLL_SECONDS, Session
from agent.runtime.tasks import advance, is_waiting, settle
from agent.runtime.waiting import NotReadyError, doze
from agent.state import events as ev
from agent.state.model import Request, Task
from agent.state.order import awaited, runnable
from agent.state.queries import in_progress, unanswered
from agent.stopping import Interrupted


class Crew:
    def __init__(self, session: Session) -> None:
        self._session, self._desk = session, Desk(session)
        self._working: dict[str, asyncio.Task[None]] = {}
        self._paused: dict[str, Pause | NotReadyError] = {}
        self._directions = session.state.directions
        self._clock_watch = ClockWatch(session)
        self._announced: set[int | str] = set()

    async def work_through(self) -> None:
        """Returns when no task can go on, and none waits for anything but a failed one."""
        self._clock_watch.shorten_stored_waits()
        try:
            while await self._turn():
                pass
        except Exception:
            self._session.stop.by_fault()  # tools at work get their grace, and are recorded
            await self._desk.close()
            await asyncio.gather(*self._working.values(), return_exceptions=True)
            raise
        finally:
            for worker in self._working.values():
                worker.cancel()
            await asyncio.gather(*self._working.values(), return_exceptions=True)
            await self._desk.close()

    async def _turn(self) -> bool:
        session = self._session
        self._collect()
        self._clock_watch.check()
        session.read_mail()
        session.ledger.between_tasks()
        doubt = next((r for r in session.state.requests if r.kind == "unrecorded"), None)
        if doubt and doubt.approved is not None:
            await settle(session, doubt)
            return True
        ready, requests = ([], [doubt]) if doubt else (self._ready(), awaited(session.state))
        sleeper = None if doubt or self._working or ready else self._next_to_wake()
        if not (self._working or ready or requests or sleeper or self._paused):
            return False
        session.stop.check()
        for task in ready:
            self._working[task.id] = asyncio.create_task(self._work_on(task.id))
        if self._paused and not self._working:
            raise self._gravest(requests)
        if await self._desk.put(requests):
            return True
        if self._working or (sleeper and not (session.no_wait and requests)):
            self._announce(requests)
        elif not self._desk.asking:
            raise _for_a_person(requests[0])
        await self._rest(sleeper)
        return True

    def _ready(self) -> list[Task]:
        state, taken = self._session.state, self._working.keys() | self._paused.keys()
        if (free := state.options.parallel - len(taken)) <= 0:
            return []
        tasks = runnable(state, self._session.backends.clock.now())
        return list(islice((task for task in tasks if task.id not in taken), free))

    def _next_to_wake(self) -> tuple[datetime, str] | None:
        works = ((task.work, task.id) for task in in_progress(self._session.state))
        return min(((w.wake_at, name) for w, name in works if w and w.wake_at), default=None)

    async def _work_on(self, name: str) -> None:
        session = self._session
        while True:
            session.stop.check()
            await advance(session, session.state.tasks[name])
            task = session.state.tasks[name]
            if task.status != "in_progress" or is_waiting(session, task):
                return
            session.read_mail()
            session.ledger.between_steps()

    def _collect(self) -> None:
        session, ended = self._session, [n for n, one in self._working.items() if one.done()]
        if session.state.directions != self._directions:  # what was said may free a stuck task
            self._directions, self._paused = session.state.directions, {}
        for name in ended:
            try:
                self._working.pop(name).result()
            except Interrupted:
                pass  # the stop stands, and this turn meets it
            except (Pause, NotReadyError) as pause:
                if isinstance(pause, Pause) and pause.reason == "held":
                    raise
                self._pause(name, pause)
            else:  # time has passed, so the provider may be back
                self._paused = {n: p for n, p in self._paused.items() if p.reason != "provider"}

    def _pause(self, name: str, pause: Pause | NotReadyError) -> None:
        is_news = all(pause.reason != other.reason for other in self._paused.values())
        self._paused[name] = pause
        if is_news and isinstance(pause, Pause) and self._working:
            text = f"Task {name} has paused ({pause.reason}), and the others go on. {pause}"
            self._session.ledger.notice(text, ev.Alert)

    def _gravest(self, requests: list[Request]) -> Exception:
        """A pause that needs a person comes before one that passes with time."""
        pauses = [*self._paused.values(), *map(_for_a_person, requests[:1])]
        return min(pauses, key=lambda pause: (pause.exit_code, isinstance(pause, NotReadyError)))

    def _announce(self, requests: list[Request]) -> None:
        """The run does not pause for these, so nothing else would tell of them."""
        waiting = unanswered(self._session.state) if requests else []
        self._announced &= {request.batch or request.number for request in waiting}
        for request in waiting:
            topic = request.batch or request.number
            if topic not in self._announced and not self._desk.asking:
                self._announced.add(topic)
                how = "--tell" if request.kind == "question" else "--approve or --deny"
                text = f"Request {request.number} waits for {how}, and the other tasks go on."
                self._session.ledger.notice(f"{text} {request.question}", ev.Alert)

    async def _rest(self, sleeper: tuple[datetime, str] | None) -> None:
        session = self._session
        if sleeper and not self._desk.asking:
            return await doze(session, "wait", f"task {sleeper[1]}", sleeper[0])
        wakers: list[asyncio.Future[Any]] = [*self._working.values(), *self._desk.asking]
        wakers.append(session.stop.next_change())
        await asyncio.wait(wakers, timeout=POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        return session.listen()


def _for_a_person(request: Request) -> Pause:
    return Pause("question" if request.kind == "question" else "approval", request.question)
