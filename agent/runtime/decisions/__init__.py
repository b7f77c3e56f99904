"""Pure functions of the state decide what to do next. None reads a disk, a clock or a model."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime

from agent.common.errors import Pause
from agent.common.text import one_line, some_of, tally
from agent.common.times import format_duration, is_correction, next_cycle
from agent.runtime import actions
from agent.runtime.actions import Action, Record
from agent.runtime.decisions import approvals, commands, planning
from agent.runtime.decisions.calls import is_out_of_time, next_for_calls
from agent.runtime.prompts import feedback
from agent.state import events as ev
from agent.state import queries
from agent.state.attempt import Attempt, Ending, Exit, Job, Listed
from agent.state.describe import answer_of, doubts_of, warnings_of
from agent.state.model import AgentState, Request, Stop
from agent.state.queries import is_finished
from agent.state.readiness import Wait, wait_of
from agent.state.revision import checks_each_item
from agent.state.task import Definition, Task
from agent.tools.declare import Tool

MOST_FAILED_CYCLES = 3  # in a row; a single failure should not end a schedule
MOST_FAILED_CHECKS = 3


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
        if added := planning.review(state) or planning.output(state):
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


def next_action(
    state: AgentState, task: Task, now: datetime, tools: Mapping[str, Tool]
) -> Action | Wait:
    """Decide a task's next step from stored state alone, so that a resume is no special case."""
    if (pause := state.watched.pause) and not task.job:  # a running command is still collected
        return Record(pause=pause)
    if task.status != "in_progress" or task.attempt is None:
        if task.revised:
            return _follow_the_plan(state, task)
        pause = commands.job_limit(state) if task.kind == "command" else None
        return Record(pause=pause) if pause else actions.Start(task)
    if wait := wait_of(state, task, now):
        return wait
    if task.skip_reason:
        events = [finished(task, "skipped", task.skip_reason)]
        return actions.CancelCommand(task.job, events) if task.job else Record(events)
    for request in state.requests:
        if request.task_id == task.id and request.call_id is None:
            return use_answer(state, request)
    if calls := queries.open_calls(state, task.id):
        return next_for_calls(state, task, calls, now, tools)
    if task.job:
        return actions.RunCommand(task, task.job)
    if task.attempt.ending:
        return _conclude(state, task, task.attempt.ending)
    match task.kind:
        case "command":
            return _next_for_command(state, task, task.definition.run or "")
        case "sweep":
            return _next_for_sweep(state, task)
        case "model" if is_out_of_time(task):
            return _failure(task, f"The task timed out after {task.definition.timeout:g} s.")
        case "model" if state.options.only_approved:
            return Record(pause=Pause("stopped", "The user has sent another message."))
        case "model":
            return actions.AskModel(task)


def use_answer(state: AgentState, request: Request) -> Action:
    """Act on the answer to a request about a whole task: yes goes on, and no fails the task."""
    events: list[ev.Event] = [ev.AnswerUsed(number=request.number)]
    task = state.tasks.get(request.task_id)
    if task and request.approved and request.kind == "command" and task.is_sweep:
        events.append(ev.Released(task_id=task.id))
    if task and not request.approved and not task.done:
        result = f"Denied by the person. {request.reason}".strip()
        events.append(ev.TaskFinished(task_id=task.id, status="failed", result=result, denied=True))
        if task.job:
            return actions.CancelCommand(task.job, events)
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


