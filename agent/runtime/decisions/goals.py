"""Decide what a goal needs besides its own tasks: a plan, a repair, a review, a result, an end."""

from collections.abc import Container
from dataclasses import replace
from datetime import datetime
from itertools import count
from typing import Annotated, Any

from pydantic import BaseModel, Field, StringConstraints, ValidationError, model_validator

from agent.common.errors import Pause, explain
from agent.common.redaction import Redactor
from agent.common.text import one_line, shorten, some_of
from agent.common.times import format_duration, is_correction, next_cycle
from agent.llm.interface import Reply
from agent.llm.schema_calls import loads_reply
from agent.runtime import actions
from agent.runtime.actions import Action, Record
from agent.runtime.prompts import feedback, has_budget_to_look, looking_tools
from agent.state import events as ev
from agent.state import queries
from agent.state.conclusion import answer_of, doubts_of, warnings_of
from agent.state.model import AgentState, Call, Stop
from agent.state.queries import is_finished
from agent.state.readiness import Wait
from agent.state.task import Definition, Source, Task, TaskRole

LONGEST_DESCRIPTION = 4000
TRIES = 4
MOST_TASKS = 200
MOST_FAILED_CYCLES = 3  # in a row; a single failure should not end a schedule


def next_agent_action(
    state: AgentState, now: datetime, *, inputs_checked: bool = True
) -> Action | Wait | Stop:
    """Decide what the agent does when no task is running, can start or waits.

    `inputs_checked` says that the stale tasks were looked for after the last one ended.
    """
    every, check = state.options.every, state.options.check
    if pause := state.watched.pause:
        return Record(pause=pause)
    if state.unheard and not every and is_finished(state):
        return Record([ev.GoalsAdded()])
    if state.unheard and not every and (failed := _failed_check(state)):
        result = "The model first works on what you told it, and the check runs after that."
        return Record([ev.TaskFinished(task_id=failed.id, status="skipped", result=result)])
    if queries.is_planning(state):
        looks = queries.open_calls(state, None)
        return actions.Look(looks[0]) if looks else actions.PlanGoal()
    if check not in (None, state.goal_checked) and is_finished(state):
        # The last task was skipped, its own check may have run beside others, or --check is new.
        name = queries.unused_id(state)
        task = Definition(id=name, description="Check the goal", run=check, repeatable=True)
        return Record([ev.TaskAdded(task=task)])
    if is_finished(state) and state.cycle.next_at is None:
        if added := review(state) or output(state):
            return added
        if not inputs_checked:
            return actions.CheckInputs()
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


class _Step(BaseModel, defer_build=True):
    description: Annotated[
        str, StringConstraints(strip_whitespace=True, min_length=1, max_length=LONGEST_DESCRIPTION)
    ]
    after: list[int] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_bare_string(cls, given: Any) -> Any:
        return {"description": given} if isinstance(given, str) else given


class _Plan(BaseModel, defer_build=True):
    tasks: list[_Step] = Field(min_length=1, max_length=MOST_TASKS)


def refusal_to_look(state: AgentState, call: Call, tools: Container[str], budget: int) -> str:
    """Say why the planner's call may not run, or return the empty string if it may."""
    if call.name not in (allowed := looking_tools(state, tools)):
        return feedback.ONLY_LOOKING.format(", ".join(allowed))
    if call.fault:
        return feedback.UNUSABLE_CALL.format(call.fault)
    return "" if has_budget_to_look(state, budget) else feedback.NO_ROOM_TO_LOOK


def after_plan(state: AgentState, reply: Reply) -> Record:
    """Turn the reply, which `state` has already, into tasks, or send it back with its fault."""
    try:
        return Record([ev.Planned(tasks=_tasks(state, _read(reply)))])
    except ValueError as error:
        fault = explain(error) if isinstance(error, ValidationError) else str(error)
    tries = sum(
        one.role == "assistant" and not one.calls for one in queries.messages_of(state, None)
    )
    stuck = Pause("stuck", f"The model gave no valid plan in {TRIES} tries: {fault}")
    return Record(
        [ev.Prompted(task_id=None, text=feedback.BAD_PLAN.format(fault))],
        "A content filter stopped the model's plan." if reply.filtered else "",
        None if tries % TRIES else stuck,
    )


def repair(state: AgentState) -> Record | None:
    """Add a repair for the first failed task of a model that has not had one."""
    if not (due := queries.due_for_repair(state)):
        return None
    task, defined = due[0], due[0].definition
    followers = state.tasks.graph.followers.get(task.id) or ()
    added = Definition(
        id=_unused_id(state, "repair"),
        description=f"Repair the failed {task.id}: {one_line(task.description, 300)}",
        before=tuple(dict.fromkeys((task.id, *followers, *defined.before))),
        allow_failure=True,  # if it fails, the other task is still the failed one
        executor=defined.executor,
        resources=defined.resources,
        sandbox=defined.sandbox,
        source="model",
        role="repair",
    )
    return Record([ev.TaskAdded(task=added)])


