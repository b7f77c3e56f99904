"""Connect to Temporal, and start agents' workflows. The SDK is imported only when it is used."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from agent.common import threads
from agent.common.errors import Pause, UsageError, missing_extra
from agent.common.fs import Disk
from agent.common.redaction import Redactor
from agent.common.settings import Settings
from agent.common.text import one_line
from agent.state.options import Options
from agent.store.bucket import Bucket, UnreachableError
from agent.store.catalog import next_run_in_store
from agent.store.inbox import read_backoff
from agent.store.layout import WORKERS, AgentPaths, is_id, scan
from agent.store.mirror_files import Remote, for_each_agent

if TYPE_CHECKING:
    from temporalio.runtime import Runtime

REQUEST_SECONDS = 10
_NOTES = f"{WORKERS}/wake"


def check_installed() -> None:
    if not find_spec("temporalio"):
        raise missing_extra("--temporal", "temporal")


@dataclass
class TaskQueue:
    """One queue of a Temporal server. Each method raises Pause if the server does not answer."""

    address: str
    name: str
    settings: Settings

    async def connect(self) -> None:
        """Connect with the SDK's own settings for the namespace, TLS and the API key."""
        check_installed()
        from temporalio.client import Client
        from temporalio.envconfig import ClientConfig

        variables = self.settings.variables  # with those of `.env`
        try:
            config = ClientConfig.load_client_connect_config(override_env_vars=variables)
        except (RuntimeError, ValueError, OSError) as error:
            raise UsageError(f"Bad Temporal setting: {self._cause(error)}") from None
        config["target_host"] = self.address
        async with self._reaching():
            self.client = await Client.connect(**config, runtime=_runtime())

    async def namespace_id(self) -> str:
        """Return the namespace's id, which changes when the server loses its data."""
        from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest

        request = DescribeNamespaceRequest(namespace=self.client.namespace)
        async with self._reaching():
            answer = await self.client.workflow_service.describe_namespace(request)
        return answer.namespace_info.id

    async def start_workflow(self, id: str, *, wake: bool) -> None:
        """Start the agent's workflow if none is running. With `wake`, signal a running one."""
        from temporalio.exceptions import WorkflowAlreadyStartedError

        from agent.api.temporal_workflow import NAME, SIGNAL, Schedule

        workflow_id, signal = f"{self.name}/{id}", SIGNAL if wake else None
        async with self._reaching():
            with suppress(WorkflowAlreadyStartedError):
                await self.client.start_workflow(
                    NAME, Schedule(id), id=workflow_id, task_queue=self.name, start_signal=signal
                )

    @asynccontextmanager
    async def _reaching(self) -> AsyncIterator[None]:
        from temporalio.service import RPCError

        try:
            async with asyncio.timeout(REQUEST_SECONDS):
                yield
        except (RuntimeError, ValueError, RPCError, TimeoutError) as error:
            cause = self._cause(error) or f"no answer within {REQUEST_SECONDS} s"
            raise Pause("temporal", f"Cannot use Temporal at {self.address} ({cause}).") from None

    def _cause(self, error: Exception) -> str:
        return one_line(Redactor(self.settings.secrets).text(str(error)), 400)


@cache
def _runtime() -> "Runtime":
    """Send the SDK's warnings to the `stayer` logger. By default it prints them."""
    from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig

    forwarding = LogForwardingConfig(logging.getLogger("stayer"))
    return Runtime(
        telemetry=TelemetryConfig(logging=replace(LoggingConfig.default, forwarding=forwarding))
    )


# MERGED: Wake an agent's workflow. Until Temporal has answered there is a note, for a worker to act
# on.
# A note is an empty file, `.workers/wake/ID.RANDOM`, in `--dir` and in the mirror.


def wake_workflow(home: AgentPaths, options: Options, settings: Settings) -> None:
    """Wake the agent's workflow, if it has one. It blocks, and raises Pause if that fails."""
    if not options.temporal:
        return
    queue = TaskQueue(
        options.temporal, options.temporal_queue or settings.stayer_temporal_queue, settings
    )

    async def wake() -> None:
        await queue.connect()
        await queue.start_workflow(home.id, wake=True)

    name, deletions = f"{_NOTES}/{home.id}.{os.urandom(4).hex()}", []
    fate = f"once Temporal answers, use --queue --resume {home.id}"
    with suppress(UnreachableError, OSError):
        if options.mirror:
            (bucket := Bucket(options.mirror, settings.variables)).put(name, b"")
            deletions.append(partial(bucket.delete, [name]))
        if home.folder.is_dir():
            Disk().replace(home.dir / name, [])
            deletions.append(partial(Disk().remove, home.dir / name))
        fate = "a worker hands it to Temporal once that answers"
    try:
        threads.start_loop(wake).result()
    except (Pause, UsageError) as error:
        raise Pause("temporal", f"{error} {home.id} is saved: {fate}.") from None
    for delete in deletions:
        with suppress(UnreachableError, OSError):
            delete()


def needing_a_workflow(dir: Path, bucket: Bucket | None, queue: str) -> list[str]:
    """List this queue's agents that can go on with no person's help. It blocks.

    Temporal may have lost their workflows, so the folder or the mirror is the record of them.
    """
    if bucket:
        needs = for_each_agent(bucket, partial(_needs_one_by_the_mirror, queue))
        return [id for id in needs if needs[id]]
    return [name for name in scan(dir) if _needs_one(queue, AgentPaths(dir, name))]


def _needs_one(queue: str, home: AgentPaths) -> bool:
    with suppress(UsageError, OSError):  # it is damaged, which --health reports
        planned = next_run_in_store(home)
        return planned.is_on(queue) and planned.is_planned and not read_backoff(home).has_given_up
    return False


def _needs_one_by_the_mirror(queue: str, remote: Remote) -> bool:
    with suppress(UsageError):  # a later release wrote it
        if not (manifest := remote.latest().manifest):
            return False
        if not (planned := manifest.next_run):  # formats 1 and 2 do not say, so a run finds out
            return manifest.summary.status not in ("completed", "interrupted")
        inbox = f"{remote.id}/inbox/{manifest.nonce}"
        return planned.is_on(queue) and bool(planned.is_planned or remote.bucket.keys(inbox))
    return False


def notes(dir: Path, bucket: Bucket | None, queue: str) -> list[tuple[str, Callable[[], None]]]:
    """List each note's agent, unless another queue has it, and a function that deletes the note.

    Both block.
    """

    def is_ours(id: str) -> bool:
        with suppress(UsageError, OSError):  # a run reports it
            manifest = Remote(bucket, id).latest().manifest if bucket else None
            planned = manifest.next_run if manifest else next_run_in_store(AgentPaths(dir, id))
            return not planned or planned.temporal_queue in (queue, None)
        return True

    found: list[tuple[str, Callable[[], None]]] = [
        (path.stem, partial(path.unlink, missing_ok=True)) for path in (dir / _NOTES).glob("*")
    ]
    if bucket:
        with suppress(UnreachableError):  # they are still there at the next look
            for key in bucket.keys(_NOTES):
                found.append((key.partition(".")[0], partial(bucket.delete, [f"{_NOTES}/{key}"])))
    return [(id, delete) for id, delete in found if is_id(id) and is_ours(id)]
