"""Run the agents that Temporal hands to this process, each run as one activity."""

import asyncio
import time
from contextlib import suppress
from dataclasses import astuple
from datetime import timedelta
from functools import partial

from temporalio import activity
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from agent import threads
from agent.errors import Pause, UsageError
from agent.mirror.bucket import Bucket, UnreachableError, must_reach
from agent.state.next_run import NextRun
from agent.store.backoff import Backoff, read_backoff
from agent.store.catalog import next_run_in_store
from agent.store.layout import Home, is_id
from agent.temporal.client import connect, ensure_workflow, reaching, wake
from agent.temporal.waking import needing_a_workflow, notes
from agent.temporal.workflow import ACTIVITY, AgentWorkflow, Schedule
from agent.workers.pacing import Pacing
from agent.workers.runner import Runner

HEARTBEAT_SECONDS = 2
NOTES_SECONDS = 5
RECONCILE_SECONDS = 3600  # between two checks that every agent has its workflow
MISSING_SECONDS = 86_400  # for which a workflow looks for an agent that no worker can find


class TemporalScheduler:
    def __init__(self, runner: Runner, address: str, mirror: str | None) -> None:
        self._runner, self._address, self._settings = runner, address, runner.settings
        self._queue = runner.settings.stayer_temporal_queue
        self._bucket = Bucket(mirror, runner.settings.variables, make=True) if mirror else None

    async def run(self) -> bool:
        client = await self._connect()
        worker = Worker(
            client,
            task_queue=self._queue,
            workflows=[AgentWorkflow],
            activities=[self._run_agent],
            workflow_runner=UnsandboxedWorkflowRunner(),  # the one workflow is ours, and is pure
            max_concurrent_activities=self._runner.concurrency,
            max_heartbeat_throttle_interval=timedelta(seconds=HEARTBEAT_SECONDS),
            graceful_shutdown_timeout=timedelta(days=1),  # draining bounds it
        )
        async with worker:
            await self._runner.announce(f"the queue {self._queue} at {self._address}")
            watching = asyncio.create_task(self._watch(client))
            try:
                while not self._runner.signals:
                    await asyncio.sleep(0.2)
            finally:
                watching.cancel()
                if not self._runner.signals:
                    self._runner.drain()
        return True

    async def _connect(self) -> Client:
        """Trouble at the start is more likely a wrong setting. Later, the SDK keeps trying."""
        if bucket := self._bucket:
            with must_reach(bucket.url):
                await threads.run(partial(bucket.get, "probe"))
        client = await connect(self._address, self._settings)
        await self._check(client)
        return client

    async def _check(self, client: Client) -> str:
        """Return the namespace's id, which changes when the server loses its data."""
        async with reaching(self._address, self._settings):
            request = DescribeNamespaceRequest(namespace=client.namespace)
            return (await client.workflow_service.describe_namespace(request)).namespace_info.id

    @activity.defn(name=ACTIVITY)
    async def _run_agent(self, schedule: Schedule) -> Schedule:
        """It raises nothing of the agent's, since Temporal would store the text."""
        if not is_id(schedule.id):
            return Schedule(schedule.id)
        runner, home, began = self._runner, Home(self._runner.dir, schedule.id), time.time()
        is_current = await self._run_with_heartbeats(schedule.id)
        planned, backoff = await threads.run(
            partial(_look, home, self._queue, is_current=is_current)
        )
        pacing = Pacing(*schedule.pacing).after(began, now := time.time(), planned)
        due = now if runner.signals else pacing.due(planned, backoff)
        if now - pacing.waiting_since > MISSING_SECONDS and not home.folder.exists():
            due = None
        return Schedule(
            schedule.id, list(astuple(pacing)), None if due is None else max(due - now, 0)
        )

    async def _run_with_heartbeats(self, id: str) -> bool:
        """Temporal cancels it after an outage of the server. That only ends its time slice."""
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

    async def _watch(self, client: Client) -> None:
        """Report an outage of the server, and give it what it has missed or lost."""
        is_down, known, reconcile_at = False, None, 0.0
        while True:
            try:
                namespace = await self._check(client)
                if is_down or namespace != known:
                    known, reconcile_at = namespace, 0
                if is_down:
                    await self._runner.notice("Temporal answers again.")
                is_down = False
                await self._hand_over_notes(client)
                if time.monotonic() >= reconcile_at and await self._reconcile(client):
                    reconcile_at = time.monotonic() + RECONCILE_SECONDS
            except Pause as pause:
                if not is_down:
                    await self._runner.notice(f"{pause} The worker keeps trying.")
                is_down = True
            await asyncio.sleep(NOTES_SECONDS)

    async def _reconcile(self, client: Client) -> bool:
        """Start the workflows that are missing. False if the agents could not be listed."""
        listing = partial(needing_a_workflow, self._runner.dir, self._bucket, self._queue)
        try:
            ids = await threads.run(listing)
        except (UnreachableError, UsageError, OSError):
            return False
        for id in ids:
            await ensure_workflow(client, id, self._queue, self._settings)
        return True

    async def _hand_over_notes(self, client: Client) -> None:
        with suppress(UnreachableError, OSError):  # a note stays until it is delivered
            found = notes(self._runner.dir, self._bucket, self._queue)
            for id, delete in await threads.run(lambda: [*found]):
                await wake(client, id, self._queue, self._settings)
                await threads.run(delete)


def _look(home: Home, queue: str, *, is_current: bool) -> tuple[NextRun, Backoff]:
    with suppress(Exception):
        if is_current:
            planned = next_run_in_store(home)
            return planned if planned.is_on(queue) else NextRun(), read_backoff(home)
    return NextRun(polls=True), read_backoff(home)
