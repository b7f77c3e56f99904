"""A command's job is recorded before it starts, so that any later run can find it again."""

import hashlib
from dataclasses import replace

from agent.errors import Pause
from agent.runtime.actions import CheckCode, Record
from agent.runtime.decisions import approvals
from agent.runtime.decisions.confinement import is_confined
from agent.state import events as ev
from agent.state.attempt import Attempt, Job
from agent.state.clean import one_line
from agent.state.exits import Exit
from agent.state.limits import limits
from agent.state.model import AgentState
from agent.state.queries import is_a_model_acting
from agent.state.sandbox_policy import guards_own_commands, is_goals_check
from agent.state.task import Task
from agent.tools.quoting import with_item
from agent.tools.shells import is_like_sh


def job_limit(state: AgentState) -> Pause | None:
    most = limits(state) if state.options.max_jobs else ()
    return next((limit.pause() for limit in most if limit.flag == "--max-jobs"), None)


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
    job = replace(job, sandboxed=is_confined(state, task, job))
    is_exposed = state.model_acted_at and not (by_model or job.sandboxed)
    is_guarded = is_exposed and guards_own_commands(state, None if of_goal else task.definition)
    if is_guarded:
        return CheckCode(task, job, is_check)
    return Record([ev.JobStarted(task_id=task.id, job=job, is_check=is_check)])


def after_checking_code(
    state: AgentState, before: AgentState, asked: CheckCode, changed: list[str]
) -> Record:
    """`before` is the state as the search for changed code began."""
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


def _job_name(state: AgentState, task: Task, command: str) -> str:
    """It is not random, so that a step whose record is lost finds the job and does not rerun it."""
    digest = hashlib.sha256(f"{state.identity.nonce} {task.id} {command}".encode()).hexdigest()
    return f"{state.jobs_made + 1}-{digest[:16]}"


def after_cut_off(state: AgentState, task: Task, job: Job, exit: Exit) -> Record:
    """A task's command or check never ended. It runs again if that is safe, or else asks."""
    attempt, new = task.attempt or Attempt(), task.latest
    is_check, is_elsewhere = attempt.ending is not None, exit.ended == "elsewhere"
    crashed = exit.ended == "lost"
    held = attempt.crashes + crashed >= approvals.MOST_CRASHES
    batch = None if held else task.parent
    scope = approvals.scope_of_repeats(batch, "beside another copy's" if is_elsewhere else "again")
    once = (task.definition.once or new.once) and not is_check
    is_declared_safe = (
        is_check or not (crashed and exit.started) or new.repeatable or new.retries > 0
    )
    is_wanted = is_check or task.revised != "removed"
    needs_approval = once or is_elsewhere or not is_declared_safe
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
