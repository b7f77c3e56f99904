"""Give it a goal, press Ctrl+C, resume."""

import json
import os
import re
import signal
import stat

import pytest
from lab import until
from scripted import Stall, call, done, plan

from agent import Agent, UsageError


def test_goal_ctrl_c_list_resume(lab):
    lab.write("notes.txt", "The catalyst is platinum.\nIts performance is good.\n")
    running = lab.start("--goal", "Analyze catalyst performance", "--mock-delay", "0.3")
    until(lambda: "[2/4]" in running.err)
    stopped = running.signal(signal.SIGINT).finish()
    assert stopped.code == 130
    [listed] = lab.cli("--list", "--json").json
    assert f"--resume {listed['id']}" in stopped.err
    assert re.fullmatch(r"agent_\d{8}_\d{6}", listed["id"])
    assert (listed["status"], listed["reason"], listed["wake_at"]) == (
        "interrupted",
        "SIGINT",
        None,
    )
    assert 1 <= listed["tasks_done"] < listed["tasks_total"] == 4
    assert re.search(r"AGE.*\n.* \d+ s +interrupted \(SIGINT\) +\d/4 +Analyze", lab.cli("-l").out)

    resumed = lab.cli("--resume", "--mock-delay", "0")
    assert resumed.code == 0
    assert "[1/4]" not in resumed.err
    assert "Changed mock-delay: 0.3 -> 0.0" in resumed.err
    assert "No language model worked on this goal" in resumed.out.partition("Results")[0]
    assert resumed.err.splitlines()[-1].startswith("The mock is no language model")
    assert "The workspace holds 1 file." in resumed.out
    state = lab.state(listed["id"])
    assert [(t["status"], t["attempts"]) for t in state["tasks"]] == [("completed", 1)] * 4
    assert state["findings"]["notes.txt"]["value"] == "The catalyst is platinum."
    assert state["goals"] == ["Analyze catalyst performance"]
    assert "The catalyst is platinum." in (lab.dir / listed["id"] / "report.md").read_text()
    assert {stat.S_IMODE(path.stat().st_mode) for path in lab.stored()} == {0o600}


@pytest.mark.parametrize(
    ("number", "api"), [(signal.SIGINT, "chat"), (signal.SIGTERM, "responses")]
)
def test_the_task_in_progress_goes_on_from_its_last_step(lab, server, number, api):
    lab.one_task()
    server.will(plan("First", "Second", "Third"), call("remember_finding", key="k", value="v1"))
    server.will(done("first result"), call("mark", text="A"), Stall())
    running = lab.start("--goal", "G", "--tools", "tools.py", "--api", api, "--review", "0")
    until(lambda: len(server.requests) == 5)
    assert running.signal(number).finish().code == 128 + number

    server.will(done(), done("the end"))
    resumed = lab.cli("--resume", "--json")
    assert (resumed.code, resumed.json["result"]) == (0, "the end")
    assert server.requests[5].raw == server.requests[4].raw
    assert [seen.task for seen in server.requests[5:]] == ["task-2", "task-3"]
    assert "first result" in server.requests[3].last and "k: v1" in server.requests[3].last
    assert lab.ledger() == ["A"]


@pytest.mark.slow
def test_a_signal_during_start_up_still_leaves_an_agent_to_resume(lab):
    slow_import = "import pathlib, time\npathlib.Path('ledger').write_text('x')\ntime.sleep(1)\n"
    lab.write("tools.py", f"{slow_import}from agent import tool\n@tool\ndef f(): pass")
    running = lab.start("--goal", "G", "--id", "a", "--tools", "tools.py", "--mock-delay", "0")
    until(lab.ledger)
    assert running.signal(signal.SIGINT).finish().code == 130
    assert lab.state()["usage"]["steps"] == 0
    assert lab.resume().status == "completed"


def test_backups_rotate_and_are_not_taken_for_agents(lab):
    outcome = lab.run("G", mock_delay=0, keep=2)
    names = sorted(path.name for path in lab.dir.glob("*.json"))
    assert names == [f"{outcome.id}{end}.json" for end in ("", "_0006", "_0007")]
    assert [agent.id for agent in Agent.list()] == [outcome.id]


