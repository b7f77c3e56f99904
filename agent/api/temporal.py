"""Connect to Temporal, and start agents' workflows. The SDK is imported only when it is used."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

from agent.common import threads
from agent.common.errors import Pause, UsageError, missing_extra
from agent.common.fs import Disk
from agent.common.redaction import Redactor
from agent.common.settings import Settings
from agent.common.text import one_line
from agent.state.options import Options, check_address
from agent.store.bucket import Bucket, UnreachableError
from agent.store.layout import WORKERS, AgentPaths

if TYPE_CHECKING:
    from temporalio.runtime import Runtime

REQUEST_SECONDS = 10
WORKFLOW = "StayerAgent"
SIGNAL = "wake"
NOTES = f"{WORKERS}/wake"


@dataclass
class Schedule:
    id: str
    pacing: list[float] = field(default_factory=list)  # the activity's note to its next run
    wait_seconds: float | None = None  # None if only a person can make it go on


@dataclass
class TaskQueue:
    """This is one queue of a Temporal server. Each method raises Pause if it does not answer."""

    address: str
    name: str
    settings: Settings

    async def connect(self) -> None:
        """Connect with the SDK's own settings for the namespace, TLS and the API key."""
        _check_installed()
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

        name, signal = f"{self.name}/{id}", SIGNAL if wake else None
        async with self._reaching():
            with suppress(WorkflowAlreadyStartedError):
                await self.client.start_workflow(
                    WORKFLOW, Schedule(id), id=name, task_queue=self.name, start_signal=signal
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


class Route(NamedTuple):
    """A route says how an agent is reached. It is all that `Agent` knows of Temporal."""

    address: str | None  # of the Temporal server that schedules the agent, if one does
    mirror: str | None  # which has its latest records, if it moves between machines
    queue: str | None = None

    @staticmethod
    def of(options: Options) -> "Route":
        return Route(options.temporal, options.temporal and options.mirror, options.temporal_queue)

    @staticmethod
    def given(options: Mapping[str, Any]) -> "Route":
        """Return the route that a caller's options name, which may be incomplete."""
        named = (options.get(name) for name in ("temporal", "mirror"))
        return Route(*(None if value == "off" else value for value in named))

    def to(self, id: str, stored: Options) -> "Route":
        """Return a stored agent's route, by way of this one's server if it names one."""
        if self.address and not stored.temporal:
            raise UsageError(f"Temporal does not schedule {id}. Use --queue --temporal.")
        return Route.of(stored)._replace(address=self.address or stored.temporal)

    def check_usable(self) -> None:
        if self.address:
            _check_installed()

    def wake(self, paths: AgentPaths, settings: Settings) -> None:
        """Wake the agent's workflow, if it has one. This blocks, and raises Pause if it fails."""
        if self.address:
            queue = TaskQueue(self.address, self.queue or settings.stayer_temporal_queue, settings)
            _wake_workflow(queue, paths, self.mirror)


def _wake_workflow(queue: TaskQueue, paths: AgentPaths, mirror: str | None) -> None:
    """Signal a workflow, and until Temporal has answered, leave a note for a worker to do so.

    The note is an empty file, `.workers/wake/ID.RANDOM`, in `--dir` and in the mirror.
    """

    async def wake() -> None:
        await queue.connect()
        await queue.start_workflow(paths.id, wake=True)

    name, deletions = f"{NOTES}/{paths.id}.{os.urandom(4).hex()}", []
    fate = f"once Temporal answers, use --queue --resume {paths.id}"
    with suppress(UnreachableError, OSError):
        if mirror:
            (bucket := Bucket(mirror, queue.settings.variables)).put(name, b"")
            deletions.append(partial(bucket.delete, [name]))
        if paths.folder.is_dir():
            Disk().replace(paths.dir / name, [])
            deletions.append(partial(Disk().remove, paths.dir / name))
        fate = "a worker hands it to Temporal once that answers"
    try:
        threads.start_loop(wake).result()
    except (Pause, UsageError) as error:
        raise Pause("temporal", f"{error} {paths.id} is saved: {fate}.") from None
    for delete in deletions:
        with suppress(UnreachableError, OSError):
            delete()


def checked_address(temporal: object) -> str | None:
    if temporal in (None, "off"):
        return "off" if temporal else None
    try:
        address = check_address(str(temporal))
    except ValueError as error:
        raise UsageError(f"Bad option temporal: {error}.") from None
    _check_installed()
    return address


def _check_installed() -> None:
    if not find_spec("temporalio"):
        raise missing_extra("--temporal", "temporal")


@cache
def _runtime() -> "Runtime":
    """Make the SDK send its warnings to the `stayer` logger, and not print them."""
    from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig

    forwarding = LogForwardingConfig(logging.getLogger("stayer"))
    return Runtime(
        telemetry=TelemetryConfig(logging=replace(LoggingConfig.default, forwarding=forwarding))
    )
