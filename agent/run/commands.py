"""A command as a step: its job is recorded first, so that any later run can find it again."""

import hashlib

from agent.run.session import OutOfTimeError, Session
from agent.run.stopping import GRACE_SECONDS, Interrupted
from agent.run.waiting import NotReadyError
from agent.state import events as ev
from agent.state.clean import one_line
from agent.state.limits import limits
from agent.state.model import AgentState, Job, Task
from agent.tools.jobs import Exit, JobFolder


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
    session.record(ev.JobStarted(task_id=task.id, job=job, is_check=is_check))


async def await_job(session: Session, task: Task, job: Job) -> tuple[Exit, JobFolder]:
    folder = JobFolder(session.home.folder, job)
    shown = one_line(job.command, 80)
    session.ledger.before_effect()
    if folder.is_claimed:
        session.ledger.notice(f"Re-attached to `{shown}`.")
    elif not job.claimed:
        secrets = session.ledger.cleaner.secrets
        await folder.launch(session.nursery, session.world.disk, session.root, secrets)
    if not job.claimed:
        session.record(ev.JobClaimed(task_id=task.id))
    which = f"`{shown}`" if session.state.options.parallel == 1 else "Each command"
    grace = (
        f"Stopping. {which} has {GRACE_SECONDS} s to finish; after that it keeps running, and "
        "--resume collects its result. A second Ctrl+C ends it."
    )
    try:
        patience = GRACE_SECONDS if session.no_wait else None
        return await session.attend(folder.wait(), grace=grace, timeout=patience), folder
    except OutOfTimeError:
        raise NotReadyError("command", f"`{shown}` keeps running.") from None
    except Interrupted:
        if session.stop.ends_commands:
            await folder.end()
            session.ledger.notice(f"Ended `{shown}`.")
        raise


def output_of(
    session: Session, folder: JobFolder, exit: Exit, limit: int | None = None, head: float = 0.5
) -> str:
    if not folder.output_is_whole(exit):
        return f"[The output, {folder.output}, is missing or damaged.]"
    return session.outputs.excerpt(folder.output, limit, head_share=head)


def how_it_ended(exit: Exit, job: Job) -> str:
    match exit.ended:
        case "timeout":
            return f"timed out after {job.timeout:g} s"
        case "cancelled":
            return "was ended before it finished"
        case "lost":
            return "left no record of its end"
    return (
        f"killed by signal {-exit.code}"
        if exit.code and exit.code < 0
        else f"exit code {exit.code}"
    )
