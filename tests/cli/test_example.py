"""examples/catalyst, with no model and with one."""

import json
import shutil

import pytest
from lab import ROOT
from scripted import call, done, plan


@pytest.fixture(autouse=True)
def example(lab):
    leftovers = shutil.ignore_patterns("out", "checkpoints")
    shutil.copytree(ROOT / "examples/catalyst", lab.root, dirs_exist_ok=True, ignore=leftovers)


@pytest.mark.slow
def test_the_plan_recovers_what_the_data_were_made_from(lab):
    ran = lab.cli("--plan", "plan.yaml")
    assert ran.code == 0 and "no task needs a model" in ran.err
    analysis = json.loads((lab.root / "out/analysis.json").read_text())
    energies = [fit["activation_kJ_per_mol"] for fit in analysis["fits"].values()]
    assert energies == pytest.approx([62, 48, 91, 74], abs=3)
    assert "C-31 converts" in (lab.root / "out/report.md").read_text()


def test_a_model_gets_the_same_steps_and_a_wrong_simulation_is_caught(lab, server, monkeypatch):
    monkeypatch.delenv("STAYER_SANDBOX")
    lab.write("out/simulation.json", '{"rate_per_s": 1.0, "conversion": 0.5}')
    server.will(plan("Study"), call("analyse") + call("validate"), done())
    server.will(call("read_file", path="out/analysis.json"), done())
    assert lab.cli("--goal", "G", "--tools", "tools.py").code == 0
    analysed, validated = server.requests[2].results
    assert analysed.startswith("C-31 is the fastest of 4")
    assert validated.startswith("Error: ValueError")
    assert {"simulate", "report"} <= server.requests[2].tools.keys()
