"""The examples of docs/library.md run, and a user's program passes `mypy --strict`."""

import os
import re
import subprocess
import sys

import pytest
from lab import ROOT

EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.DOTALL)
TYPES = """
from collections.abc import AsyncIterator
from typing import Any, assert_type

from agent import Agent, Event, Memory, Model, Outcome, ToolContext, tool
from agent import Modle  # type: ignore[attr-defined]
from agent.testing import ScriptedModel

@tool(repeatable=True)
def double(number: int, context: ToolContext[list[str]]) -> float:
    assert_type(context.deps, list[str])
    return 2 * number

@tool
def plain(context: ToolContext) -> None:
    context.deps.anything()

async def main(context: ToolContext[list[str]]) -> None:
    assert_type(double(1, context), float)
    double("1", context)  # type: ignore[arg-type]
    agent = Agent("G", model=Model("m", fallback=Model("n")), output_type=list[int], tools=[double])
    assert_type((await agent.arun()).output, list[int] | None)
    assert_type(Agent[int | str]("G", output_type=int | str).run().output, int | str | None)
    untyped: Outcome = Agent("G", model=ScriptedModel(["Hi", ("a", {"b": 1})])).run()
    pieces: AsyncIterator[str] = agent.chat_stream("Hello")
    assert_type(await agent.atell("More"), str | None)
    await agent.atell(3)  # type: ignore[arg-type]
    assert_type((await Agent.alist("dir"))[0].id, str)
    assert_type(await Memory(semantic=True).aexport(), dict[str, Any])
    async for event in agent.events(after=3):
        assert_type(event, Event)
"""


@pytest.mark.parametrize("number", range(8))
def test_each_example_runs(lab, number):
    assert len(EXAMPLES) == 8
    if "set_tracer_provider" in EXAMPLES[number]:  # which lasts for the process
        ran = subprocess.run(
            [sys.executable, "-c", EXAMPLES[number]], capture_output=True, check=True
        )
        assert b"execute_tool list_files" in ran.stdout
    else:
        exec(EXAMPLES[number], {"__name__": "example"})


@pytest.mark.slow
def test_users_programs_pass_strict_mypy(lab):
    """Strict mypy also reports a `type: ignore` that is not needed."""
    files = [lab.write(f"example_{n}.py", text) for n, text in enumerate([TYPES, *EXAMPLES])]
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", *files]
    command += (ROOT / "examples/service").glob("*.py")
    ran = subprocess.run(command, env=os.environ | {"MYPYPATH": str(ROOT)}, capture_output=True)
    assert ran.returncode == 0, ran.stdout.decode()
