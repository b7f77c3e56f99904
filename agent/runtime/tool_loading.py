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
from agent.state.next_run import BY_A_WORKER
from agent.stopping import OutOfTimeError, StopRequest
from agent.tools.declare import Tool
from agent.tools.toolbox import toolbox
from agent.tools.user_files import load_tools
from agent.tools.user_modules import modules_of

if TYPE_CHECKING:
    from agent.tools.mcp.client import Server

IMPORT_SECONDS = 120


async def tools_of(
    setup: Setup, held: AsyncExitStack, stop: StopRequest, clock: Clock
) -> OfferedTools:
    """The files' modules and the servers stay until `held` is closed."""
    own, offered = list[Tool](), OfferedTools(setup.options.without)
    for path in setup.tool_files:
        own += await _load_file(path, setup, held, stop)
    own += await threads.run(lambda: list(map(Tool.of, setup.given.functions)))
    is_served = setup.servers and setup.choice
    servers = await _start(setup, held, stop, offered, clock) if is_served else {}
    listed = {name: server.tools for name, server in servers.items()}
    own += [tool for tools in listed.values() for tool in tools]
    left_out = _newly_left_out(setup)
    later = [n for n in left_out if any(s.may_add(n) for s in servers.values())]
    named_now = [name for name in left_out if name not in later]
    tools = await threads.run(partial(toolbox, own, setup.options, named_now))
    offered.begin(tools, listed)
    for name, server in servers.items():
        offered.relist(name, server.tools)  # it may have changed meanwhile
    for name in later:
        offered.announce(f"--without {name}: there is no such tool yet. It will be left out.")
    return offered


def _newly_left_out(setup: Setup) -> list[str]:
    """Return the tools just named in --without, but for any that was called and may have gone."""
    called = {call.name for one in setup.state.transcript for call in one.calls}
    return [name for name in setup.given.options.get("without", ()) if name not in called]


async def _load_file(
    path: Path, setup: Setup, held: AsyncExitStack, stop: StopRequest
) -> list[Tool]:
    modules = held.enter_context(modules_of(setup.state.identity.user, path.parent))
    if setup.given.role not in BY_A_WORKER:
        # It runs on the loop, as the file's module-level code may need one for its async tools.
        return load_tools(path, modules, reuse=False)
    # A worker uses a thread, so that a file that is slow or hangs holds up no other agent.
    loading = threads.run(partial(load_tools, path, modules, reuse=True))
    try:
        return await stop.wait(loading, timeout=IMPORT_SECONDS)
    except OutOfTimeError:
        raise UsageError(f"{path} was not imported within {IMPORT_SECONDS} s.") from None


async def _start(
    setup: Setup, held: AsyncExitStack, stop: StopRequest, offered: OfferedTools, clock: Clock
) -> dict[str, "Server"]:
    def relist(name: str) -> None:
        offered.relist(name, servers[name].tools)

    try:
        client = await threads.run(partial(import_module, "agent.tools.mcp.client"))
    except ModuleNotFoundError:
        raise missing_extra("--mcp", "mcp") from None
    servers: dict[str, Server] = {}
    starts, root = [], setup.options.root
    network = await threads.run(partial(Network.of, setup.given.settings.variables))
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
