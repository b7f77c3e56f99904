"""Connect to Temporal, and start agents' workflows. The SDK is imported only when it is used."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

from agent.errors import Pause, UsageError, missing_extra
from agent.settings import Settings
from agent.state.clean import Cleaner, one_line

if TYPE_CHECKING:
    from temporalio.runtime import Runtime

REQUEST_SECONDS = 10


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

        from agent.temporal.workflow import NAME, SIGNAL, Schedule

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
        return one_line(Cleaner(self.settings.secrets).text(str(error)), 400)


@cache
def _runtime() -> "Runtime":
    """Send the SDK's warnings to the `stayer` logger. By default it prints them."""
    from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig

    forwarding = LogForwardingConfig(logging.getLogger("stayer"))
    return Runtime(
        telemetry=TelemetryConfig(logging=replace(LoggingConfig.default, forwarding=forwarding))
    )
