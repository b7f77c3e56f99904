"""`--every`: when the work is done, the agent rests and then does it again."""

from dataclasses import replace
from datetime import datetime

from agent.runtime.session import Session
from agent.runtime.waiting import NotReadyError, doze
from agent.state import events as ev
from agent.state.durations import format_duration, format_time
from agent.state.model import Stop
from agent.state.schedule import is_correction, next_cycle
from agent.views import markdown

MOST_FAILED_CYCLES = 3  # in a row; one bad day should not end a campaign


async def go_round(session: Session, every: str, ending: Stop) -> Stop | None:
    """None once the next cycle has begun."""
    cycle = session.state.cycle
    failed = ending.status == "failed"
    if cycle.next_at is None:
        if failed and cycle.failed_before + 1 >= MOST_FAILED_CYCLES:
            detail = f"{ending.detail} {MOST_FAILED_CYCLES} cycles in a row have failed."
            return replace(ending, detail=detail)
        due = _due(session, every)
        markdown.write(session, ending)
        session.record(ev.CycleEnded(next_at=due, fault=ending.detail if failed else ""))
        if session.no_wait and failed:
            return ending
        if session.no_wait:  # even if the next is due: cycles that overrun would never let it exit
            raise NotReadyError(
                "schedule", f"Waiting for the next cycle, until {format_time(due)}."
            )
    while (next_at := session.state.cycle.next_at) and next_at > session.backends.clock.now():
        if (due := _due(session, every)) < next_at:
            session.ledger.notice("The clock was set back, so the next cycle is due sooner.")
            session.record(ev.CycleEnded(next_at=due))
        await doze(session, "schedule", "the next cycle", min(due, next_at))
    now = session.backends.clock.now()
    late = (now - (session.state.cycle.next_at or now)).total_seconds()
    session.record(ev.CycleStarted(late=format_duration(late) if late >= 1.5 else ""))
    return None


def _due(session: Session, every: str) -> datetime:
    born, now = session.state.identity.created_at, session.backends.clock.now()
    began = session.state.cycle.began_at or born
    return next_cycle(every, born, now if is_correction(every, began - now) else began)