def retry_after_repair(state: AgentState, task: Task) -> list[ev.Event]:
    """Retry the failed task if its repair has changed a file, though it did not ask to."""
    failed = state.tasks.get(task.repair_of)
    if not (failed and failed.can_be_repaired) or failed.denied:  # no file can cause a denial
        return []
    called = {call.name for call in queries.successful_calls(queries.messages_of(state, task.id))}
    if called.isdisjoint(queries.WRITING) and task.id not in state.tasks.graph.delegates:
        return []
    reason = "It has changed files, or delegated work."
    return [ev.TaskEdited(task=failed.definition, changed=(), by=task.id, reason=reason)]


def review(state: AgentState) -> Record | None:
    """Add a review task once the goal's tasks are done and its check has passed."""
    recovery = state.recovery
    is_due = recovery.unreviewed and recovery.reviews < queries.most_reviews(state)
    if not (is_due and queries.has_a_real_model(state)):
        return None
    return _closing_task(state, "review", "Review the work on this goal, and give its answer")


def output(state: AgentState) -> Record | None:
    """Add a task that produces the typed result, if the last task did not."""
    if not queries.lacks_its_output(state) or state.recovery.output_asked:
        return None
    return _closing_task(state, "output", "Give the result of this goal, whose work is done")


def _read(reply: Reply) -> _Plan:
    if reply.filtered:
        raise ValueError("the provider's content filter stopped it")
    try:
        found = loads_reply(reply.text, "tasks")
    except ValueError as error:
        if reply.cut_off:
            raise ValueError("it was cut off, so make it shorter") from None
        raise ValueError(f"it is not JSON ({error})") from None
    return _Plan.model_validate(Redactor().value(found))


def _tasks(state: AgentState, plan: _Plan) -> tuple[Definition, ...]:
    tasks: list[Definition] = []
    for place, step in enumerate(plan.tasks):
        after: tuple[str, ...] = (tasks[-1].id,) if tasks else ()
        if step.after is not None and state.options.parallel > 1:
            if not all(1 <= number <= place for number in step.after):
                raise ValueError(f"`after` of task {place + 1} should name only earlier tasks")
            after = tuple(tasks[number - 1].id for number in step.after)
        name, description = queries.unused_id(state, place), step.description
        if state.quirks.small and len(plan.tasks) == 1:  # its rewording loses and invents details
            description = shorten(state.goals[state.goals_planned], LONGEST_DESCRIPTION)
        tasks.append(Definition(id=name, description=description, after=after, source="model"))
    return tuple(tasks)


def _closing_task(state: AgentState, role: TaskRole, order: str) -> Record:
    name, description = _unused_id(state, role), f"{order}: {one_line(state.goals[-1], 300)}"
    source: Source = "model" if role == "review" else "person"
    added = Definition(id=name, description=description, source=source, role=role)
    return Record([ev.TaskAdded(task=added)])


def _unused_id(state: AgentState, role: str) -> str:
    return next(name for n in count(1) if (name := f"{role}-{n}") not in state.tasks)


def _failed_check(state: AgentState) -> Task | None:
    """Return the task that only runs --check, if its failure is all that holds the agent up."""
    left = [task for task in state.tasks.values() if not task.done]
    is_it = len(left) == 1 and queries.is_check_task(state.options, left[0].definition)
    return left[0] if is_it and queries.has_a_real_model(state) else None


def _ending(state: AgentState) -> Stop:
    if is_finished(state) and not state.options.every and (doubts := doubts_of(state)):
        return Stop(status="paused", reason="unverified", detail="\n".join(doubts), exit_code=3)
    if is_finished(state):
        return Stop(status="completed", reason="done", exit_code=0)
    failed = [name for name in queries.to_retry(state) if state.tasks[name].parent is None]
    blocked = sum(task.status == "pending" for task in state.tasks.values())
    detail = f"Failed: {some_of(failed, 10)}." if failed else "The tasks left wait for each other."
    if failed and blocked:
        detail += f" Not run, for that reason: {blocked} more."
    return Stop(status="failed", reason="task", detail=detail, exit_code=1)


def _end_cycle(state: AgentState, due: datetime) -> actions.EndCycle | Stop:
    ending = _ending(state)
    if ending.status == "failed" and state.cycle.failed_before + 1 >= MOST_FAILED_CYCLES:
        detail = f"{ending.detail} {MOST_FAILED_CYCLES} cycles in a row have failed."
        return replace(ending, detail=detail)
    answer, warnings = answer_of(state) or "", tuple(warnings_of(state))
    doubts = tuple(f"Unverified: {one}" for one in doubts_of(state)) if is_finished(state) else ()
    ended = ev.CycleEnded(
        next_at=due, fault=ending.detail, answer=answer, warnings=warnings, doubts=doubts
    )
    return actions.EndCycle(ending, ended)


def _due(state: AgentState, every: str, now: datetime) -> datetime:
    created = state.identity.created_at
    began = state.cycle.began_at or created
    return next_cycle(every, created, now if is_correction(every, began - now) else began)
