"""Real steps against real llama.cpp and Ollama servers, which `.ci/models` installs."""

import asyncio
import json
import sys
from contextlib import closing

import pytest
from lab import ROOT
from local_models import LlamaCpp, Ollama
from proxy import Proxy
from scripted import call

from agent import Agent, Model

pytestmark = pytest.mark.slow

TOOLS = '''
from typing import Annotated
from pydantic import Field
from agent import tool

@tool
def label(
    code: Annotated[str, Field(pattern=r"\\d+", max_length=100_000)],
    tags: Annotated[list[str], Field(max_length=50_000)],
    copies: Annotated[int, Field(ge=0, le=10**30)] = 1,
):
    """Label a sample."""
    return f"labelled {code}"
'''
MCP = {"command": sys.executable, "args": [str(ROOT / "tests/support/mcp_server.py")]}


def shortened(request):
    """Left alone, the model writes on for minutes."""
    body = json.loads(request or "{}")
    return json.dumps(body | {"max_tokens": 24}).encode() if "messages" in body else request


@pytest.fixture(params=[LlamaCpp, Ollama])
def real(request, tmp_path_factory):
    with closing(request.param(tmp_path_factory.mktemp("model"))) as service:
        service.boot()
        with closing(Proxy(service.port)) as proxy:
            proxy.prepare, proxy.settings = shortened, service.settings(proxy.url)
            yield proxy


def take_a_step(lab, real, monkeypatch, **options):
    """The request of the step, once the server has accepted it and Stayer has read the reply."""
    for name in ("OPENAI_BASE_URL", "OPENAI_MODEL"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {**real.settings, "STAYER_RETRY_SECONDS": "1"}.items():
        monkeypatch.setenv(name, value)
    provider = "ollama" if "OLLAMA_MODEL" in real.settings else "openai"
    lab.events.clear()
    lab.run(provider=provider, model="small", **options)
    asked = [one for one in real.exchanges if one.path.endswith("/chat/completions")]
    assert [one.body for one in asked if one.status != 200] == []
    assert "replied" in [event.type for event in lab.events]
    return json.loads(asked[0].request), json.loads(asked[0].body)["choices"][0]["message"]


@pytest.mark.parametrize("tool_calls", ["native", "schema"])
def test_a_step_with_every_kind_of_tool_and_a_result(lab, server, real, monkeypatch, tool_calls):
    lab.write("labels.py", TOOLS)
    mcp = lab.write("mcp.json", json.dumps({"mcpServers": {"lab": MCP}}))
    server.will(call("label", code="7", tags=[]))  # the real model cannot be relied on to call it
    assert lab.run_task("labels.py", mcp=mcp, max_steps=1).reason == "budget"
    request, reply = take_a_step(
        lab, real, monkeypatch, resume="a", tool_calls=tool_calls, max_steps=2
    )
    offered = json.dumps(request["tools" if tool_calls == "native" else "response_format"])
    for name in ("mark_task_complete", "read_file", "label", "lab__look_up"):
        assert f'"{name}"' in offered
    if tool_calls == "native":
        assert ("tool", "labelled 7") in [(m["role"], m["content"]) for m in request["messages"]]
    else:
        assert "labelled 7" in json.dumps(request["messages"])
        assert reply["content"].lstrip().startswith("{")


def test_planning(lab, real, monkeypatch):
    request, reply = take_a_step(lab, real, monkeypatch, goal="Say hello", max_steps=1)
    assert request["response_format"]["json_schema"]["name"] == "plan"
    assert "".join(reply["content"].split()).startswith('{"tasks":[{"description":')


@pytest.mark.parametrize("real", [LlamaCpp], indirect=True)
def test_the_messages_api_of_llama_cpp(lab, server, real):
    server.will(call("mark", text="A"))
    lab.run_task(max_steps=1, builtins=["read_file"])
    model = Model("small", provider="anthropic", base_url=real.url, api_key="not-checked")
    lab.resume(model=model, max_steps=2)
    [step] = [one for one in real.exchanges if one.path.endswith("/v1/messages")]
    assert step.status == 200 and b'"tool_result"' in step.request
    assert lab.state()["usage"]["steps"] == 2 and json.loads(step.body)["usage"]["input_tokens"]


@pytest.mark.parametrize("real", [LlamaCpp], indirect=True)
@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_a_streamed_chat_that_offers_a_tool(real, provider):
    def add(a: int, b: int):
        return a + b

    async def pieces():
        model = Model("small", provider=provider, base_url=f"{real.url}/v1")
        return [
            piece async for piece in Agent(model=model, tools=[add]).chat_stream("Who are you?")
        ]

    assert len(asyncio.run(pieces())) > 1
    [turn] = [one for one in real.exchanges if one.request]  # so it was not asked again
    assert json.loads(turn.request)["stream"]
