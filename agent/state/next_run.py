"""When a worker should next run an agent that nothing is running."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

from agent.state.base import Frozen
from agent.state.model import AgentState, Stop
from agent.state.readiness import readiness

# What an agent is opened for: a run by hand, --queue, or a run by either kind of worker.
Role = Literal["run", "submit", "worker", "temporal"]
BY_A_WORKER = ("worker", "temporal")
QUEUED = Stop(status="paused", reason="queued", detail="It waits for a worker.", exit_code=75)


@dataclass(frozen=True, kw_only=True, slots=True)
class NextRun(Frozen):
    """It is cached, so it does not depend on the time."""

    at: datetime | None = None
    polls: bool = False  # it waits for what gives no time, such as a command or a provider
    on_temporal: bool = False
    progress: int = 0  # rises with each model call and command

    @property
    def is_planned(self) -> bool:
        return self.polls or self.at is not None

    def is_due(self, now: datetime) -> bool:
        return self.polls or (self.at is not None and self.at <= now)


def next_run(
    state: AgentState, message_at: datetime | None = None, *, has_a_skip: bool = False
) -> NextRun:
    """`message_at` is when its oldest unread message was sent."""
    stop, progress = state.stop, state.usage.steps + state.jobs_made
    never = NextRun(on_temporal=state.options.temporal is not None, progress=progress)
    if stop is None or stop.status == "crashed" or stop.reason == QUEUED.reason:
        return replace(never, at=state.updated_at)
    has_failed = stop.status == "failed" and not state.cycle.next_at  # a failed cycle has a next
    if stop.status == "interrupted" or (has_failed and not has_a_skip):
        return never
    if message_at:
        return replace(never, at=message_at)
    # Other tasks go on beside a request. Any other pause for a person holds the whole agent.
    is_held = stop.exit_code == 3 and stop.reason not in ("approval", "question")
    is_held |= any(request.kind == "unrecorded" for request in state.requests)
    if is_held or stop.status == "completed":
        return never
    ready = readiness(state, state.updated_at)
    is_temporary = stop.exit_code == 75 and (stop.status == "paused" or not ready.until)
    return replace(never, at=ready.until, polls=is_temporary or bool(ready.jobs))
