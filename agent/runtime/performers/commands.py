"""Run, watch and end commands through the job runner, wherever they run."""

import asyncio
import time
from dataclasses import replace

from agent.common import threads
from agent.common.output import new_output
from agent.common.settings import workspace_secrets
from agent.common.text import one_line
from agent.jobs.runner import is_queued, is_running
from agent.runtime.actions import Action, CheckCommand, FinishCall, Record
from agent.runtime.decisions import after_command, after_interruption
from agent.runtime.decisions.approvals import guards_originals, is_confined, with_sandbox_note
from agent.runtime.decisions.commands import after_check, after_closing, after_start
from agent.runtime.decisions.tasks import after_job, is_check
from agent.runtime.performers import RunContext
from agent.runtime.waiting import NotReadyError
from agent.state import events as ev
from agent.state.attempt import Background, Exit, Job, handle_of
from agent.state.model import Call
from agent.state.stopping import GRACE_SECONDS, Interrupted, OutOfTimeError
from agent.state.task import Task

RESULT_BYTES = 2000  # of the end of the output, for a task's result
TELL_SECONDS = 1  # that a command may still take, before a --tell sends it to the background
START_SECONDS = 1  # in which a stop waits for a job to start, so that it can be cancelled


async def run_command(run: RunContext, task: Task, job: Job, call: Call | None) -> Action:
    is_a_check = not call and is_check(run.state, task, job)
    if is_a_check and not job.claimed and await _is_check_void(run, task):
        return Record([ev.CheckVoided(task_id=task.id)])
    await run.snapshots.before_any_change(task)
    await run.log.before_effect()
    if call and job.background:
        grace = f"Stopping. {handle_of(job)} has {{seconds}} s to start."
        return after_start(task, call, await _start(run, task, job, grace))
    job, exit = await _run_to_its_end(run, task, job, call)
    if exit is None:
        assert call
        return await _send_to_the_background(run, task, job, call)
    if exit.left_behind and job.executor == "local" and run.state.history.head:
        run.log.record(ev.ProcessesLeft(task_id=task.id))
    if not is_a_check:
        await run.protection.scan(task, may_defer=bool(task.parent and not call))
    elif await _is_check_void(run, task):
        return Record([ev.CheckVoided(task_id=task.id)])
    await run.snapshots.for_the_mirror()
    if call:
        output = await run.jobs.output(job, exit, run.outputs.limit)
        return after_command(run.state, task, call, job, exit, output)
    output = await run.jobs.output(job, exit, RESULT_BYTES, head_share=0)
    return after_job(run.state, task, job, exit, output)


async def cancel(run: RunContext, job: Job) -> None:
    await run.log.before_effect()
    await run.jobs.cancel([job])
    await run.protection.scan(None)


async def check_background(run: RunContext, asked: CheckCommand) -> FinishCall:
    job, began = asked.command.job, time.monotonic()
    await run.log.before_effect()
    if asked.stop:
        await run.jobs.cancel([job])
    exit = await _exit_if_ended(run, job) or await _wait_until_woken(run, asked.task, job)
    output, offset = await threads.run(
        lambda: new_output(run.paths.folder, job.name, asked.command.read, run.outputs.limit)
    )
    output = with_sandbox_note(run.state, job, exit, output)
    seconds, queued = time.monotonic() - began, is_queued(run.paths.folder, job)
    result = after_check(asked, exit, output, offset, seconds, is_queued=queued)
    await run.protection.scan(asked.task)
    return result


async def close_background(run: RunContext, commands: list[Background]) -> Record:
    unseen = [one.job for one in commands if not one.ended]
    await run.log.before_effect()
    await run.jobs.cancel(unseen)
    exits = {job.name: await _exit_if_ended(run, job) for job in unseen}
    await run.protection.scan(run.state.tasks.get(commands[0].task_id))
    return after_closing(commands, exits)


async def _is_check_void(run: RunContext, task: Task) -> bool:
    """Look for a change to a protected file, after which no check counts."""
    await run.protection.scan(task)
    return bool(run.state.watched.changed)


