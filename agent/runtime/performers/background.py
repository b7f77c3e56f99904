"""Look at the commands that run in the background, and end them."""

import asyncio
import time
from dataclasses import dataclass
from pathlib import Path

from agent import threads
from agent.job_output import new_output
from agent.jobs.runner import JobRunner, is_running
from agent.runtime.actions import CheckCommand, FinishCall, Record
from agent.runtime.decisions.background import after_check, after_closing
from agent.runtime.decisions.confinement import with_sandbox_note
from agent.runtime.event_log import EventLog
from agent.runtime.waiter import Waiter
from agent.state.attempt import Job
from agent.state.background import Background, handle_of
from agent.state.exits import Exit
from agent.tools.outputs import Outputs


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
