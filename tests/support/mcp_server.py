"""A real MCP server, on stdio or, given a port and a transport, on HTTP."""

import os
import sys
import time
from pathlib import Path
from typing import Annotated

from mcp.server import MCPServer
from mcp.server.mcpserver import Elicit, Resolve, Sample
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CreateMessageResult, SamplingMessage, TextContent, ToolAnnotations
from pydantic import BaseModel, Field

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


class Answer(BaseModel):
    text: str


def from_a_person() -> Elicit[Answer]:
    return Elicit("Which batch?", Answer)


def from_a_model() -> Sample:
    question = SamplingMessage(role="user", content=TextContent(text="Which batch?"))
    return Sample([question], max_tokens=9)


@server.tool()
def ask_a_person(answer: Annotated[Answer, Resolve(from_a_person)]) -> str:
    return answer.text


@server.tool()
def ask_a_model(answer: Annotated[CreateMessageResult, Resolve(from_a_model)]) -> str:
    return answer.model


if __name__ == "__main__":
    if len(sys.argv) > 1:
        server.run(sys.argv[2], host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
