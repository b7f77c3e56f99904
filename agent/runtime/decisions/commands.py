"""Decide when commands start, are checked and are closed, in the foreground and background."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime, timedelta

from agent.common.text import one_line, some_of
from agent.jobs.shell import is_like_sh, with_item
from agent.runtime.actions import Action, CallOutcome, CheckCode, CheckCommand, FinishCall, Record
from agent.runtime.decisions import approvals
from agent.runtime.prompts import feedback
from agent.state import events as ev
from agent.state.attempt import Attempt, Background, Exit, Job, handle_of
from agent.state.limits import job_limit
from agent.state.model import AgentState, Call
from agent.state.queries import guards_own_commands, is_a_model_acting, is_goals_check
from agent.state.task import Task


def with_its_item(task: Task, command: str) -> str:
    defined = task.definition
    return with_item(command, defined.item, defined.shell) if task.parent else command


def new_job(
    state: AgentState,
    task: Task,
    command: str,
    timeout: float | None,
    *,
    is_check: bool = False,
    background: bool = False,
    outside: bool = False,
) -> Record | CheckCode:
    """Record a command's job before it starts, so that any later run can find it again."""
    if not is_check and (pause := job_limit(state)):
        return Record(pause=pause)
    is_a_call = task.kind == "model" and not is_check
    of_goal = is_check and is_goals_check(state.options, task.definition, command)
    # A model writes for a shell like sh, and --allow judges its commands by that syntax.
    is_plain = of_goal or (is_a_call and not is_like_sh(task.definition.shell))
    by_model = not is_check and (is_a_call or task.definition.source == "model")
    job = Job(
        name=_job_name(state, task, command),
        command=command,
        timeout=timeout,
        shell=None if is_plain else task.definition.shell,
        by_model=by_model,
        background=background,
        outside=outside,
    )
    if not is_check:
        executor = task.definition.executor or state.options.executor
        job = replace(job, executor=executor, resources=task.definition.resources)
    job = replace(job, sandboxed=approvals.is_confined(state, task, job))
    is_exposed = state.model_acted_at and not (by_model or job.sandboxed)
    if is_exposed and guards_own_commands(state, None if of_goal else task.definition):
        return CheckCode(task, job, is_check)
    return Record([ev.JobStarted(task_id=task.id, job=job, is_check=is_check)])


def after_checking_code(
    state: AgentState, before: AgentState, asked: CheckCode, changed: list[str]
) -> Record:
    """Start the job, or ask first if code has changed. The search began in state `before`."""
    if state.tasks.get(asked.task.id) is not asked.task:  # it was skipped meanwhile
        return Record()
    if changed:
        request = approvals.to_run_own(asked.task, asked.job.command, changed)
        return Record(approvals.request_events(state, request))
    job = replace(asked.job, name=_job_name(state, asked.task, asked.job.command))
    started = ev.JobStarted(task_id=asked.task.id, job=job, is_check=asked.is_check)
    may_be_changing = state.calls_made != before.calls_made or is_a_model_acting(before)
    is_news = before.model_acted_at and not may_be_changing
    return Record([ev.CodeUnchanged(), started] if is_news else [started])


def after_cut_off(state: AgentState, task: Task, job: Job, exit: Exit) -> Record:
    """Repeat a task's command or check that never ended if that is safe, or else ask."""
    attempt, new = task.attempt or Attempt(), task.latest
    is_check, is_elsewhere = attempt.ending is not None, exit.ended == "elsewhere"
    crashed = exit.ended == "lost"
    held = attempt.crashes + crashed >= approvals.MOST_CRASHES
    batch = None if held else task.parent
    scope = approvals.scope_of_repeats(batch, "beside another copy's" if is_elsewhere else "again")
    once = (task.definition.once or new.once) and not is_check
    is_declared_safe = is_check or new.repeatable or new.retries > 0
    is_wanted = is_check or task.revised != "removed"
    needs_approval = once or is_elsewhere or (crashed and exit.started and not is_declared_safe)
    is_safe = not held and (not needs_approval or scope in state.always_allowed)
    what = f"`{one_line(job.command, 80)}`"
    cut = ev.CutOff(task_id=task.id, what=what, crashed=crashed, repeating=is_wanted and is_safe)
    if is_safe or not is_wanted:
        return Record([cut])
    times = f" {approvals.MOST_CRASHES} times, and is held" if held else ""
    is_joint = bool(batch) and not (once or is_elsewhere)
    others = f", and the other commands of {batch} that were lost with it" if is_joint else ""
    question = (
        f"Task {task.id} was cut off{times}: outcome unknown. Its command "
        f"{how_it_ended(exit, job)}. {approvals.IF_DENIED} Run it again{others}?"
    )
    is_the_same = is_check or new.run == task.definition.run
    subject = job.command if is_the_same else new.run or new.description
    request = approvals.request("rerun", task, question, subject, scope=scope, batch=batch)
    return Record([cut, *approvals.request_events(state, replace(request, joint=is_joint))])


