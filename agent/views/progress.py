"""`Agent.progress`: the part of an agent's state that a live display needs."""

from collections import Counter
from datetime import datetime
from typing import Any

from agent.state.background import handle_of
from agent.state.durations import format_time
from agent.state.limits import Limit, limits
from agent.state.model import AgentState
from agent.state.queries import awaited_job, is_finished, open_calls, unanswered
from agent.state.task import Task
from agent.state.words import tally


class Progress:
    """A read-only view, which costs nothing to make. Tasks are as in `Outcome.tasks`."""

    def __init__(self, state: AgentState) -> None:
        self._state = state
        self.id: str = state.identity.id
        self.goal: str = state.goals[-1]
        self.model: str | None = state.connection.model if state.connection else None
        self.parallel: int = state.options.parallel
        self.steps: int = state.usage.steps
        self.tokens: int = state.usage.tokens
        self.cycle: int = state.cycle.number
        self.next_cycle_at: datetime | None = state.cycle.next_at
        self.tasks_total: int = len(state.tasks)

    @property
    def tasks_done(self) -> int:
        return self._state.tasks.count_done

    @property
    def finished(self) -> bool:
        return is_finished(self._state)

    @property
    def limits(self) -> list[Limit]:
        return limits(self._state)

    def task(self, id: str) -> dict[str, Any] | None:
        return task.shown if (task := self._state.tasks.get(id)) else None

    def tasks(self) -> list[dict[str, Any]]:
        return [task.shown for task in self._state.tasks.values()]

    def active(self) -> list[str]:
        """The ids of the tasks in progress."""
        return [task.id for task in self._state.tasks.in_progress()]

    def activity(self, id: str) -> str:
        """What a task in progress is doing, in a few words for a person."""
        return _activity(self._state, self._state.tasks[id])

    def position(self, id: str) -> int:
        """A task's place in the order of starting, from 1. The members of sweeps count."""
        tasks = self._state.tasks
        turn = tasks[id].turn
        later = sum(task.turn > turn for task in (*tasks.in_progress(), *tasks.latest_done()))
        if turn and later == self._state.tasks_started - turn and tasks[id].status != "pending":
            return len(tasks) - tasks.count("pending") - later  # without reading every task
        return 1 + sum(task.status != "pending" and task.turn < turn for task in tasks.values())

    def counts(self, sweep: str) -> Counter[str]:
        """How many of a sweep's members have each status."""
        return self._state.tasks.statuses(sweep)


def _activity(state: AgentState, task: Task) -> str:
    is_command = task.kind == "command"
    if job := task.job:
        number = f"job {job.native_id}: " if job.native_id else ""
        return number + (task.description if task.parent and is_command else job.command)
    if awaited := awaited_job(state, task):
        return f"waiting for {handle_of(awaited)}: {awaited.command}"
    if task.wake_at:
        return f"sleeping until {format_time(task.wake_at)}"
    if any(request.task_id == task.id for request in unanswered(state)):
        return "waiting for you"
    if task.is_sweep:
        return tally(state.tasks.statuses(task.id))
    calls = open_calls(state, task.id)
    return calls[0].name if calls else "starting" if is_command else "waiting for the model"
