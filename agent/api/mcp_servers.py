"""Start the MCP servers of a run, before anything is written."""

import asyncio
from contextlib import AsyncExitStack
from pathlib import Path

from agent.api.setup import Setup
from agent.errors import UsageError, missing_extra
from agent.state.clean import Cleaner
from agent.stopping import StopRequest
from agent.tools.declare import Tool, ToolError


async def start_servers(
    setup: Setup, held: AsyncExitStack, stop: StopRequest, cleaner: Cleaner
) -> list[Tool]:
    if not (setup.servers and setup.choice):
        return []
    try:
        from agent.tools.mcp.client import Server
    except ModuleNotFoundError:
        raise missing_extra("--mcp", "mcp") from None
    workspace, starts = Path(setup.options.workspace), []
    for name, entry in setup.servers.items():
        server = Server(name, entry, workspace)
        held.push_async_callback(server.close)
        starts.append(asyncio.create_task(server.start()))
        held.callback(starts[-1].cancel)
    started = asyncio.gather(*starts, return_exceptions=True)
    while not started.done():
        stop.check()
        await asyncio.wait([started], timeout=0.1)
    try:
        return [tool for start in starts for tool in start.result()]
    except ToolError as error:
        raise UsageError(f"{setup.options.mcp}: {cleaner.text(str(error))}") from None
