"""The agent's next action, for when no task is running, can start or waits."""

from dataclasses import replace
from datetime import datetime

from agent.runtime.actions import Action, CheckInputs, EndCycle, Look, PlanGoal, Record
from agent.runtime.decisions.recovery import output, review
from agent.state import events as ev
from agent.state.answer import answer_of, warnings_of
from agent.state.doubts import doubts_of
from agent.state.durations import format_duration
from agent.state.model import AgentState, Stop
from agent.state.queries import (
    has_a_real_model,
    is_finished,
    is_planning,
    open_calls,
    to_retry,
    unused_id,
)
from agent.state.readiness import Wait
from agent.state.sandbox_policy import is_check_task
from agent.state.schedule import is_correction, next_cycle
from agent.state.task import Definition, Task
from agent.state.words import some_of

MOST_FAILED_CYCLES = 3  # in a row; a single failure should not end a schedule


def next_agent_action(
    state: AgentState, now: datetime, *, inputs_checked: bool = True
) -> Action | Wait | Stop:
    """`inputs_checked` says that the stale tasks were looked for after the last one ended."""
    every, check = state.options.every, state.options.check
    if pause := state.watched.pause:
        return Record(pause=pause)
    if state.unheard and not every and is_finished(state):
        return Record([ev.GoalsAdded()])
    if state.unheard and not every and (failed := _failed_check(state)):
        result = "The model first works on what you told it, and the check runs after that."
        return Record([ev.TaskFinished(task_id=failed.id, status="skipped", result=result)])
    if is_planning(state):
        return Look(calls[0]) if (calls := open_calls(state, None)) else PlanGoal()
    if check not in (None, state.goal_checked) and is_finished(state):
        # The last task was skipped, or --check is new.
        task = Definition(
            id=unused_id(state), description="Check the goal", run=check, repeatable=True
        )
        return Record([ev.TaskAdded(task=task)])
    if (
        is_finished(state)
        and state.cycle.next_at is None
        and (added := review(state) or output(state))
    ):
        return added
    if is_finished(state) and state.cycle.next_at is None and not inputs_checked:
        return CheckInputs()
    if not every:
        return _ending(state)
    if state.cycle.next_at is None:
        return _end_cycle(state, _due(state, every, now))
    if state.cycle.next_at <= now:
        late = (now - state.cycle.next_at).total_seconds()
        return Record([ev.CycleStarted(late=format_duration(late) if late >= 1.5 else "")])
    if (due := _due(state, every, now)) < state.cycle.next_at:
        notice = "The clock was set back, so the next cycle is due sooner."
        return Record([ev.CycleEnded(next_at=due)], notice)
    return Wait("time", state.cycle.next_at)


def _failed_check(state: AgentState) -> Task | None:
    """The task that only runs the goal's check, if its failure is all that holds the agent up."""
    left = [task for task in state.tasks.values() if not task.done]
    is_it = len(left) == 1 and is_check_task(state.options, left[0].definition)
    return left[0] if is_it and has_a_real_model(state) else None


def _ending(state: AgentState) -> Stop:
    if is_finished(state) and not state.options.every and (doubts := doubts_of(state)):
        return Stop(status="paused", reason="unverified", detail="\n".join(doubts), exit_code=3)
    if is_finished(state):
        return Stop(status="completed", reason="done", exit_code=0)
    failed = [name for name in to_retry(state) if state.tasks[name].parent is None]
    blocked = sum(task.status == "pending" for task in state.tasks.values())
    detail = f"Failed: {some_of(failed, 10)}." if failed else "The tasks left wait for each other."
    if failed and blocked:
        detail += f" Not run, for that reason: {blocked} more."
    return Stop(status="failed", reason="task", detail=detail, exit_code=1)


def _end_cycle(state: AgentState, due: datetime) -> EndCycle | Stop:
    ending = _ending(state)
    if ending.status == "failed" and state.cycle.failed_before + 1 >= MOST_FAILED_CYCLES:
        detail = f"{ending.detail} {MOST_FAILED_CYCLES} cycles in a row have failed."
        return replace(ending, detail=detail)
    answer, warnings = answer_of(state) or "", tuple(warnings_of(state))
    doubts = tuple(f"Unverified: {one}" for one in doubts_of(state)) if is_finished(state) else ()
    ended = ev.CycleEnded(
        next_at=due, fault=ending.detail, answer=answer, warnings=warnings, doubts=doubts
    )
    return EndCycle(ending, ended)


def _due(state: AgentState, every: str, now: datetime) -> datetime:
    created = state.identity.created_at
    began = state.cycle.began_at or created
    return next_cycle(every, created, now if is_correction(every, began - now) else began)
