"""A command as a step: its job is recorded first, so that any later run can find it again."""

import hashlib
from dataclasses import replace

from agent.runtime.session import OutOfTimeError, Session
from agent.runtime.waiting import NotReadyError
from agent.settings import workspace_secrets
from agent.state import events as ev
from agent.state.clean import one_line
from agent.state.exits import Exit
from agent.state.limits import limits
from agent.state.model import AgentState, Job, Task
from agent.stopping import GRACE_SECONDS, Interrupted


def check_job_limit(state: AgentState) -> None:
    for limit in limits(state):
        if limit.flag == "--max-jobs":
            limit.check()


def start_job(
    session: Session, task: Task, command: str, timeout: float | None, *, is_check: bool = False
) -> None:
    if not is_check:
        check_job_limit(session.state)
    # Not random: if this record is lost, the same step finds the same job and does not repeat it.
    state = session.state
    mark = hashlib.sha256(f"{state.identity.nonce} {task.id} {command}".encode()).hexdigest()
    job = Job(name=f"{state.jobs_made + 1}-{mark[:16]}", command=command, timeout=timeout)
    if not is_check:
        job = replace(
            job, executor=task.executor or state.options.executor, resources=task.resources
        )
    session.record(ev.JobStarted(task_id=task.id, job=job, is_check=is_check))


async def await_job(session: Session, task: Task, job: Job) -> Exit:
    shown = one_line(job.command, 80)
    which = f"`{shown}`" if session.state.options.parallel == 1 else "Each command"
    grace = (
        f"Stopping. {which} has {GRACE_SECONDS} s to finish; after that it keeps running, and "
        "--resume collects its result. A second Ctrl+C ends it."
    )
    session.ledger.before_effect()
    if await session.jobs.is_started(job):
        whose = f"the commands of {task.parent}" if task.parent else f"`{shown}`"
        session.notice_once(whose, f"Re-attached to {whose}.")
    try:
        if not job.claimed:
            await _hand_over(session, task, job, grace)
        patience = GRACE_SECONDS if session.no_wait else None
        return await session.attend(session.jobs.wait(job), grace=grace, timeout=patience)
    except OutOfTimeError:
        raise NotReadyError("command", f"`{shown}` keeps running.") from None
    except Interrupted:
        if session.stop.ends_commands:
            await session.jobs.cancel([job])
            session.ledger.notice(f"Ended `{shown}`.")
        raise


async def _hand_over(session: Session, task: Task, job: Job, grace: str) -> None:
    if not task.parent:  # an earlier command may have written one
        session.ledger.cleaner.learn_all(workspace_secrets(session.root))
    if job.executor != "local" and task.parent and session.state.options.parallel == 1:
        session.notice_once("parallel", "Jobs are queued one at a time. --parallel N queues N.")
    starting = session.jobs.start(job)
    is_local = job.executor == "local"
    native_id = await (starting if is_local else session.attend(starting, grace=grace))
    session.record(ev.JobClaimed(task_id=task.id, native_id=native_id))
    if native_id:  # at once: the id is how the job is found again
        session.ledger.sync()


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
    return (
        f"killed by signal {-exit.code}"
        if exit.code and exit.code < 0
        else f"exit code {exit.code}"
    )
