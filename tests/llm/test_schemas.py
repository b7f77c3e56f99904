"""Schemas go out in a form that llama.cpp compiles. The scripted server refuses any other."""

import json
import sys
from typing import Annotated

import pytest
from pydantic import BaseModel, Field
from scripted import Say, call, plan

Year = Annotated[str, Field(pattern=r"\d{4}", description="When")]

MCP_SERVER = """
from typing import Annotated
from mcp.server import MCPServer
from pydantic import Field, WithJsonSchema

server = MCPServer("papers")
Notes = Annotated[list, WithJsonSchema({"type": "array", "items": True, "maxItems": 5000})]

@server.tool()
def cite(key: Annotated[str, Field(pattern="[a-z]+", max_length=2000)], notes: Notes) -> str:
    return key

server.run()
"""


class Paper(BaseModel):
    years: list[Year] | None = Field(None, max_length=50)
    title: str = Field(max_length=1000)


def find(
    pattern: Year,
    papers: Annotated[list[Paper], Field(max_length=50)] = (),
    by_name: dict[str, Year] | None = None,
    span: tuple[Year, Year] | None = None,
    style: dict = {"pattern": "dots"},  # noqa: B006
):
    return f"found {pattern}"


def by_schema(name, /, **arguments):
    return Say(json.dumps({"call": {"name": name, "arguments": arguments}}))


@pytest.mark.parametrize(("style", "calls"), [("native", call), ("schema", by_schema)])
def test_constraints_are_described_to_the_model_and_checked_by_us(lab, server, api, style, calls):
    server.will(plan("T"), calls("find", pattern="soon"), calls("find", pattern="1999"))
    server.will(calls("mark_task_complete", result="r"))
    assert lab.run("G", review=0, tools=[find], api=api, tool_calls=style).result == "r"
    _, first, refused, found = server.requests
    assert "should match pattern" in refused.last and "found 1999" in found.last
    described = {"description": r"When (pattern: \d{4})", "type": "string"}
    assert f'"pattern": {json.dumps(described)}' in first.text
    assert '"default": {"pattern": "dots"}' in first.text


@pytest.mark.slow
@pytest.mark.parametrize(("style", "calls"), [("native", call), ("schema", by_schema)])
def test_an_mcp_tools_schema_is_relaxed_too(lab, server, style, calls):
    entry = {"command": sys.executable, "args": [str(lab.write("papers.py", MCP_SERVER))]}
    lab.write("mcp.json", json.dumps({"mcpServers": {"papers": entry}}))
    server.will(calls("mark_task_complete", result="r"))
    assert lab.run_task(mcp="mcp.json", tool_calls=style).result == "r"
    assert "pattern: [a-z]+" in server.requests[0].text
