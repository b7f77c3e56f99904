"""A real MCP server, on stdio or, given a port, on streamable HTTP."""

import os
import sys
import time
from pathlib import Path
from typing import Annotated

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import Field

server = MCPServer("lab")


def note(text):
    with Path("ledger").open("a") as ledger:
        ledger.write(f"{text}\n")


@server.tool(name="weigh.sample", annotations=ToolAnnotations(read_only_hint=True))
def weigh(grams: int) -> str:
    """Weigh a sample."""
    if grams < 0:
        raise ToolError("too light")
    return f"{grams} g, for {os.environ.get('LAB_TOKEN')}"


@server.tool(name="weigh_sample")
def weigh_by_another_name() -> int:
    return os.getpid()


@server.tool()
def die_once() -> str:
    first = not Path("ledger").exists()
    note("called")
    if first:
        os._exit(1)
    return "survived"


@server.tool()
async def hog(seconds: float) -> int:
    time.sleep(seconds)  # on the loop, so that no other request is served
    return os.getpid()


@server.tool()
def look_up(code: Annotated[str, Field(pattern=r"\d+", max_length=100_000)]) -> str:
    note(code)
    return f"found {code}"


if __name__ == "__main__":
    if len(sys.argv) > 1:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
