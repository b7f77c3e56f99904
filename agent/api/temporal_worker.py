"""Run the agents that Temporal hands to this process, each run as one activity."""

import asyncio
import time
from contextlib import suppress
from dataclasses import astuple
from datetime import timedelta
from functools import partial

from temporalio import activity
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from agent.api.temporal import TaskQueue, needing_a_workflow, notes
from agent.api.temporal_workflow import ACTIVITY, AgentWorkflow, Schedule
from agent.api.worker_runs import Pacing, Runner
from agent.common import threads
from agent.common.errors import Pause, UsageError
from agent.state.readiness import NextRun
from agent.state.stopping import Interrupted
from agent.store.bucket import Bucket, UnreachableError, must_reach
from agent.store.inbox import read_backoff
from agent.store.layout import AgentPaths, is_id

HEARTBEAT_SECONDS = 2
NOTES_SECONDS = 5
RECONCILE_SECONDS = 3600  # between two checks that every agent has its workflow
MISSING_SECONDS = 86_400  # for which a workflow looks for an agent that no worker can find

_POLL = NextRun(polls=True)


class TemporalScheduler:
    def __init__(self, runner: Runner, address: str, mirror: str | None) -> None:
        self._runner, settings = runner, runner.settings
        self._queue = TaskQueue(address, settings.stayer_temporal_queue, settings)
        self._bucket = Bucket(mirror, settings.variables, make=True) if mirror else None

    async def run(self) -> bool:
        """Run until drained. Trouble at the start is likely a wrong setting, so it is raised."""
        runner, queue = self._runner, self._queue
        if bucket := self._bucket:
            with must_reach(bucket.url):
                await threads.run(partial(bucket.get, "probe"))
        await queue.connect()
        await queue.namespace_id()
        async with Worker(
            queue.client,
            task_queue=queue.name,
            workflows=[AgentWorkflow],
            activities=[self._run_agent],
            workflow_runner=UnsandboxedWorkflowRunner(),  # the one workflow is ours, and is pure
            max_concurrent_activities=runner.concurrency,
            max_heartbeat_throttle_interval=timedelta(seconds=HEARTBEAT_SECONDS),
            graceful_shutdown_timeout=timedelta(days=1),  # draining bounds it
        ):
            await runner.announce(f"the queue {queue.name} at {queue.address}")
            try:
                with suppress(Interrupted):
                    await runner.stop.wait(self._watch())
            finally:
                if not runner.stop.signals:
                    runner.drain()
        return True

    @activity.defn(name=ACTIVITY)
    async def _run_agent(self, schedule: Schedule) -> Schedule:
        """Run an agent once. No error of the agent's is raised: Temporal would store the text."""
        if not is_id(schedule.id):
            return Schedule(schedule.id)
        runner, home, began = self._runner, AgentPaths(self._runner.dir, schedule.id), time.time()
        if await self._run_with_heartbeats(home.id):
            planned, backoff = await threads.run(partial(runner.look, home.id, if_unreadable=_POLL))
        else:
            planned, backoff = _POLL, await threads.run(partial(read_backoff, home))
        pacing = Pacing(*schedule.pacing).after(began, now := time.time(), planned)
        due = now if runner.stop.signals else pacing.due(planned, backoff)
        if now - pacing.waiting_since > MISSING_SECONDS and not home.folder.exists():
            due = None
        return Schedule(
            schedule.id, list(astuple(pacing)), None if due is None else max(due - now, 0)
        )

    async def _run_with_heartbeats(self, id: str) -> bool:
        """Run an agent. If Temporal cancels that after an outage, only its time slice ends."""
        runner, is_cancelled = self._runner, False

        def others_wait() -> bool:
            return is_cancelled or len(runner.running) >= runner.concurrency

        run = asyncio.create_task(runner.run(id, others_wait))
        while not run.done():
            activity.heartbeat()
            try:
                await asyncio.wait([run], timeout=HEARTBEAT_SECONDS)
            except asyncio.CancelledError:
                is_cancelled = True
        return run.result()

    async def _watch(self) -> None:
        """Report an outage of the server, and give it what it has missed or lost."""
        is_down, known, reconcile_at = False, None, 0.0
        places = (self._runner.dir, self._bucket, self._queue.name)
        while True:
            try:
                namespace = await self._queue.namespace_id()
                if is_down or namespace != known:
                    known, reconcile_at = namespace, 0
                if is_down:
                    await self._runner.notice("Temporal answers again.")
                is_down = False
                with suppress(UnreachableError, OSError):  # a note stays until it is delivered
                    for id, delete in await threads.run(partial(notes, *places)):
                        await self._queue.start_workflow(id, wake=True)
                        await threads.run(delete)
                if time.monotonic() >= reconcile_at:
                    with suppress(UnreachableError, UsageError, OSError):  # it stays due
                        for id in await threads.run(partial(needing_a_workflow, *places)):
                            await self._queue.start_workflow(id, wake=False)
                        reconcile_at = time.monotonic() + RECONCILE_SECONDS
            except Pause as pause:
                if not is_down:
                    await self._runner.notice(f"{pause} The worker keeps trying.")
                is_down = True
            await asyncio.sleep(NOTES_SECONDS)
