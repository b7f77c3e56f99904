"""How a task ends: its checks run, and then it completes, is retried or fails."""

from typing import Literal

from agent.prompt import feedback
from agent.runtime.actions import CheckCode, Record
from agent.runtime.decisions.commands import after_cut_off, how_it_ended, new_job, with_its_item
from agent.runtime.decisions.confinement import with_sandbox_note
from agent.runtime.decisions.recovery import retry_after_repair
from agent.state import events as ev
from agent.state.attempt import Attempt, Ending, Job
from agent.state.clean import one_line
from agent.state.exits import Exit
from agent.state.items import checks_each_item
from agent.state.model import AgentState
from agent.state.task import Task

MOST_FAILED_CHECKS = 3


def finished(
    task: Task, status: Literal["completed", "failed", "skipped"], result: str
) -> ev.Event:
    return ev.TaskFinished(task_id=task.id, status=status, result=result)


def failed(task: Task, result: str) -> ev.Event:
    if task.revised == "removed":
        return finished(task, "skipped", f"It has left the plan. {result}")
    if not task.is_sweep and task.retries_used < task.latest.retries:  # members have their own
        return ev.TaskRetried(task_id=task.id, result=result)
    return finished(task, "failed", result)


def conclude(state: AgentState, task: Task, ending: Ending) -> Record | CheckCode:
    if ending.status == "failed":
        return Record([failed(task, ending.result)])
    passed = (task.attempt or Attempt()).checks_passed
    try:
        checks = [check for check in _checks(state, task) if check not in passed]
    except (LookupError, ValueError) as error:
        return Record([failed(task, f"Its item does not fit the check: {error}.")])
    if checks:
        return new_job(state, task, checks[0], task.definition.timeout, is_check=True)
    return Record([*retry_after_repair(state, task), finished(task, "completed", ending.result)])


def after_job(state: AgentState, task: Task, job: Job, exit: Exit, output: str) -> Record:
    """The task's own command, or one of its checks, has ended."""
    if exit.cut_off:
        return after_cut_off(state, task, job, exit)
    attempt, events = task.attempt or Attempt(), list[ev.Event]()
    if exit.ended_early and task.kind == "command":  # so the command's effect is unknown
        what = f"`{one_line(job.command, 80)}` ({how_it_ended(exit, job)})"
        events.append(ev.CutOff(task_id=task.id, what=what, crashed=False, repeating=False))
    output = output if exit.succeeded else with_sandbox_note(state, job, exit, output)
    output = f"{'' if exit.succeeded else how_it_ended(exit, job)}\n{output.strip()}".strip()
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
    return Record([*events, failed(task, failure)])


def is_check(state: AgentState, task: Task, job: Job) -> bool:
    """Of a job that no call has started. The goal's check may be a task of its own."""
    return bool(task.attempt and task.attempt.ending) or job.command == state.options.check


def _checks(state: AgentState, task: Task) -> list[str]:
    """The goal's check runs with the last task, whose model can still fix what it finds."""
    own, of_goal = task.definition.check, state.options.check
    is_for_members = task.is_sweep and checks_each_item(task.definition)
    checks = [with_its_item(task, own)] if own and not is_for_members else []
    is_last = state.tasks.count_done == len(state.tasks) - 1
    has_passed = task.definition.role in ("review", "output") and state.goal_checked == of_goal
    is_due = is_last and not has_passed and of_goal != task.definition.run
    return [*checks, of_goal] if of_goal and is_due else checks
