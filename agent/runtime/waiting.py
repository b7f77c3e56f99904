"""Wait for work, a time of day, the inbox or the user's answer, in ways that a stop can end."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import TypeVar

from agent.common import threads
from agent.common.errors import Pause
from agent.common.threads import Clock
from agent.common.times import format_duration, format_time
from agent.jobs.runner import is_running
from agent.runtime.event_log import EventLog
from agent.state import events as ev
from agent.state.attempt import Sleeping
from agent.state.model import AgentState, Request, Stop
from agent.state.queries import live_jobs, unanswered
from agent.state.stopping import OutOfTimeError, StopRequest
from agent.state.task import Task
from agent.store.inbox import Inbox, InboxMessage

POLL_SECONDS = 0.2  # between two looks at the inbox
T = TypeVar("T")
Asker = Callable[[Request], Awaitable[ev.Answered | None]]  # None at the end of input


class NotReadyError(Exception):
    """A run with --no-wait can do nothing more for now."""

    exit_code = 75

    def __init__(self, reason: str, detail: str) -> None:
        self.reason = reason
        self.stop = Stop(status="sleeping", reason=reason, detail=detail, exit_code=self.exit_code)

    @staticmethod
    def until(reason: str, what: str, due: datetime) -> "NotReadyError":
        return NotReadyError(reason, f"Waiting for {what}, until {format_time(due)}.")


class Waiter:
    """A waiter sleeps toward stored times of day, and moves them if the clock is set back."""

    def __init__(self, log: EventLog, stop: StopRequest, clock: Clock, *, no_wait: bool) -> None:
        self._log, self.stop, self.clock, self._no_wait = log, stop, clock, no_wait
        self._last_check = clock.now(), time.monotonic(), log.state
        self._wind_up_at = log.state.options.wind_up_at

    @property
    def no_wait(self) -> bool:
        return self._no_wait and not self.must_stay

    @property
    def must_stay(self) -> bool:
        """Return whether a command runs here that a worker elsewhere could not reach."""
        state, folder = self._log.state, self._log.writer.paths.folder
        if not (self.stop.is_a_workers and state.options.moves_between_machines):
            return False
        return any(job.executor == "local" and is_running(folder, job) for job in live_jobs(state))

    async def wait(
        self, work: Awaitable[T], *, grace: str | None = None, timeout: float | None = None
    ) -> T:
        """Wait for the work. A stop cancels it at once or, given `grace` to announce, soon."""

        def announce(text: str) -> None:
            if self.stop.is_the_deadline:
                text = "The deadline is near. What is under way has {seconds} s to finish."
            self._log.notice_once(text, text.replace("{seconds}", str(self.stop.grace_seconds)))

        on_grace = partial(announce, grace) if grace else None
        return await self.stop.wait(work, timeout=timeout, on_grace=on_grace)

    async def sleep_toward(self, due: datetime, reason: str, what: str) -> None:
        """Sleep for a short part of a wait. It goes by the wall clock, as a suspend requires."""
        if (seconds := (due - self.clock.now()).total_seconds()) <= 0:
            return
        waiting = NotReadyError.until(reason, what, due)
        if self.no_wait:
            raise waiting
        await self._log.sync()  # a wait is stored before it is announced
        if self._log.notice_once(what, f"{waiting.stop.detail} Ctrl+C is safe.", due):
            await self._log.checkpoint()
        if self._wind_up_at:
            seconds = max(min(seconds, (self._wind_up_at - self.clock.now()).total_seconds()), 0)
        with suppress(OutOfTimeError):
            await self.wait(self.clock.sleep_briefly(seconds), timeout=POLL_SECONDS)
        self.check_clock()

    def shorten_stored_waits(self) -> None:
        """Make sure after a restart that no wait has more left than its length."""
        for task in self._log.state.tasks.in_progress():
            if isinstance(sleep := task.phase, Sleeping):
                self._move(task, sleep, self.clock.now() + timedelta(seconds=sleep.seconds))

    def check_clock(self) -> None:
        """Move the waits that were there at the last check, if the clock has gone back since."""
        log, (then, counted, before) = self._log, self._last_check
        now, count, state = self.clock.now(), time.monotonic(), log.state
        if now < then:
            step = then - now + timedelta(seconds=count - counted)
            log.notice(f"The clock was set back by {format_duration(step.total_seconds())}.")
            for task in before.tasks.in_progress():
                sleep, current = task.phase, state.tasks.get(task.id)
                if isinstance(sleep, Sleeping) and current and current.phase == sleep:
                    self._move(task, sleep, sleep.wake_at - step)
            if (retry := before.quirks.not_before) and retry == state.quirks.not_before:
                log.record(ev.QuirksLearnt(quirks=replace(state.quirks, not_before=retry - step)))
        self._last_check = now, count, log.state
        self.check_deadline()

    def check_deadline(self) -> None:
        """Stop the work shortly before the deadline, but only once, so the account can follow."""
        until, due, now = self._log.state.options.until, self._wind_up_at, self.clock.now()
        if until and due and now >= due and not self.stop.stop:
            self._wind_up_at = None
            advice = "Resume with a later --until, or --until off."
            pause = Pause("deadline", f"It has stopped for {format_time(until)}. {advice}")
            self.stop.by_deadline(pause, (until - now).total_seconds())

    def _move(self, task: Task, sleep: Sleeping, earlier: datetime) -> None:
        if earlier < sleep.wake_at:
            wait = ev.WaitStarted(
                task_id=task.id, wake_at=earlier, seconds=sleep.seconds, job=sleep.job
            )
            self._log.record(wait)


class InboxReader:
    """This reader journals the messages that other processes have left, then deletes them."""

    def __init__(self, log: EventLog, stop: StopRequest) -> None:
        self._log, self._stop = log, stop
        self._inbox = Inbox(log.writer.paths, log.writer.disk)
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
                    clear = self._inbox.remove if message else log.writer.set_aside
                    await log.write(log.writer.check_ownership, partial(clear, path))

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


class ApprovalPrompt:
    """This prompt puts requests to the user one at a time, while the work goes on."""

    def __init__(self, log: EventLog, asker: Asker | None) -> None:
        self._log, self._asker = log, asker
        self._request: Request | None = None
        self.answer: asyncio.Future[ev.Answered | None] | None = None  # while it is asking

    def still_open(self, state: AgentState) -> Request | None:
        """Return the request on the screen. It stays, even if an older one holds a task up."""
        return self._request if self.answer and self._request in state.requests else None

    async def show(self, request: Request | None) -> bool:
        """Put a request on the screen. Return True once an answer has been recorded."""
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
        self, request: Request, inbox: InboxReader, stop: StopRequest
    ) -> ev.Answered | None:
        """Ask without recording. Nothing else happens until the answer or a stop comes."""
        if not self._asker:
            return None
        await self._log.sync()
        self.answer = answer = asyncio.ensure_future(self._asker(request))
        try:
            while not answer.done():
                await asyncio.wait([answer], timeout=POLL_SECONDS)
                await inbox.read()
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
        """Give the same answer to the other requests that the one on the screen stands for."""
        if not ((shown := self._request) and shown.joint):
            return
        for other in unanswered(self._log.state):
            if other.joint and other.batch == shown.batch and other != shown:
                own = other.model_dump(include={"number", "question", "subject"})
                yield answered.model_copy(update=own)
