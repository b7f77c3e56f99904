"""Say whether a task or an agent can go on and, if not, until when or on what it waits."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from heapq import heappop, heappush
from typing import Literal, NamedTuple

from agent.state import events as ev
from agent.state.attempt import Job, Listed
from agent.state.base import Frozen
from agent.state.model import AgentState, Request, Stop
from agent.state.queries import (
    awaited_job,
    awaits_a_delegate,
    is_planning,
    open_calls,
    unanswered,
    wake_at,
)
from agent.state.task import Task, Tasks

# These can change any number of tasks, or their order.
_REBUILDS_INDEX = (
    ev.StateSnapshot,
    ev.Planned,
    ev.PlanRead,
    ev.Swept,
    ev.Redone,
    ev.TaskEdited,
    ev.TaskSkipped,
    ev.TasksReopened,
    ev.CycleStarted,
)
# What an agent is opened for: a run by hand, --queue, or a run by either kind of worker.
Role = Literal["run", "submit", "worker", "temporal"]
BY_A_WORKER = ("worker", "temporal")
QUEUED = Stop(status="paused", reason="queued", detail="It waits for a worker.", exit_code=75)


@dataclass(frozen=True)
class Wait:
    on: Literal["person", "time", "members", "delegate"]
    until: datetime | None = None


def wait_of(state: AgentState, task: Task, now: datetime) -> Wait | None:
    """Return what a task in progress waits for, or None if it can go on."""
    if task.skip_reason and not task.is_sweep:
        return None
    if any(one.task_id == task.id and _blocks(state, one) for one in state.requests):
        return Wait("person")
    if task.wake_at and task.wake_at > now and not awaited_job(state, task):
        return Wait("time", task.wake_at)
    if isinstance(task.phase, Listed) and task.is_released:
        members = state.tasks.statuses(task.id)
        return Wait("members") if members["pending"] or members["in_progress"] else None
    return Wait("delegate") if awaits_a_delegate(state, task) else None


def blocking_request(state: AgentState) -> Request | None:
    """Return the oldest request that holds a task up."""
    return next((request for request in state.requests if _blocks(state, request)), None)


def _blocks(state: AgentState, request: Request) -> bool:
    """Return whether a request holds its task up. One about a later call does not yet."""
    if request.approved is not None or request.call_id is None:
        return request.approved is None
    return any(call.id == request.call_id for call in open_calls(state, request.task_id or "")[:1])


class Scheduler:
    """The scheduler picks the next task, at a cost that does not depend on the size of the plan.

    Its indexes are derived from the state, kept current from events, and never stored.
    """

    def __init__(self) -> None:
        self._index: _Index | None = None
        self._changed: dict[str, None] = {}  # ids, in order
        self._has_user_input = False  # which may end any task's wait

    def observe(self, event: ev.Event) -> None:
        if isinstance(event, _REBUILDS_INDEX) or (
            isinstance(event, ev.TaskStarted) and event.dropped
        ):
            self._index = None
        elif isinstance(event, ev.TaskEvent):
            self.reconsider(event.task_id)
        elif isinstance(event, ev.TaskAdded):
            self.reconsider(event.task.id)
        elif isinstance(event, ev.Answered | ev.AnswerUsed | ev.Told):
            self._has_user_input = True

    def reconsider(self, task_id: str) -> None:
        self._changed[task_id] = None

    def ready(self, state: AgentState, now: datetime, busy: Container[str] = ()) -> Iterator[Task]:
        """Yield the tasks in progress that wait for nothing, and then those that can start.

        A task that is yielded or `busy` is dropped until its next event, or until `reconsider`.
        """
        index, tasks, seen = self._update(state.tasks), state.tasks, set()
        while (timer := self.next_timer(state)) and timer[0] <= now:
            index.queue(tasks[heappop(index.timers)[1]], tasks)
        while index.candidates:
            rank, _, name = heappop(index.candidates)
            if name in busy or name in seen or rank != index.rank(task := tasks[name], tasks):
                continue
            seen.add(name)
            if task.status == "pending" or not (wait := wait_of(state, task, now)):
                yield task
            elif wait.until:
                heappush(index.timers, (wait.until, name))

    def next_timer(self, state: AgentState) -> tuple[datetime, str] | None:
        """Return the first task to wake, of those that `ready` has found asleep."""
        timers = self._index.timers if self._index else []
        while timers and state.tasks[timers[0][1]].wake_at != timers[0][0]:
            heappop(timers)
        return timers[0] if timers else None

    def _update(self, tasks: Tasks) -> "_Index":
        if self._index is None:
            self._index = _Index(tasks)
        else:
            waiting = tasks.in_progress() if self._has_user_input else []
            for task in (*filter(None, map(tasks.get, self._changed)), *waiting):
                self._index.update(task, tasks)
        self._changed, self._has_user_input = {}, False
        return self._index


class _Index:
    def __init__(self, tasks: Tasks) -> None:
        self.candidates: list[tuple[int, int, str]] = []  # a heap of rank, place and id
        self.timers: list[tuple[datetime, str]] = []  # a heap
        self._places: dict[str, int] = {}
        self._dependants = defaultdict[str, list[str]](list)
        self._unmet = Counter[str]()  # how many tasks each one waits for
        self._unfinished: set[str] = set()
        self._sweeps: dict[str, tuple[bool, bool]] = {}  # whether each is released, and done
        every = tasks.values()
        for task in every:
            self._add(task)
        for task in every:
            self._set_done(task, tasks)
            if task.is_sweep:
                self._sweeps[task.id] = task.is_released, task.done
        for task in every:
            self.queue(task, tasks)

    def update(self, task: Task, tasks: Tasks) -> None:
        if task.id not in self._places:
            self._add(task)
        waiting = task.definition.added_by if task.is_delegate else task.parent
        for name in (task.id, waiting, *self._set_done(task, tasks)):
            if affected := tasks.get(name):
                self.queue(affected, tasks)
        if task.is_sweep and self._sweeps.get(task.id) != (task.is_released, task.done):
            self._sweeps[task.id] = task.is_released, task.done
            for member in tasks.members_of(task.id):
                self.update(member, tasks)

    def queue(self, task: Task, tasks: Tasks) -> None:
        if task.id in self._places and (rank := self.rank(task, tasks)) is not None:
            heappush(self.candidates, (rank, self._places[task.id], task.id))

    def rank(self, task: Task, tasks: Tasks) -> int | None:
        """Return the task's priority, or None if it has ended or cannot start yet."""
        if task.status == "in_progress":
            return 0
        if task.status != "pending" or self._unmet[task.id]:
            return None
        if (sweep := tasks.get(task.parent)) and not sweep.is_released:
            return None
        return 1 if (sweep or task).is_delegate else 2  # a task that has begun waits for it

    def _add(self, task: Task) -> None:
        name, defined = task.id, task.definition
        self._places[name] = len(self._places)
        edges = [*((one, name) for one in defined.after), *((name, one) for one in defined.before)]
        for earlier, later in edges:
            self._dependants[earlier].append(later)
            self._unmet[later] += earlier in self._unfinished

    def _set_done(self, task: Task, tasks: Tasks) -> list[str]:
        """Return the tasks whose wait has changed. A skipped task passes its own wait on."""
        changed, queue = list[str](), [task]
        for one in queue:
            holds = not one.done or (one.status == "skipped" and self._unmet[one.id] > 0)
            if holds != (one.id in self._unfinished):
                self._unfinished ^= {one.id}
                dependants = self._dependants.get(one.id, [])
                for name in dependants:
                    self._unmet[name] += 1 if holds else -1
                changed += dependants
                queue += (t for t in map(tasks.get, dependants) if t and t.status == "skipped")
        return changed


