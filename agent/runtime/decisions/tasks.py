"""Decide how a task begins, how a command or a sweep goes on, and how a task ends."""

from agent.common.text import one_line, some_of, tally
from agent.runtime import actions
from agent.runtime.actions import Action, Record
from agent.runtime.decisions import approvals, commands, goals
from agent.runtime.prompts import feedback
from agent.state import events as ev
from agent.state.attempt import Attempt, Ending, Exit, Job, Listed
from agent.state.model import AgentState
from agent.state.revision import checks_each_item
from agent.state.task import Task

MOST_FAILED_CHECKS = 3


def after_reading_inputs(state: AgentState, task: Task, read: tuple[str, ...]) -> Record:
    """Begin an attempt, together with the request for any approval that it needs."""
    if task.status == "in_progress" and task.attempt:  # a stale command, approved already
        return Record([ev.TaskStarted(task_id=task.id, read=read)])
    # Tasks that an earlier attempt added and that never ran are removed: this one adds its own.
    added = (state.tasks.graph.added.get(task.id) or ()) if task.attempts else ()
    dropped = tuple(one.id for one in state.tasks.named(added) if not one.attempts)
    started = ev.TaskStarted(task_id=task.id, read=read, dropped=dropped)
    request = approvals.to_repeat(state, task) or approvals.to_start(state, task)
    return Record([started, *approvals.request_events(state, request)])


def after_job(state: AgentState, task: Task, job: Job, exit: Exit, output: str) -> Record:
    """Act on the end of a task's own command, or of one of its checks."""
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
        proposed = ev.EndingProposed(task_id=task.id, ending=ending, seconds=exit.seconds)
        return Record([*events, proposed])
    passed = exit.succeeded
    events.append(ev.Checked(task_id=task.id, command=job.command, passed=passed, output=output))
    if passed:
        return Record(events)
    failure = f"The check `{job.command}` failed: {output}"
    if task.kind == "model" and attempt.checks_failed + 1 < MOST_FAILED_CHECKS:
        text = feedback.CHECK_FAILED.format(failure)
        return Record([*events, ev.Prompted(task_id=task.id, text=text)])
    return Record([*events, *after_failure(task, failure).events])


def is_check(state: AgentState, task: Task, job: Job) -> bool:
    """Return whether a job that no call has started is a check, which may be a task of its own."""
    return bool(task.attempt and task.attempt.ending) or job.command == state.options.check


def finished(task: Task, status: ev.FinalStatus, result: str) -> ev.Event:
    return ev.TaskFinished(task_id=task.id, status=status, result=result)


def follow_the_plan(state: AgentState, task: Task) -> Record:
    """Give a task the plan file's current definition, before it starts again."""
    if task.revised == "removed":
        return Record([finished(task, "skipped", "It has left the plan.")])
    if (sweep := state.tasks.get(task.parent)) and sweep.status == "skipped":
        return Record([finished(task, "skipped", "Its sweep was skipped.")])
    return Record([ev.TasksReopened(task_ids=(task.id,), revised=True)])


def next_for_command(state: AgentState, task: Task, line: str) -> Action:
    if task.revised:
        return follow_the_plan(state, task)
    if task.stale:  # it will read its inputs as they are now
        return actions.Start(task)
    try:
        command = commands.with_its_item(task, line)
        return commands.new_job(state, task, command, task.definition.timeout)
    except (LookupError, ValueError) as error:  # the plan has changed since its sweep was listed
        return after_failure(task, f"Its item does not fit the command: {error}.")


def next_for_sweep(state: AgentState, sweep: Task) -> Action:
    """List a sweep's items, ask once for all, and sum up when its members have ended."""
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


def after_failure(task: Task, result: str) -> Record:
    if task.revised == "removed":
        return Record([finished(task, "skipped", f"It has left the plan. {result}")])
    if not task.is_sweep and task.retries_used < task.latest.retries:  # members have their own
        return Record([ev.TaskRetried(task_id=task.id, result=result)])
    return Record([finished(task, "failed", result)])


def conclude(state: AgentState, task: Task, ending: Ending) -> Record | actions.CheckCode:
    if ending.status == "failed":
        return after_failure(task, ending.result)
    passed = (task.attempt or Attempt()).checks_passed
    try:
        checks = [check for check in _checks(state, task) if check not in passed]
    except (LookupError, ValueError) as error:
        return after_failure(task, f"Its item does not fit the check: {error}.")
    if checks:
        return commands.new_job(state, task, checks[0], task.definition.timeout, is_check=True)
    retried = goals.retry_after_repair(state, task)
    return Record([*retried, finished(task, "completed", ending.result)])


def _checks(state: AgentState, task: Task) -> list[str]:
    """List a task's checks. The last task has the goal's too, so its model can fix a failure."""
    own, of_goal = task.definition.check, state.options.check
    is_for_members = task.is_sweep and checks_each_item(task.definition)
    checks = [commands.with_its_item(task, own)] if own and not is_for_members else []
    is_last = state.tasks.count_done == len(state.tasks) - 1
    has_passed = task.definition.role in ("review", "output") and state.goal_checked == of_goal
    is_due = is_last and not has_passed and of_goal != task.definition.run
    return [*checks, of_goal] if of_goal and is_due else checks
