"""examples/night does its job through two kills, and repeats nothing."""

import subprocess
import sys

import pytest
from lab import ROOT

from agent import Agent


@pytest.mark.slow
def test_the_example_leaves_a_branch_and_a_report(lab, monkeypatch):
    def git(*words):
        return subprocess.check_output(["git", *words], cwd=folder, text=True)

    monkeypatch.delenv("STAYER_SANDBOX")
    folder = lab.root / "night"
    command = [sys.executable, ROOT / "examples/night/demo.py", folder]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert ran.returncode == 0 and ran.stdout.count("kill -9") == 2, ran.stderr
    assert git("status", "--porcelain") == "" and "math.log" not in git("show", "main:decay.py")
    assert git("diff", "--name-only", "main", "stayer/night").split() == ["decay.py", "decay.svg"]

    agent = Agent(resume="night", dir=folder / "checkpoints")
    events = list(agent.events())
    commands = [event.job.command for event in events if event.type == "job_started"]
    assert sum("pip" in command for command in commands) == 1
    results = [event for event in events if event.type == "call_finished"]
    assert [one.outcome for one in results].count("ok") == len(results) - 1  # the failing test
    formula, callers = (one.content for one in results if one.name == "add_task")
    assert "decay.py" in formula and "plot.py" in callers
    assert any("exp(-ln(2) t / T)" in one.content for one in results)
    page = agent.report().read_text()
    assert all(part in page for part in ("<table>", "data:image/svg+xml", "merge stayer/night"))
