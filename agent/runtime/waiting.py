"""Waiting is a stored time, so it costs nothing and outlives the process."""

from collections.abc import Callable
from datetime import datetime

from agent.runtime.clock_changes import ClockWatch
from agent.runtime.session import Session
from agent.state.durations import format_time
from agent.state.model import AgentState, Stop


class NotReadyError(Exception):
    """With --no-wait: nothing more can be done now."""

    exit_code = 75

    def __init__(self, reason: str, detail: str) -> None:
        self.reason = reason
        self.stop = Stop(status="sleeping", reason=reason, detail=detail, exit_code=self.exit_code)


async def sleep(
    session: Session, reason: str, what: str, until: Callable[[AgentState], datetime | None]
) -> None:
    """By the wall clock, which goes on while a laptop is suspended. Mail can move the time."""
    clock_watch = ClockWatch(session)
    while (due := until(session.state)) and due > session.backends.clock.now():
        await doze(session, reason, what, due)
        clock_watch.check()


async def doze(session: Session, reason: str, what: str, due: datetime) -> None:
    """A short part of a wait."""
    clock, waiting = session.backends.clock, f"Waiting for {what}, until {format_time(due)}."
    if (seconds := (due - clock.now()).total_seconds()) <= 0:
        return
    if session.no_wait:
        raise NotReadyError(reason, waiting)
    session.ledger.sync()  # a wait is stored before it is announced
    if session.notice_once(reason, f"{waiting} Ctrl+C is safe.", due):
        session.ledger.checkpoint()
    await session.attend(clock.sleep_briefly(seconds))