class Readiness(NamedTuple):
    can_go_on: bool  # without waiting for any of the below
    is_due: bool  # the time that it waited for has come
    until: datetime | None
    requests: list[Request]
    jobs: list[Job]  # that tasks wait for


def readiness(state: AgentState, now: datetime) -> Readiness:
    """Give the one answer on which --list, --health, workers and an idle resume all rest."""
    until, requests = wake_at(state), unanswered(state)
    jobs = [job for task in state.tasks.in_progress() if (job := awaited_job(state, task))]
    can_go_on = is_due = until is not None and until <= now
    is_held = state.cycle.next_at or state.quirks.not_before or len(jobs) >= state.options.parallel
    if not (is_due or is_held or any(request.kind == "unrecorded" for request in requests)):
        can_plan = is_planning(state) and not state.tasks.in_progress()
        ready = Scheduler().ready(state, now)
        can_go_on = can_plan or any(not awaited_job(state, task) for task in ready)
    return Readiness(can_go_on, is_due, until, requests, jobs)


class NextRun(Frozen):
    """A worker next runs an idle agent at this time. It is cached, so it has no `now`."""

    at: datetime | None = None
    polls: bool = False  # it waits for what gives no time, such as a command or a provider
    on_temporal: bool = False
    temporal_queue: str | None = None
    progress: int = 0  # rises with each model call and command

    @property
    def is_planned(self) -> bool:
        return self.polls or self.at is not None

    def is_on(self, queue: str | None) -> bool:
        """Return whether the agent is on this Temporal queue or, given None, in its folder's."""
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
    """Return whether the agent has failed for good, with no further cycle to come."""
    return bool(state.stop and state.stop.status == "failed" and not state.cycle.next_at)


def is_stopped(state: AgentState) -> bool:
    """Return whether a person or a provider's monitor has stopped it, so only a resume goes on."""
    how = state.stop and (state.stop.status, state.stop.reason)
    return how in (("interrupted", "stopped"), ("paused", "safety"))


def has_no_work_left(state: AgentState) -> bool:
    if state.stop and state.stop.status == "completed":
        return not is_planning(state)
    return has_failed(state)


def has_ended(state: AgentState) -> bool:
    return has_no_work_left(state) or bool(state.stop and state.stop.status == "interrupted")
