"""Waits are stored as times of day, so they must be moved when the clock is set back."""

import time
from dataclasses import replace
from datetime import timedelta

from agent.runtime.session import Session
from agent.state import events as ev
from agent.state.durations import format_duration
from agent.state.queries import in_progress


class ClockWatch:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._last = session.backends.clock.now(), time.monotonic(), session.state

    def shorten_stored_waits(self) -> None:
        """After a restart: whatever the clock says, no wait has more left than its length."""
        session, now = self._session, self._session.backends.clock.now()
        for task in in_progress(session.state):
            if (work := task.work) and work.wake_at:
                latest = now + timedelta(seconds=work.waited)
                if work.wake_at > latest:
                    session.record(
                        ev.WaitStarted(task_id=task.id, wake_at=latest, seconds=work.waited)
                    )

    def check(self) -> None:
        """Move the waits that stood at the last check, if the clock has gone back since."""
        session, (then, counted, before) = self._session, self._last
        now, count, state = session.backends.clock.now(), time.monotonic(), session.state
        if now < then:
            step = then - now + timedelta(seconds=count - counted)
            session.ledger.notice(
                f"The clock was set back by {format_duration(step.total_seconds())}."
            )
            for task in in_progress(before):
                work, current = task.work, state.tasks.get(task.id)
                if work and work.wake_at and current and current.work == work:
                    due = work.wake_at - step
                    session.record(
                        ev.WaitStarted(task_id=task.id, wake_at=due, seconds=work.waited)
                    )
            if (retry := before.quirks.not_before) and retry == state.quirks.not_before:
                session.record(
                    ev.QuirksLearnt(quirks=replace(state.quirks, not_before=retry - step))
                )
        self._last = now, count, session.state
