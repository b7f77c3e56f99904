"""--list says what loading the agent would, whatever its cached summary says, and only reads."""

import json
import shutil

import pytest
from lab import HELD, ROOT, until
from scripted import call

from agent import Agent

MOCK = {"id": "a", "mock_delay": 0}


def listed(lab):
    before = lab.stored()
    [row] = lab.cli("--list", "--json").json
    assert lab.stored() == before
    return row


def row_of_show(lab, row):
    shown = lab.cli("--show", "a", "--json").json
    return {name: shown[name] for name in row}


def edit(lab, change):
    change(state := lab.state())
    (lab.dir / "a.json").write_text(json.dumps(state))


def segment(lab):
    return max((lab.dir / "a/journal").glob("*.jsonl"))


def append_garbage(lab):
    segment(lab).write_bytes(segment(lab).read_bytes() + b"one\ntwo\n")


def falsify_cache(lab):
    path = lab.dir / "a/journal/summary.json"
    path.write_text(path.read_text().replace("completed", "cancelled"))


def reopen_a_task(lab):
    edit(lab, lambda state: state["tasks"][0].update(status="pending"))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda lab: None, "done"),
        (lambda lab: (lab.dir / "a/journal/summary.json").unlink(), "done"),
        (lambda lab: (lab.dir / "a.json").write_text("{"), "done"),
        (falsify_cache, "done"),
        (reopen_a_task, "edited"),
        (lambda lab: Agent(resume="a").tell("More"), "told"),
        (append_garbage, "journal"),
        (lambda lab: (lab.dir / "a/journal/unrecorded.txt").write_text("Lost."), "journal"),
    ],
)
def test_it_agrees_with_show(lab, change, reason):
    lab.run("G", **MOCK)
    change(lab)
    row = listed(lab)
    assert row["reason"] == reason and row == row_of_show(lab, row)


def test_an_invalid_edit_is_listed_as_damage(lab):
    lab.run("G", **MOCK)
    edit(lab, lambda state: state.update(goals=[]))
    assert listed(lab)["status"] == "damaged"


def test_a_crash_is_seen_though_only_the_journal_has_it(lab):
    lab.plan({"id": "t", "run": HELD, "approval": True})
    assert lab.cli("--id", "a", "--plan", "plan.json").code == 3
    paused = lab.stored()
    lab.cli("--approve", "a")
    running = lab.start("--resume", "a")
    until(lab.ledger)
    assert lab.cli("--list", "--json").json[0]["status"] == "running"
    running.kill()
    running.wait()
    lab.release()
    until(lambda: not Agent(resume="a").show()["commands"])
    for backup in lab.dir.glob("a_*.json"):
        backup.unlink()
    for name in ("a.json", "a/journal/head.json", "a/journal/summary.json"):
        (lab.dir / name).write_bytes(paused[lab.dir / name])
    assert listed(lab)["status"] == "crashed"


def test_a_store_of_format_1(lab):
    shutil.copytree(ROOT / "tests/stored/format-1/checkpoints", lab.dir)
    row = listed(lab)
    assert row["tasks_total"] and row == row_of_show(lab, row)


def test_an_agent_is_not_asleep_while_one_of_its_tasks_works(lab, server):
    server.will(call("wait", seconds=3600))
    lab.plan({"description": "Wait", "after": []}, {"run": HELD, "after": []})
    running = lab.start("--plan", "plan.json", "--parallel", "2")
    until(lambda: lab.ledger() and Agent.list()[0].wake_at)
    assert Agent.list()[0].status == "running"
    lab.release()
    until(lambda: Agent.list()[0].status == "sleeping")
    running.kill()