def test_a_checkpoint_follows_each_task_and_save_checkpoint(lab, server):
    seen = []

    def look(reply):
        return lambda _: seen.append(lab.state()) or reply

    server.will(plan("One", "Two"), done(), look(call("save_checkpoint", reason="r")), look(done()))
    lab.run("G", id="a", review=0)
    assert [task["status"] for task in seen[0]["tasks"]] == ["completed", "pending"]
    assert seen[1]["transcript"][-1]["content"] == "Checkpoint saved."
    assert seen[1]["transcript"][-1]["task_id"] == "task-2"


def test_no_folder_an_empty_one_and_strangers_files_are_ordinary(lab):
    assert lab.cli("--list", "--json").json == []
    assert not lab.dir.exists()
    for name, text in {
        "data.json": "[1]",
        "run_0001.json": "{",
        "notes.json": '{"goals": []}',
    }.items():
        lab.write(f"checkpoints/{name}", text)
    lab.write("checkpoints/old/file", "")
    nothing = lab.cli("--resume")
    assert nothing.code == 0
    assert str(lab.dir) in nothing.err and "--goal" in nothing.err
    assert Agent.list() == []
    with pytest.raises(UsageError, match="not Stayer's"):
        lab.run("G", id="data")
    assert (lab.dir / "data.json").read_text() == "[1]"


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--resume", "nobody"], "no agent 'nobody'"),
        (["--resume", "--dir", "nowhere"], "no folder"),
        (["--goal", "G", "--list"], "one action per call"),
        (["--goal", " "], "--goal is empty"),
        (["--goal", "G", "--id", "run_0001"], "cannot be an id"),
        (["--goal", "G", "--keep", "0"], "keep"),
        (["--goal", "G", "--dir", "/dev/null/x"], "Not a directory"),
        ([], "--resume"),
    ],
)
def test_bad_usage_exits_2_and_changes_nothing(lab, args, cause):
    ran = lab.cli(*args)
    assert ran.code == 2 and cause in ran.err
    assert not lab.dir.exists()


def test_latest_is_by_the_recorded_time_and_ids_may_be_shortened(lab):
    for name in ("old-run", "new-run"):
        lab.run("G", id=name, mock_delay=0, max_steps=1)
    os.utime(lab.dir / "new-run.json", (0, 0))
    assert lab.run(resume=True, max_steps=99).id == "new-run"

    choice = lab.run(resume=True)
    assert choice.exit_code == 3 and "old-run (paused)" in choice.detail
    with pytest.raises(UsageError, match="fits several"):
        lab.run(resume="run")
    assert lab.run(resume="old", max_steps=99).status == "completed"
    assert lab.run(resume="w-run").id == "new-run"


def test_a_second_agent_in_one_second_gets_a_suffix(lab, clock):
    first, second = (lab.run("G", mock_delay=0).id for _ in range(2))
    assert second == f"{first}-2"
    assert [agent.id for agent in Agent.list()] == [second, first]


def test_id_continues_without_retrying_and_resume_retries(lab):
    path = lab.plan({"id": "flaky", "run": "echo try >> ledger; test -e go"}, {"run": "echo after"})
    assert [lab.run(id="a", plan=path).exit_code for _ in range(2)] == [1, 1]
    assert lab.ledger() == ["try"]
    lab.release()
    assert lab.resume().result == "after"
    before = lab.stored()
    assert lab.run(id="a", plan=path).exit_code == 0
    assert lab.stored() == before
    with pytest.raises(UsageError, match="another goal"):
        lab.run("Something else", id="a")


def test_stayer_dir_names_the_folder(lab):
    lab.write(".env", "STAYER_DIR=elsewhere")
    lab.run("G", id="a", mock_delay=0, trust=True)
    assert json.loads((lab.root / "elsewhere/a.json").read_text())["identity"]["id"] == "a"
