"""Waiting is a stored time, so it costs nothing and outlives the process."""

from collections.abc import Callable
from datetime import datetime

from agent.run.session import Session
from agent.state.durations import say_time
from agent.state.model import AgentState, Stop


class NotReadyError(Exception):
    """With --no-wait: nothing more can be done now."""

    def __init__(self, reason: str, detail: str) -> None:
        self.stop = Stop(status="sleeping", reason=reason, detail=detail, exit_code=75)


async def sleep(
    session: Session, reason: str, what: str, until: Callable[[AgentState], datetime | None]
) -> None:
    """By the wall clock, which goes on while a laptop is suspended. Mail can move the time."""
    clock, announced = session.world.clock, False
    while (due := until(session.state)) and due > clock.now():
        if session.no_wait:
            raise NotReadyError(reason, f"Waiting for {what}, until {say_time(due)}.")
        if not announced:
            announced = True
            session.ledger.checkpoint()
            session.ledger.notice(f"Waiting for {what}, until {say_time(due)}. Ctrl+C is safe.")
        await session.attend(clock.nap((due - clock.now()).total_seconds()))
