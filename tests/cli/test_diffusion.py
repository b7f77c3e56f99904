"""examples/diffusion, by the command in its README. The model knows only what it is shown."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from lab import ROOT
from scripted import by_task, call, done, plan

FIT = call("run_command", command="python fit.py")


def propose(seen):
    run = re.search(r"python simulate.py \S+", seen.last)[0] + " {item}"
    sweep = call("add_task", description="Simulate", run=run, foreach=list(range(500, 901, 100)))
    return sweep + call("add_task", description="Fit the results") + done("Proposed a sweep.")


def repair(seen):
    flag = re.search(r"arguments are required: (\S+)", seen.last)[1]
    run, reason = f"python simulate.py {flag} {{item}}", "NOTES.txt is out of date."
    return call("edit_task", task="task-2", run=run, reason=reason) + done("Corrected the flag.")


def conclude(seen):
    return done(re.search(r"Activation energy.*", seen.last)[0])


@pytest.mark.slow
def test_a_sweep_is_proposed_repaired_and_reviewed(lab, server, monkeypatch):
    shutil.copytree(ROOT / "examples/diffusion", lab.root, dirs_exist_ok=True)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.delenv("STAYER_SANDBOX")
    server.rule = by_task(
        plan=[plan("Read NOTES.txt, and set up the runs")],
        task_1=[call("read_file", path="NOTES.txt"), propose],
        repair_1=[repair],
        task_3=[FIT, conclude],
        review_1=[FIT, conclude],
    )
    [flags] = re.findall(r"^stayer (.*)", (lab.root / "README.md").read_text(), re.M)
    ran = lab.cli(*shlex.split(flags), "--id", "a", "--parallel", "2")
    assert ran.code == 0 and ran.out.startswith("Answer\n  Activation energy")
    assert server.sent_for("repair-1")[0].last.count("are required") == 1

    report = (lab.dir / "a/report.md").read_text()
    answer = report.split("\n## ")[1]
    energy = re.match(r"Answer\n.*?([\d.]+) eV, from 5 temperatures", answer, re.S)[1]
    assert float(energy) == pytest.approx(0.65, abs=0.01) and "python fit.py" in answer
    assert "results/700.json" in report and "NOTES.txt is out of date" in report
