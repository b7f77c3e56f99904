"""Load a run's tools and start its MCP servers, before anything is written."""

import asyncio
from contextlib import AsyncExitStack
from functools import partial
from importlib import import_module

from agent import threads
from agent.errors import UsageError, missing_extra
from agent.runtime.setup import Setup
from agent.stopping import StopRequest
from agent.tools.declare import Tool, ToolError
from agent.tools.toolbox import toolbox
from agent.tools.user_files import load_tools


async def tools_of(setup: Setup, held: AsyncExitStack, stop: StopRequest) -> dict[str, Tool]:
    # On the loop, as a file's module-level code may need one for its async tools.
    own = [tool for path in setup.tool_files for tool in load_tools(path)]
    own += await threads.run(lambda: list(map(Tool.of, setup.functions)))
    own += await _start_servers(setup, held, stop) if setup.servers and setup.choice else ()
    return await threads.run(partial(toolbox, own, setup.options.without, setup.newly_left_out))


async def _start_servers(setup: Setup, held: AsyncExitStack, stop: StopRequest) -> list[Tool]:
    try:
        client = await threads.run(partial(import_module, "agent.tools.mcp.client"))
    except ModuleNotFoundError:
        raise missing_extra("--mcp", "mcp") from None
    starts = []
    for name, entry in setup.servers.items():
        server = client.Server(name, entry, setup.options.root)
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
        raise UsageError(f"{setup.options.mcp}: {error}") from None
