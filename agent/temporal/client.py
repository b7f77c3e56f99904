"""Connect to Temporal, and wake an agent's workflow. The SDK is imported only when it is used."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

from agent.errors import Pause, UsageError, missing_extra
from agent.settings import Settings
from agent.state.clean import Cleaner, one_line

if TYPE_CHECKING:
    from temporalio.client import Client
    from temporalio.runtime import Runtime

REQUEST_SECONDS = 10


def check_installed() -> None:
    if not find_spec("temporalio"):
        raise missing_extra("--temporal", "temporal")


async def connect(address: str, settings: Settings) -> "Client":
    """The namespace, TLS and the API key are the SDK's settings, which `.env` can hold too."""
    check_installed()
    from temporalio.client import Client
    from temporalio.envconfig import ClientConfig

    try:
        config = ClientConfig.load_client_connect_config(override_env_vars=settings.variables)
    except (RuntimeError, ValueError, OSError) as error:
        raise UsageError(f"Bad Temporal setting: {_cause(error, settings)}") from None
    config["target_host"] = address
    async with reaching(address, settings):
        return await Client.connect(**config, runtime=_runtime())


@cache
def _runtime() -> "Runtime":
    """The SDK's default prints its warnings. These go to the `stayer` logger."""
    from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig

    forwarding = LogForwardingConfig(logging.getLogger("stayer"))
    return Runtime(
        telemetry=TelemetryConfig(logging=replace(LoggingConfig.default, forwarding=forwarding))
    )


async def wake(client: "Client", id: str, queue: str, settings: Settings) -> None:
    """It starts the workflow if none is running."""
    from agent.temporal.workflow import NAME, SIGNAL, Schedule

    async with reaching(client.service_client.config.target_host, settings):
        await client.start_workflow(
            NAME, Schedule(id), id=f"{queue}/{id}", task_queue=queue, start_signal=SIGNAL
        )


async def ensure_workflow(client: "Client", id: str, queue: str, settings: Settings) -> None:
    """Start the agent's workflow if none is running, and leave a running one undisturbed."""
    from temporalio.exceptions import WorkflowAlreadyStartedError

    from agent.temporal.workflow import NAME, Schedule

    async with reaching(client.service_client.config.target_host, settings):
        with suppress(WorkflowAlreadyStartedError):
            await client.start_workflow(NAME, Schedule(id), id=f"{queue}/{id}", task_queue=queue)


@asynccontextmanager
async def reaching(address: str, settings: Settings) -> AsyncIterator[None]:
    from temporalio.service import RPCError

    try:
        async with asyncio.timeout(REQUEST_SECONDS):
            yield
    except (RuntimeError, ValueError, RPCError, TimeoutError) as error:
        cause = _cause(error, settings) or f"no answer within {REQUEST_SECONDS} s"
        raise Pause("temporal", f"Cannot use Temporal at {address} ({cause}).") from None


def _cause(error: Exception, settings: Settings) -> str:
    return one_line(Cleaner(settings.secrets).text(str(error)), 400)
