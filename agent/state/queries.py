"""Questions that state alone answers."""

from collections.abc import Iterable
from datetime import datetime

from agent.state.model import AgentState, Call, Job, Message, Request, Task


def messages_of(state: AgentState, task_id: str | None) -> list[Message]:
    return [message for message in state.transcript if message.task_id == task_id]


def open_calls(state: AgentState, task_id: str) -> list[Call]:
    """The calls of the task's latest reply that have no result yet."""
    answered = set()
    for message in reversed(state.transcript):
        if message.task_id != task_id:
            continue
        if message.role != "tool":
            return [call for call in message.calls if call.id not in answered]
        answered.add(message.call_id)
    return []


def in_progress(state: AgentState) -> list[Task]:
    return [task for task in state.tasks.values() if task.status == "in_progress"]


def to_retry(state: AgentState) -> tuple[str, ...]:
    return tuple(t.id for t in state.tasks.values() if t.status == "failed" and not t.done)


def count_done(state: AgentState) -> int:
    return sum(task.done for task in state.tasks.values())


def is_planning(state: AgentState) -> bool:
    return state.goals_planned < len(state.goals)


def is_finished(state: AgentState) -> bool:
    return not is_planning(state) and all(task.done for task in state.tasks.values())


def last_result(state: AgentState) -> str | None:
    results = (task.result for task in reversed(state.tasks.values()) if not task.parent)
    return next((result for result in results if result is not None), None)


def wake_at(state: AgentState) -> datetime | None:
    """The earliest of the times that it waits for."""
    waits = (task.work.wake_at for task in state.tasks.values() if task.work)
    return min(filter(None, (*waits, state.cycle.next_at, state.quirks.not_before)), default=None)


def tasks_for_a_model(state: AgentState) -> list[Task]:
    return [task for task in state.tasks.values() if task.run is None and not task.done]


def needs_a_model(state: AgentState) -> bool:
    """Whether anything but commands is left to do, now or in later cycles."""
    if not state.options.every:
        return is_planning(state) or bool(tasks_for_a_model(state))
    has_a_goal_to_plan = state.plan_source is None or len(state.goals) > 1
    return has_a_goal_to_plan or any(task.run is None for task in state.tasks.values())


def unanswered(state: AgentState) -> list[Request]:
    return [request for request in state.requests if request.approved is None]


def live_jobs(state: AgentState) -> list[Job]:
    return [task.work.job for task in state.tasks.values() if task.work and task.work.job]


def unused_id(state: AgentState, offset: int = 0) -> str:
    """An id for the task `offset` places after the next new one."""
    name = f"task-{sum(not task.parent for task in state.tasks.values()) + 1 + offset}"
    while name in state.tasks:
        name += "b"
    return name


def unpaired(messages: Iterable[Message]) -> str | None:
    """The id of a result without its call, or of a call that was left without a result."""
    waiting: list[str | None] = []
    for message in messages:
        if message.role != "tool":
            if waiting:
                return waiting[0]
            waiting = [call.id for call in message.calls]
        elif message.call_id in waiting:
            waiting.remove(message.call_id)
        else:
            return str(message.call_id)
    return None
