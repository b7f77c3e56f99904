"""When a worker should next run an agent that nothing is running."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

from agent.state import events as ev
from agent.state.base import Frozen
from agent.state.model import AgentState, Stop
from agent.state.queries import is_planning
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
    temporal_queue: str | None = None
    progress: int = 0  # rises with each model call and command

    @property
    def is_planned(self) -> bool:
        return self.polls or self.at is not None

    def is_on(self, queue: str | None) -> bool:
        """Whether it is for the workers of this Temporal queue or, given None, of its folder."""
        if queue is None:
            return not self.on_temporal
        return self.on_temporal and self.temporal_queue in (queue, None)

    def is_due(self, now: datetime) -> bool:
        return self.polls or (self.at is not None and self.at <= now)


def next_run(state: AgentState, unread: Sequence[ev.Event] = ()) -> NextRun:
    stop, progress = state.stop, state.usage.steps + state.jobs_made
    on_temporal, queue = state.options.temporal is not None, state.options.temporal_queue
    never = NextRun(on_temporal=on_temporal, temporal_queue=queue, progress=progress)
    if stop is None or stop.status == "crashed" or stop == QUEUED:
        return replace(never, at=state.updated_at)
    has_a_skip = any(isinstance(message, ev.TaskSkipped) for message in unread)
    if stop.status == "interrupted" or (has_failed(state) and not has_a_skip):
        return never
    sent = [message.at for message in unread]
    if stop.reason in ("redo", "undo"):  # the person has held it back since the earlier ones
        sent = [at for at in sent if at > state.updated_at]
    if sent:
        return replace(never, at=min(sent))
    # Other tasks go on beside a request. Any other pause for a person holds the whole agent.
    is_held = stop.exit_code == 3 and stop.reason not in ("approval", "question")
    is_held |= any(request.kind == "unrecorded" for request in state.requests)
    if is_held or stop.status == "completed":
        return never
    ready = readiness(state, state.updated_at)
    is_temporary = stop.exit_code == 75 and (stop.status == "paused" or not ready.until)
    return replace(never, at=ready.until, polls=is_temporary or bool(ready.jobs))


def has_failed(state: AgentState) -> bool:
    """For good: after a failed cycle there may be another."""
    return bool(state.stop and state.stop.status == "failed" and not state.cycle.next_at)


def is_stopped(state: AgentState) -> bool:
    """Whether a person has stopped the agent, and nobody has resumed it since."""
    stop = state.stop
    return stop is not None and (stop.status, stop.reason) == ("interrupted", "stopped")


def has_no_work_left(state: AgentState) -> bool:
    if state.stop and state.stop.status == "completed":
        return not is_planning(state)
    return has_failed(state)


def has_ended(state: AgentState) -> bool:
    return has_no_work_left(state) or bool(state.stop and state.stop.status == "interrupted")
