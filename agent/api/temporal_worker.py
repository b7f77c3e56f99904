"""Let Temporal schedule a worker: each agent has one workflow, and each run is one activity."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple
from datetime import timedelta
from functools import partial

from temporalio import activity, workflow
from temporalio.common import RetryPolicy
from temporalio.worker import UnsandboxedWorkflowRunner, Worker
from tenacity import AsyncRetrying, retry_if_exception_type, wait_fixed

from agent.api.temporal import NOTES, SIGNAL, WORKFLOW, Schedule, TaskQueue
from agent.api.worker_runs import Pacing, Runner
from agent.common import threads
from agent.common.errors import Pause, UsageError
from agent.state.readiness import NextRun
from agent.state.stopping import Interrupted
from agent.store.bucket import Bucket, UnreachableError, must_reach
from agent.store.catalog import next_run_in_store
from agent.store.inbox import read_backoff
from agent.store.layout import AgentPaths, is_id, scan
from agent.store.mirror_files import Remote, for_each_agent

ACTIVITY = "run_agent"
HEARTBEAT_SECONDS = 2  # between calls of the SDK, which holds most of them back
# Temporal Cloud bills each heartbeat. The SDK sends one after 0.8 of this time.
HEARTBEAT_TIMEOUT = timedelta(seconds=20)
MOST_EVENTS = 1000  # in one history; Temporal ends a workflow at 51,200
NOTES_SECONDS = 5
RECONCILE_SECONDS = 3600  # between two checks that every agent has its workflow
MISSING_SECONDS = 86_400  # for which a workflow looks for an agent that no worker can find
_POLL = NextRun(polls=True)


@workflow.defn(name=WORKFLOW)
class AgentWorkflow:
    """This runs an agent, waits for its time or a signal, and runs it again.

    Temporal stores what passes through here, so that is only the agent's id and numbers. The signal
    carries nothing: a message is in the agent's inbox, and a second signal does no harm. Running
    workflows are replayed on this code, so a change to its steps needs `workflow.patched`.
    """

    def __init__(self) -> None:
        self._is_woken = False

    @workflow.signal(name=SIGNAL)
    def wake(self) -> None:
        self._is_woken = True

    @workflow.run
    async def run(self, schedule: Schedule) -> None:
        while not _is_history_long():
            self._is_woken = False
            schedule = await workflow.execute_activity(
                ACTIVITY,
                schedule,
                result_type=Schedule,
                start_to_close_timeout=timedelta(days=3650),
                heartbeat_timeout=HEARTBEAT_TIMEOUT,
                retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=30)),
            )
            if schedule.wait_seconds is None and not self._is_woken:
                return  # the next signal starts it again
            if schedule.wait_seconds:
                with suppress(TimeoutError):
                    await workflow.wait_condition(
                        lambda: self._is_woken, timeout=schedule.wait_seconds
                    )
        workflow.continue_as_new(schedule)  # which begins with a run, so no signal is lost


class TemporalScheduler:
    def __init__(self, runner: Runner, address: str) -> None:
        self._runner, settings, mirror = runner, runner.settings, runner.keywords["mirror"]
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
        runner, paths, began = self._runner, AgentPaths(self._runner.dir, schedule.id), time.time()
        if await self._run_with_heartbeats(paths.id):
            look = partial(runner.look, paths.id, if_unreadable=_POLL)
            planned, backoff = await threads.run(look)
        else:
            planned, backoff = _POLL, await threads.run(partial(read_backoff, paths))
        pacing = Pacing(*schedule.pacing).after(began, now := time.time(), planned)
        due = now if runner.stop.signals else pacing.due(planned, backoff)
        if now - pacing.waiting_since > MISSING_SECONDS and not paths.folder.exists():
            due = None
        wait_seconds = None if due is None else max(due - now, 0)
        return Schedule(schedule.id, list(astuple(pacing)), wait_seconds)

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
        """Poll the server, report its outages, and give it what it has missed or lost.

        Any other error ends the worker, which would otherwise miss those agents in silence.
        """
        known, reconcile_at = None, 0.0
        while True:
            try:
                if (namespace := await self._queue.namespace_id()) != known:
                    known, reconcile_at = namespace, 0
                with suppress(UnreachableError, OSError):  # a note stays until it is delivered
                    for id, delete in await threads.run(self._notes):
                        await self._queue.start_workflow(id, wake=True)
                        await threads.run(delete)
                if time.monotonic() >= reconcile_at:
                    with suppress(UnreachableError, UsageError, OSError):  # it stays due
                        for id in await threads.run(self._needing_a_workflow):
                            await self._queue.start_workflow(id, wake=False)
                        reconcile_at = time.monotonic() + RECONCILE_SECONDS
                await asyncio.sleep(NOTES_SECONDS)
            except Pause as pause:
                await self._wait_out(pause)
                reconcile_at = 0

    async def _wait_out(self, outage: Pause) -> None:
        await self._runner.notice(f"{outage} The worker keeps trying.")
        await asyncio.sleep(NOTES_SECONDS)
        again = AsyncRetrying(retry=retry_if_exception_type(Pause), wait=wait_fixed(NOTES_SECONDS))
        await again(self._queue.namespace_id)
        await self._runner.notice("Temporal answers again.")

    def _needing_a_workflow(self) -> list[str]:
        """List this queue's agents that can go on with no person's help. It blocks.

        Temporal may have lost their workflows, so the folder or the mirror is the record of them.
        """
        if self._bucket:
            needs = for_each_agent(self._bucket, self._needs_one_by_the_mirror)
            return [id for id in needs if needs[id]]
        look = partial(self._runner.look, if_unreadable=NextRun())  # --health reports damage
        return [id for id in scan(self._runner.dir) if Pacing().due(*look(id)) is not None]

    def _needs_one_by_the_mirror(self, remote: Remote) -> bool:
        with suppress(UsageError):  # a later release wrote it
            if not (manifest := remote.latest().manifest):
                return False
            if not (planned := manifest.next_run):  # formats 1 and 2 lack it, so a run finds out
                return manifest.summary.status not in ("completed", "interrupted")
            inbox, is_ours = f"{remote.id}/inbox/{manifest.nonce}", planned.is_on(self._queue.name)
            return is_ours and bool(planned.is_planned or remote.bucket.keys(inbox))
        return False

    def _notes(self) -> list[tuple[str, Callable[[], None]]]:
        """List the agent of each note for this queue, with a function that deletes the note."""
        dir, bucket = self._runner.dir, self._bucket

        def is_ours(id: str) -> bool:
            with suppress(UsageError, OSError):  # a run reports it
                manifest = Remote(bucket, id).latest().manifest if bucket else None
                planned = manifest.next_run if manifest else next_run_in_store(AgentPaths(dir, id))
                return not planned or planned.temporal_queue in (self._queue.name, None)
            return True

        found: list[tuple[str, Callable[[], None]]] = [
            (path.stem, partial(path.unlink, missing_ok=True)) for path in (dir / NOTES).glob("*")
        ]
        if bucket:
            with suppress(UnreachableError):  # they are still there at the next look
                for key in bucket.keys(NOTES):
                    delete = partial(bucket.delete, [f"{NOTES}/{key}"])
                    found.append((key.partition(".")[0], delete))
        return [(id, delete) for id, delete in found if is_id(id) and is_ours(id)]


def _is_history_long() -> bool:
    info = workflow.info()
    return info.is_continue_as_new_suggested() or info.get_current_history_length() > MOST_EVENTS
