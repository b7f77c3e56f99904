"""A task's next action. It needs nothing that a restart loses, so resuming is no special case."""

from collections.abc import Mapping
from datetime import datetime

from agent.errors import Pause
from agent.runtime.actions import (
    Action,
    AskModel,
    CancelCommand,
    ListItems,
    Record,
    RunCommand,
    Start,
)
from agent.runtime.decisions import approvals
from agent.runtime.decisions.calls import is_out_of_time, next_for_calls
from agent.runtime.decisions.commands import job_limit, new_job, with_its_item
from agent.runtime.decisions.endings import conclude, failed, finished
from agent.state import events as ev
from agent.state.attempt import Ending, Listed
from agent.state.model import AgentState, Request
from agent.state.queries import open_calls
from agent.state.readiness import Wait, wait_of
from agent.state.task import Task
from agent.state.words import some_of, tally
from agent.tools.declare import Tool


def next_action(
    state: AgentState, task: Task, now: datetime, tools: Mapping[str, Tool]
) -> Action | Wait:
    if (pause := state.watched.pause) and not task.job:  # a running command is still collected
        return Record(pause=pause)
    if task.status != "in_progress" or task.attempt is None:
        return _begin(state, task)
    if wait := wait_of(state, task, now):
        return wait
    if task.skip_reason:
        events = [finished(task, "skipped", task.skip_reason)]
        return CancelCommand(task.job, events) if task.job else Record(events)
    for request in state.requests:
        if request.task_id == task.id and request.call_id is None:
            return use_answer(state, request)
    if calls := open_calls(state, task.id):
        return next_for_calls(state, task, calls, now, tools)
    if task.job:
        return RunCommand(task, task.job)
    if task.attempt.ending:
        return conclude(state, task, task.attempt.ending)
    match task.kind:
        case "command":
            return _next_for_command(state, task, task.definition.run or "")
        case "sweep":
            return _next_for_sweep(state, task)
        case "model" if is_out_of_time(task):
            return Record(
                [failed(task, f"The task timed out after {task.definition.timeout:g} s.")]
            )
        case "model" if state.options.only_approved:
            return Record(pause=Pause("stopped", "The user has sent another message."))
        case "model":
            return AskModel(task)


def use_answer(state: AgentState, request: Request) -> Action:
    """To a request about a task as a whole: yes goes on, and no fails the task."""
    events: list[ev.Event] = [ev.AnswerUsed(number=request.number)]
    task = state.tasks.get(request.task_id)
    if task and request.approved and request.kind == "command" and task.is_sweep:
        events.append(ev.Released(task_id=task.id))
    if task and not request.approved and not task.done:
        result = f"Denied by the person. {request.reason}".strip()
        events.append(ev.TaskFinished(task_id=task.id, status="failed", result=result, denied=True))
        if task.job:
            return CancelCommand(task.job, events)
    return Record(events)


def after_reading_inputs(state: AgentState, task: Task, read: tuple[str, ...]) -> Record:
    """The attempt begins together with the request for any approval that it needs."""
    if task.status == "in_progress" and task.attempt:  # a stale command, approved already
        return Record([ev.TaskStarted(task_id=task.id, read=read)])
    # Tasks that an earlier attempt added and that never ran are removed: this one adds its own.
    added = (state.tasks.graph.added.get(task.id) or ()) if task.attempts else ()
    dropped = tuple(one.id for one in state.tasks.named(added) if not one.attempts)
    started = ev.TaskStarted(task_id=task.id, read=read, dropped=dropped)
    request = approvals.to_repeat(state, task) or approvals.to_start(state, task)
    return Record([started, *approvals.request_events(state, request)])


def _begin(state: AgentState, task: Task) -> Action:
    if task.revised:
        return _follow_the_plan(state, task)
    if task.kind == "command" and (pause := job_limit(state)):
        return Record(pause=pause)
    return Start(task)


def _follow_the_plan(state: AgentState, task: Task) -> Record:
    """Before a task starts again, it takes on the plan file's current definition."""
    if task.revised == "removed":
        return Record([finished(task, "skipped", "It has left the plan.")])
    if (sweep := state.tasks.get(task.parent)) and sweep.status == "skipped":
        return Record([finished(task, "skipped", "Its sweep was skipped.")])
    return Record([ev.TasksReopened(task_ids=(task.id,), revised=True)])


def _next_for_command(state: AgentState, task: Task, line: str) -> Action:
    if task.revised:
        return _follow_the_plan(state, task)
    if task.stale:  # it will read its inputs as they are now
        return Start(task)
    try:
        return new_job(state, task, with_its_item(task, line), task.definition.timeout)
    except (LookupError, ValueError) as error:  # the plan has changed since its sweep was listed
        return Record([failed(task, f"Its item does not fit the command: {error}.")])


def _next_for_sweep(state: AgentState, sweep: Task) -> Action:
    """List its items, ask once for all of them, and sum up when its members have ended."""
    if not isinstance(sweep.phase, Listed):
        return ListItems(sweep)
    members = state.tasks.members_of(sweep.id)
    if not sweep.phase.released:
        to_run = [
            one for one in members if one.status == "pending" or (one.attempt and one.revised)
        ]
        request = approvals.to_start_members(state, sweep, to_run) if to_run else None
        return Record(approvals.request_events(state, request) or [ev.Released(task_id=sweep.id)])
    result = f"{tally(state.tasks.statuses(sweep.id))}."
    if failures := [one.id for one in members if one.status == "failed"]:
        result += f" Failed: {some_of(failures)}."
    ending = Ending(status="completed" if all(m.done for m in members) else "failed", result=result)
    return Record([ev.EndingProposed(task_id=sweep.id, ending=ending)])