def how_it_ended(exit: Exit, job: Job) -> str:
    match exit.ended:
        case "timeout":
            return f"timed out after {job.timeout:g} s"
        case "cancelled":
            return "was ended before it finished"
        case "scheduler":
            return f"The {job.executor} job {exit.detail}"
        case "elsewhere" if job.executor == "local":
            return "is still running, for another copy of this agent"
        case "elsewhere":
            return f"is {job.executor} job {job.native_id} of another copy, and may still run"
        case "lost":
            return "left no record of its end"
    if exit.code and exit.code < 0:
        return f"killed by signal {-exit.code}"
    return f"exit code {exit.code}"


def after_start(task: Task, call: Call, job: Job) -> FinishCall:
    started = ev.BackgroundStarted(task_id=task.id, job=job)
    return FinishCall(task, call, feedback.STARTED.format(handle_of(job)), changes=[started])


def check_background(
    task: Task, call: Call, command: Background, seconds: float, now: datetime
) -> Action:
    """Read a background command, or first store a wait for it, which outlasts a restart."""
    if command.ended or not seconds:
        return CheckCommand(task, call, command)
    due, name = now + timedelta(seconds=seconds), command.job.name
    return Record([ev.WaitStarted(task_id=task.id, wake_at=due, seconds=seconds, job=name)])


def after_check(
    asked: CheckCommand,
    exit: Exit | None,
    output: str,
    offset: int,
    seconds: float,
    *,
    is_queued: bool,
) -> FinishCall:
    """Give the model a background command's new `output`. `exit` is None while it runs."""
    task, job = asked.task, asked.command.job
    status = _status(job, exit, is_stopping=asked.stop, is_queued=is_queued)
    is_first_report = not (asked.stop or asked.command.ended)
    is_partly_done = bool(exit and (exit.cut_off or exit.ended_early))
    read = ev.BackgroundRead(
        task_id=task.id,
        name=job.name,
        offset=offset,
        ended=bool(exit),
        outcome_unknown=is_partly_done and is_first_report,
    )
    outcome: CallOutcome = "error" if exit and not exit.succeeded and is_first_report else "ok"
    text = f"{handle_of(job)}: {status}\n{feedback.command_output(output) or 'No new output.'}"
    if is_partly_done:
        text = f"{text.rstrip()}\n{feedback.PARTLY_DONE}"
    return FinishCall(task, asked.call, text, outcome, seconds, [read], is_excerpt=True)


def left_over(state: AgentState) -> list[Background]:
    """Return the background commands whose attempt at a task has ended."""

    def is_current(one: Background) -> bool:
        task = state.tasks.get(one.task_id)
        return task is not None and task.status == "in_progress" and task.turn == one.turn

    return [one for one in state.background if not is_current(one)]


def after_closing(closed: list[Background], exits: Mapping[str, Exit | None]) -> Record:
    """Record that the commands are closed. `exits` has the ends that the model never saw."""
    unfinished = [
        f"{handle_of(job)} (`{one_line(job.command, 80)}`) of task {one.task_id}: "
        f"{_status(job, exit, is_stopping=True)}"
        for one in closed
        if (job := one.job).name in exits and not ((exit := exits[job.name]) and exit.succeeded)
    ]
    note = feedback.CLOSED.format(some_of(unfinished, longest=500)) if unfinished else ""
    return Record([ev.BackgroundClosed(names=tuple(one.job.name for one in closed), note=note)])


def _status(job: Job, exit: Exit | None, *, is_stopping: bool, is_queued: bool = False) -> str:
    if exit:
        return how_it_ended(exit, job)
    if is_stopping:
        return "was asked to stop, and has not ended yet"
    return "still queued" if is_queued else "still running"


def _job_name(state: AgentState, task: Task, command: str) -> str:
    """Name the next job. The name is not random, so a step that is repeated finds its job."""
    digest = hashlib.sha256(f"{state.identity.nonce} {task.id} {command}".encode()).hexdigest()
    return f"{state.jobs_made + 1}-{digest[:16]}"
