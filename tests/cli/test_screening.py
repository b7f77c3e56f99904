"""examples/screening, as docs/campaigns.md walks through it."""

import json
import math
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from lab import ROOT
from scripted import call, done

from agent import Agent

KT = 0.025693


@pytest.fixture(autouse=True)
def example(lab, monkeypatch):
    leftovers = shutil.ignore_patterns("results", "checkpoints", "batch*")
    shutil.copytree(ROOT / "examples/screening", lab.root, dirs_exist_ok=True, ignore=leftovers)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


def peak(release):
    """From the steady state's closed form, which the example does not use."""

    def rate(binding):
        up, down = math.exp((0.1 + binding) / (2 * KT)), math.exp((0.1 - binding) / (2 * KT))
        return release * up * 200 * down / (200 * down + 200 / down + release * up)

    return max((n / 1000 for n in range(-400, 400)), key=rate)


def winner(outcome):
    return float(re.search(r"([+-][\d.]+) eV", outcome.result)[1])


@pytest.mark.slow
def test_it_finds_the_peak_and_finds_it_anew_once_the_script_is_mended(lab):
    outcome = lab.run(id="a", plan="plan.yaml", parallel=4)
    assert winner(outcome) == pytest.approx(peak(50), abs=0.0125)
    script = lab.root / "simulate.py"
    script.write_text(script.read_text().replace("200.0, 50.0", "200.0, 5.0"))
    assert Agent(resume="a").redo("@stale").reset[0] == "simulate-1:-0.4"
    outcome = lab.resume()
    assert winner(outcome) == pytest.approx(peak(5), abs=0.0125)
    assert outcome.tasks[0]["attempts"] == 1


@pytest.mark.parametrize("has_sandbox", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_model_drives_the_rounds(lab, server, monkeypatch, has_sandbox):
    if has_sandbox:
        monkeypatch.delenv("STAYER_SANDBOX")

    def steer(seen):
        if "State the best" in seen.system.rpartition("Current task")[2]:
            return done(re.search(r"- best: (.*)", seen.last)[1] + " eV")
        if not seen.results:
            return call("get_progress", task=re.findall(r'task="(.*?)"', seen.last)[-1])
        results = [json.loads(found) for found in re.findall(r"-> (\{.*\})", seen.last)]
        best = max(results, key=lambda result: result["rate"])["binding"]
        step = (results[1]["binding"] - results[0]["binding"]) / 4
        reply = call("remember_finding", key="best", value=f"{best:+}")
        if step >= 0.005:
            batch = [round(best + n * step, 4) for n in range(-2, 3)]
            reply += call(
                "add_task", description="S", run="python simulate.py {item}", foreach=batch
            )
            reply += call("add_task", description="Steer")
        return reply + done()

    server.rule = steer
    allowed = {} if has_sandbox else {"allow": ["python simulate.py *"]}
    outcome = lab.run(plan="with_model.yaml", parallel=4, **allowed)
    report = next(task for task in outcome.tasks if task["id"] == "report")
    assert float(report["result"].split()[0]) == pytest.approx(peak(50), abs=0.0125)
    assert sum(task["parent"] is not None for task in outcome.tasks) == 15
