"""Waits are stored as times of day, so they must be moved when the clock is set back."""

import time
from dataclasses import replace
from datetime import datetime, timedelta

from agent.clock import Clock
from agent.runtime.event_log import EventLog
from agent.state import events as ev
from agent.state.attempt import Sleeping
from agent.state.durations import format_duration
from agent.state.task import Task


class ClockWatch:
    def __init__(self, log: EventLog, clock: Clock) -> None:
        self._log, self._clock = log, clock
        self._last = clock.now(), time.monotonic(), log.state

    def shorten_stored_waits(self) -> None:
        """After a restart: whatever the clock says, no wait has more left than its length."""
        for task in self._log.state.tasks.in_progress():
            if isinstance(sleep := task.phase, Sleeping):
                self._move(task, sleep, self._clock.now() + timedelta(seconds=sleep.seconds))

    def check(self) -> None:
        """Move the waits that were there at the last check, if the clock has gone back since."""
        log, (then, counted, before) = self._log, self._last
        now, count, state = self._clock.now(), time.monotonic(), log.state
        if now < then:
            step = then - now + timedelta(seconds=count - counted)
            log.notice(f"The clock was set back by {format_duration(step.total_seconds())}.")
            for task in before.tasks.in_progress():
                sleep, current = task.phase, state.tasks.get(task.id)
                if isinstance(sleep, Sleeping) and current and current.phase == sleep:
                    self._move(task, sleep, sleep.wake_at - step)
            if (retry := before.quirks.not_before) and retry == state.quirks.not_before:
                log.record(ev.QuirksLearnt(quirks=replace(state.quirks, not_before=retry - step)))
        self._last = now, count, log.state

    def _move(self, task: Task, sleep: Sleeping, earlier: datetime) -> None:
        if earlier < sleep.wake_at:
            self._log.record(
                ev.WaitStarted(
                    task_id=task.id, wake_at=earlier, seconds=sleep.seconds, job=sleep.job
                )
            )