async def _send_to_the_background(run: RunContext, task: Task, job: Job, call: Call) -> Record:
    output, offset = await threads.run(
        lambda: new_output(run.paths.folder, job.name, 0, run.outputs.limit)
    )
    return after_interruption(run.state, task, call, job, output, offset)


async def _wait_unless_told(run: RunContext, task: Task, job: Job) -> Exit | None:
    """Wait until the job ends, or the person has told the model something."""
    ending = asyncio.ensure_future(run.jobs.wait(job))
    try:
        while not (await asyncio.wait([ending], timeout=TELL_SECONDS))[0]:
            current = run.state.tasks[task.id]
            if (run.state.unheard or current.conversation.unheard) and not current.skip_reason:
                return None
        return ending.result()
    finally:
        ending.cancel()


async def _run_to_its_end(
    run: RunContext, task: Task, job: Job, call: Call | None
) -> tuple[Job, Exit | None]:
    """Start the job and wait for it. The exit is None if a --tell has ended the wait."""
    shown = f"`{one_line(job.command, 80)}`"
    grace = (
        f"Stopping. {shown if run.state.options.parallel == 1 else 'Each command'} has "
        f"{GRACE_SECONDS} s to finish; after that it keeps running, and --resume collects its "
        "result. A second Ctrl+C ends it."
    )
    if run.stop.is_a_workers:
        grace = f"Stopping. If {shown} does not finish soon, it keeps running."
    if await run.jobs.is_started(job):
        whose = f"the commands of {task.parent}" if task.parent else shown
        run.log.notice_once(whose, f"Re-attached to {whose}.")
    try:
        job = await _start(run, task, job, grace)
        timeout = GRACE_SECONDS if run.waiter.no_wait else None
        can_go_on = call and "check_command" in run.tools
        ending = _wait_unless_told(run, task, job) if can_go_on else run.jobs.wait(job)
        return job, await run.waiter.wait(ending, grace=grace, timeout=timeout)
    except OutOfTimeError:
        raise NotReadyError("command", f"{shown} keeps running.") from None
    except Interrupted:
        if run.stop.ends_commands:
            await run.jobs.cancel([job])
            run.log.notice(f"Ended {shown}.")
        raise


async def _start(run: RunContext, task: Task, job: Job, grace: str) -> Job:
    log, options = run.log, run.state.options
    if job.claimed:
        return job
    if not task.parent:  # an earlier command may have written a secret
        log.redactor.learn_all(await threads.run(lambda: workspace_secrets(options.root)))
    elif job.executor != "local" and options.parallel == 1:
        log.notice_once("parallel", "Jobs are queued one at a time. --parallel N queues N.")
    run.stop.check()
    # It may have been recorded by a run that had no sandbox.
    job = replace(job, sandboxed=job.sandboxed or is_confined(run.state, task, job))
    guarded = await run.snapshots.paths_to_guard() if guards_originals(run.state, job) else []
    starting = asyncio.ensure_future(run.jobs.start(job, guarded, run.state.hosts))
    try:
        await asyncio.wait([starting], timeout=START_SECONDS)
        native_id = await run.waiter.wait(starting, grace=grace)
    finally:
        starting.cancel()
    log.record(ev.JobClaimed(task_id=task.id, native_id=native_id))
    if native_id:  # at once: the id is how the job is found again
        await log.sync()
    return replace(job, claimed=True, native_id=native_id)


async def _exit_if_ended(run: RunContext, job: Job) -> Exit | None:
    if await threads.run(lambda: is_running(run.paths.folder, job)):
        return None
    return await run.waiter.wait(run.jobs.wait(job))


async def _wait_until_woken(run: RunContext, task: Task, job: Job) -> Exit | None:
    """Wait until the job ends or the task is due to wake, which --tell brings forward."""
    ending = asyncio.ensure_future(run.jobs.wait(job))
    try:
        while not ending.done():
            due = run.state.tasks[task.id].wake_at
            if due is None or due <= run.clock.now():
                return None
            await run.waiter.sleep_toward(due, "command", handle_of(job))
        return ending.result()
    finally:
        ending.cancel()
