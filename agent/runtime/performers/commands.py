"""Run a job through the job runner, wherever it runs."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from agent.common import threads
from agent.common.output import new_output
from agent.common.settings import workspace_secrets
from agent.common.text import one_line
from agent.jobs.runner import JobRunner, is_running
from agent.runtime.actions import Action, CheckCommand, FinishCall, Record
from agent.runtime.decisions import after_job, is_check
from agent.runtime.decisions.approvals import guards_originals, is_confined, with_sandbox_note
from agent.runtime.decisions.calls import after_command
from agent.runtime.decisions.commands import after_check, after_closing, after_start
from agent.runtime.event_log import EventLog
from agent.runtime.performers.protection import Protection
from agent.runtime.performers.snapshots import Snapshots
from agent.runtime.waiting import NotReadyError, Waiter
from agent.state import events as ev
from agent.state.attempt import Background, Exit, Job, handle_of
from agent.state.model import Call
from agent.state.stopping import GRACE_SECONDS, Interrupted, OutOfTimeError
from agent.state.task import Task
from agent.tools.context import Outputs

RESULT_BYTES = 2000  # of the end of the output, for a task's result
START_SECONDS = 1  # in which a stop waits for a job to start, so that it can be cancelled


@dataclass(frozen=True)
class CommandPerformer:
    log: EventLog
    waiter: Waiter
    jobs: JobRunner
    outputs: Outputs
    protection: Protection
    snapshots: Snapshots

    async def run(self, task: Task, job: Job, call: Call | None) -> Action:
        is_a_check = not call and is_check(self.log.state, task, job)
        if is_a_check and not job.claimed and await self._finds_a_protected_change(task):
            return Record([ev.CheckVoided(task_id=task.id)])
        await self.snapshots.before_any_change(task)
        if call and job.background:
            await self.log.before_effect()
            grace = f"Stopping. {handle_of(job)} has {{seconds}} s to start."
            return after_start(task, call, await self._start(task, job, grace))
        job, exit = await self._until_it_ends(task, job)
        if exit.left_behind and job.executor == "local" and self.log.state.history.head:
            self.log.record(ev.ProcessesLeft(task_id=task.id))
        if not is_a_check:
            await self.protection.scan(task, may_defer=bool(task.parent and not call))
        elif await self._finds_a_protected_change(task):
            return Record([ev.CheckVoided(task_id=task.id)])
        await self.snapshots.for_the_mirror()
        if call:
            output = await self.jobs.output(job, exit, self.outputs.limit)
            return after_command(self.log.state, task, call, job, exit, output)
        output = await self.jobs.output(job, exit, RESULT_BYTES, head_share=0)
        return after_job(self.log.state, task, job, exit, output)

    async def cancel(self, job: Job, events: Sequence[ev.Event]) -> Record:
        self.log.record(*events)
        await self.log.before_effect()
        await self.jobs.cancel([job])
        await self.protection.scan(None)
        return Record()

    async def _finds_a_protected_change(self, task: Task) -> bool:
        """If it does, no check counts."""
        await self.protection.scan(task)
        return bool(self.log.state.watched.changed)

    async def _until_it_ends(self, task: Task, job: Job) -> tuple[Job, Exit]:
        log, shown = self.log, f"`{one_line(job.command, 80)}`"
        grace = (
            f"Stopping. {shown if log.state.options.parallel == 1 else 'Each command'} has "
            f"{GRACE_SECONDS} s to finish; after that it keeps running, and --resume collects its "
            "result. A second Ctrl+C ends it."
        )
        if self.waiter.stop.is_a_workers:
            grace = f"Stopping. If {shown} does not finish soon, it keeps running."
        await log.before_effect()
        if await self.jobs.is_started(job):
            whose = f"the commands of {task.parent}" if task.parent else shown
            log.notice_once(whose, f"Re-attached to {whose}.")
        try:
            job = await self._start(task, job, grace)
            timeout = GRACE_SECONDS if self.waiter.no_wait else None
            return job, await self.waiter.wait(self.jobs.wait(job), grace=grace, timeout=timeout)
        except OutOfTimeError:
            raise NotReadyError("command", f"{shown} keeps running.") from None
        except Interrupted:
            if self.waiter.stop.ends_commands:
                await self.jobs.cancel([job])
                log.notice(f"Ended {shown}.")
            raise

    async def _start(self, task: Task, job: Job, grace: str) -> Job:
        log, options = self.log, self.log.state.options
        if job.claimed:
            return job
        if not task.parent:  # an earlier command may have written one
            log.redactor.learn_all(await threads.run(lambda: workspace_secrets(options.root)))
        elif job.executor != "local" and options.parallel == 1:
            log.notice_once("parallel", "Jobs are queued one at a time. --parallel N queues N.")
        self.waiter.stop.check()
        # It may have been recorded by a run that had no sandbox.
        job = replace(job, sandboxed=job.sandboxed or is_confined(log.state, task, job))
        guarded = await self.snapshots.paths_to_guard() if guards_originals(log.state, job) else []
        starting = asyncio.ensure_future(self.jobs.start(job, guarded))
        try:
            await asyncio.wait([starting], timeout=START_SECONDS)
            native_id = await self.waiter.wait(starting, grace=grace)
        finally:
            starting.cancel()
        log.record(ev.JobClaimed(task_id=task.id, native_id=native_id))
        if native_id:  # at once: the id is how the job is found again
            await log.sync()
        return replace(job, claimed=True, native_id=native_id)


# MERGED: Look at the commands that run in the background, and end them.


@dataclass(frozen=True)
class BackgroundPerformer:
    log: EventLog
    waiter: Waiter
    jobs: JobRunner
    outputs: Outputs
    folder: Path

    async def check(self, asked: CheckCommand) -> FinishCall:
        command, began = asked.command, time.monotonic()
        await self.log.before_effect()
        if asked.stop:
            await self.jobs.cancel([command.job])
        exit = await self._exit(command.job) or await self._wait(asked.task.id, command.job)
        output, offset = await threads.run(
            lambda: new_output(self.folder, command.job.name, command.read, self.outputs.limit)
        )
        output = with_sandbox_note(self.log.state, command.job, exit, output)
        return after_check(asked, exit, output, offset, time.monotonic() - began)

    async def close(self, commands: list[Background]) -> Record:
        unseen = [one.job for one in commands if not one.ended]
        await self.log.before_effect()
        await self.jobs.cancel(unseen)
        return after_closing(commands, {job.name: await self._exit(job) for job in unseen})

    async def _exit(self, job: Job) -> Exit | None:
        if await threads.run(lambda: is_running(self.folder, job)):
            return None
        return await self.waiter.wait(self.jobs.wait(job))

    async def _wait(self, task_id: str, job: Job) -> Exit | None:
        """Wait until the job ends or the task is due to wake, which --tell brings forward."""
        ending = asyncio.ensure_future(self.jobs.wait(job))
        try:
            while not ending.done():
                due = self.log.state.tasks[task_id].wake_at
                if due is None or due <= self.waiter.clock.now():
                    return None
                await self.waiter.sleep_toward(due, "command", handle_of(job))
            return ending.result()
        finally:
            ending.cancel()
