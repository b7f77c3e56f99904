"""Can a task, or a whole agent, go on? If not, until when does it wait, or on what?"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from agent.state.attempt import Job, Listed
from agent.state.model import AgentState, Request
from agent.state.queries import awaited_job, is_planning, open_calls, unanswered, wake_at
from agent.state.task import Task
from agent.state.tasks import Tasks


@dataclass(frozen=True)
class Wait:
    on: Literal["person", "time", "members"]
    until: datetime | None = None


def wait_of(state: AgentState, task: Task, now: datetime) -> Wait | None:
    """Of a task in progress. None if it can go on."""
    if task.skip_reason and not task.is_sweep:
        return None
    if any(one.task_id == task.id and _blocks(state, one) for one in state.requests):
        return Wait("person")
    if task.wake_at and task.wake_at > now and not awaited_job(state, task):
        return Wait("time", task.wake_at)
    if isinstance(task.phase, Listed) and task.is_released:
        members = state.tasks.statuses(task.id)
        return Wait("members") if members["pending"] or members["in_progress"] else None
    return None


def blocking_request(state: AgentState) -> Request | None:
    """The oldest that holds a task up."""
    return next((request for request in state.requests if _blocks(state, request)), None)


def _blocks(state: AgentState, request: Request) -> bool:
    """One about a later call of a reply does not hold its task up yet."""
    if request.approved is not None or request.call_id is None:
        return request.approved is None
    return any(call.id == request.call_id for call in open_calls(state, request.task_id or "")[:1])


def runnable(state: AgentState, now: datetime) -> Iterator[Task]:
    """Those in progress that wait for nothing, and then those that can start.

    This reads every task. A run gets the same answer from its scheduler's indexes.
    """
    tasks = state.tasks
    left = [task for task in tasks.values() if not task.done]
    yield from (t for t in left if t.status == "in_progress" and not wait_of(state, t, now))
    held = _held_by(left, tasks)
    for task in (task for task in left if task.status == "pending" and task.id not in held):
        if not (sweep := tasks.get(task.parent)) or sweep.is_released:
            yield task


def _held_by(unfinished: list[Task], tasks: Tasks) -> set[str]:
    """The tasks that wait for these, directly or through a skipped task."""
    followers, held, queue = defaultdict[str, list[str]](list), set[str](), unfinished.copy()
    for task in tasks.values():
        for name in task.definition.after:
            followers[name].append(task.id)
    for task in queue:
        new = {*task.definition.before, *followers.get(task.id, ())} - held
        held |= new
        queue += (one for one in map(tasks.get, new) if one and one.status == "skipped")
    return held


@dataclass(frozen=True)
class Readiness:
    can_go_on: bool  # without waiting for any of the below
    is_due: bool  # the time that it waited for has come
    until: datetime | None
    requests: list[Request]
    jobs: list[Job]  # that tasks wait for


def readiness(state: AgentState, now: datetime) -> Readiness:
    """For --list, --health, and a resume that may have nothing to do."""
    until, requests = wake_at(state), unanswered(state)
    jobs = [job for task in state.tasks.in_progress() if (job := awaited_job(state, task))]
    can_go_on = is_due = until is not None and until <= now
    is_held = state.cycle.next_at or state.quirks.not_before or len(jobs) >= state.options.parallel
    if not (is_due or is_held or any(request.kind == "unrecorded" for request in requests)):
        can_plan = is_planning(state) and not state.tasks.in_progress()
        can_go_on = can_plan or any(not awaited_job(state, task) for task in runnable(state, now))
    return Readiness(can_go_on, is_due, until, requests, jobs)
