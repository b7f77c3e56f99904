"""Load a run's tools and start its MCP servers, before anything is written."""

import asyncio
from contextlib import AsyncExitStack
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from agent import threads
from agent.clock import Clock
from agent.errors import ToolError, UsageError, missing_extra
from agent.network import Network
from agent.runtime.offered_tools import OfferedTools
from agent.runtime.setup import Setup
from agent.settings import Settings
from agent.state.next_run import BY_A_WORKER
from agent.stopping import OutOfTimeError, StopRequest
from agent.tools.declare import Tool
from agent.tools.toolbox import toolbox
from agent.tools.user_files import load_tools
from agent.tools.user_modules import UserModules, modules_of

if TYPE_CHECKING:
    from agent.tools.mcp.client import Server

IMPORT_SECONDS = 120


async def tools_of(
    setup: Setup,
    settings: Settings,
    held: AsyncExitStack,
    stop: StopRequest,
    clock: Clock | None = None,
) -> OfferedTools:
    own = await _load_files(setup, held, stop) if setup.tool_files else []
    own += await threads.run(lambda: list(map(Tool.of, setup.functions)))
    offered = OfferedTools(setup.options.without)
    is_served = setup.servers and setup.choice
    servers = (
        await _start(setup, settings, held, stop, offered, clock or Clock()) if is_served else {}
    )
    listed = {name: server.tools for name, server in servers.items()}
    own += [tool for tools in listed.values() for tool in tools]
    later = [n for n in setup.newly_left_out if any(s.may_add(n) for s in servers.values())]
    named_now = [name for name in setup.newly_left_out if name not in later]
    tools = await threads.run(partial(toolbox, own, setup.options, named_now))
    offered.begin(tools, listed)
    for name, server in servers.items():
        offered.relist(name, server.tools)  # it may have changed meanwhile
    for name in later:
        offered.announce(f"--without {name}: there is no such tool yet. It will be left out.")
    return offered


async def _load_files(setup: Setup, held: AsyncExitStack, stop: StopRequest) -> list[Tool]:
    tools = []
    for path in setup.tool_files:
        modules = held.enter_context(modules_of(setup.state.identity.user, path.parent))
        if setup.role in BY_A_WORKER:
            tools += await _load_beside_others(path, modules, stop)
        else:  # on the loop, as a file's module-level code may need one for its async tools
            tools += load_tools(path, modules, reuse=False)
    return tools


async def _load_beside_others(path: Path, modules: UserModules, stop: StopRequest) -> list[Tool]:
    """In a thread, so that a file that is slow or hangs holds up no other agent."""
    loading = threads.run(partial(load_tools, path, modules, reuse=True))
    try:
        return await stop.wait(loading, timeout=IMPORT_SECONDS)
    except OutOfTimeError:
        raise UsageError(f"{path} was not imported within {IMPORT_SECONDS} s.") from None


async def _start(
    setup: Setup,
    settings: Settings,
    held: AsyncExitStack,
    stop: StopRequest,
    offered: OfferedTools,
    clock: Clock,
) -> dict[str, "Server"]:
    def relist(name: str) -> None:
        offered.relist(name, servers[name].tools)

    try:
        client = await threads.run(partial(import_module, "agent.tools.mcp.client"))
    except ModuleNotFoundError:
        raise missing_extra("--mcp", "mcp") from None
    servers: dict[str, Server] = {}
    starts, root = [], setup.options.root
    network = await threads.run(partial(Network.of, settings.variables))
    for name, entry in setup.servers.items():
        servers[name] = client.Server(name, entry, root, network, relist, offered.announce, clock)
        held.push_async_callback(servers[name].close)
        starts.append(asyncio.create_task(servers[name].start()))
        held.callback(starts[-1].cancel)
    await stop.wait(asyncio.gather(*starts, return_exceptions=True))
    try:
        for start in starts:
            start.result()
    except ToolError as error:
        raise UsageError(f"{setup.options.mcp}: {error}") from None
    return servers