def after_job(state: AgentState, task: Task, job: Job, exit: Exit, output: str) -> Record:
    """The task's own command, or one of its checks, has ended."""
    if exit.cut_off:
        return commands.after_cut_off(state, task, job, exit)
    attempt, events = task.attempt or Attempt(), list[ev.Event]()
    if exit.ended_early and task.kind == "command":  # so the command's effect is unknown
        what = f"`{one_line(job.command, 80)}` ({commands.how_it_ended(exit, job)})"
        events.append(ev.CutOff(task_id=task.id, what=what, crashed=False, repeating=False))
    if not exit.succeeded:
        noted = approvals.with_sandbox_note(state, job, exit, output)
        output = f"{commands.how_it_ended(exit, job)}\n{noted.strip()}"
    output = output.strip()
    if attempt.ending is None:
        ending = Ending(status="completed" if exit.succeeded else "failed", result=output)
        return Record([*events, ev.EndingProposed(task_id=task.id, ending=ending)])
    passed = exit.succeeded
    events.append(ev.Checked(task_id=task.id, command=job.command, passed=passed, output=output))
    if passed:
        return Record(events)
    failure = f"The check `{job.command}` failed: {output}"
    if task.kind == "model" and attempt.checks_failed + 1 < MOST_FAILED_CHECKS:
        text = feedback.CHECK_FAILED.format(failure)
        return Record([*events, ev.Prompted(task_id=task.id, text=text)])
    return Record([*events, *_failure(task, failure).events])


def is_check(state: AgentState, task: Task, job: Job) -> bool:
    """Return whether a job that no call has started is a check, which may be a task of its own."""
    return bool(task.attempt and task.attempt.ending) or job.command == state.options.check


def finished(task: Task, status: ev.FinalStatus, result: str) -> ev.Event:
    return ev.TaskFinished(task_id=task.id, status=status, result=result)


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
        return actions.Start(task)
    try:
        command = commands.with_its_item(task, line)
        return commands.new_job(state, task, command, task.definition.timeout)
    except (LookupError, ValueError) as error:  # the plan has changed since its sweep was listed
        return _failure(task, f"Its item does not fit the command: {error}.")


def _next_for_sweep(state: AgentState, sweep: Task) -> Action:
    """List its items, ask once for all of them, and sum up when its members have ended."""
    if not isinstance(sweep.phase, Listed):
        return actions.ListItems(sweep)
    members = state.tasks.members_of(sweep.id)
    if not sweep.phase.released:
        to_run = [m for m in members if m.status == "pending" or (m.attempt and m.revised)]
        request = approvals.to_start_members(state, sweep, to_run) if to_run else None
        return Record(approvals.request_events(state, request) or [ev.Released(task_id=sweep.id)])
    result = f"{tally(state.tasks.statuses(sweep.id))}."
    if failures := [one.id for one in members if one.status == "failed"]:
        result += f" Failed: {some_of(failures)}."
    ending = Ending(status="completed" if all(m.done for m in members) else "failed", result=result)
    return Record([ev.EndingProposed(task_id=sweep.id, ending=ending)])


def _failure(task: Task, result: str) -> Record:
    if task.revised == "removed":
        return Record([finished(task, "skipped", f"It has left the plan. {result}")])
    if not task.is_sweep and task.retries_used < task.latest.retries:  # members have their own
        return Record([ev.TaskRetried(task_id=task.id, result=result)])
    return Record([finished(task, "failed", result)])


def _conclude(state: AgentState, task: Task, ending: Ending) -> Record | actions.CheckCode:
    if ending.status == "failed":
        return _failure(task, ending.result)
    passed = (task.attempt or Attempt()).checks_passed
    try:
        checks = [check for check in _checks(state, task) if check not in passed]
    except (LookupError, ValueError) as error:
        return _failure(task, f"Its item does not fit the check: {error}.")
    if checks:
        return commands.new_job(state, task, checks[0], task.definition.timeout, is_check=True)
    retried = planning.retry_after_repair(state, task)
    return Record([*retried, finished(task, "completed", ending.result)])


def _checks(state: AgentState, task: Task) -> list[str]:
    """The goal's check runs with the last task, whose model can still fix what it finds."""
    own, of_goal = task.definition.check, state.options.check
    is_for_members = task.is_sweep and checks_each_item(task.definition)
    checks = [commands.with_its_item(task, own)] if own and not is_for_members else []
    is_last = state.tasks.count_done == len(state.tasks) - 1
    has_passed = task.definition.role in ("review", "output") and state.goal_checked == of_goal
    is_due = is_last and not has_passed and of_goal != task.definition.run
    return [*checks, of_goal] if of_goal and is_due else checks
