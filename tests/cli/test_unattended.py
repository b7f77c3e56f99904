"""Health, notifications and deleting."""

import json
import os
import signal
import subprocess
import sys
from datetime import timedelta

import internals
import pytest
from lab import HELD, ROOT, until
from scripted import Stall, call, done, error

from agent import Agent, Pause, UsageError


@pytest.fixture
def hook(servers):
    hook = servers()
    hook.pages["/made-up-token"] = {}
    hook.target = f"json://127.0.0.1:{hook.server_port}/made-up-token"
    return hook


def titles(hook):
    return [json.loads(posted)["title"] for posted in hook.posted]


def faults():
    return " ".join(fault for agent in Agent.health() for fault in agent.faults)


@pytest.mark.slow
def test_pauses_failures_and_completion_are_reported_once_each(lab, server, hook, clock):
    for replies in (
        [call("gated", text="x")],
        [],
        [call("mark_task_failed", reason="No")],
        [],
    ):
        server.will(*replies)
        if lab.run_task(notify=hook.target).reason == "approval" and not replies:
            Agent(resume="a").approve()
    server.rule = error(503, "Down.")
    assert [lab.resume(notify=hook.target, no_wait=True).exit_code for _ in "12"] == [75, 75]
    server.will(done("All done"))
    lab.resume(notify=hook.target)
    endings = ["paused (approval)", "failed (task)", "paused (provider)", "completed (done)"]
    assert titles(hook) == [f"Stayer: a {ending}" for ending in endings]
    assert "All done" in json.loads(hook.posted[-1])["message"]
    assert not any(b"made-up-token" in data for data in lab.stored().values())


def test_a_failed_notification_harms_nothing_and_a_missing_one_is_said(lab, server, hook):
    server.will(call("mark", text="1"), done())
    assert lab.run_task(notify=f"{hook.target}/wrong", max_steps=1).reason == "budget"
    assert "could not be sent" in lab.said()
    assert lab.resume(max_steps=2).exit_code == 0 and "Notifications are off" in lab.said()


def test_a_bad_url_or_a_missing_extra_is_refused(lab, monkeypatch):
    with pytest.raises(UsageError, match="Apprise"):
        lab.run("G", notify="nowhere://x")
    monkeypatch.setitem(sys.modules, "apprise", None)
    with pytest.raises(UsageError, match=r"pip install '\.\[notify\]'"):
        lab.run("G", notify="nowhere://x")
    assert not lab.dir.exists()


@pytest.mark.slow
def test_health_finds_a_stall_and_a_crash(lab, server, hook, monkeypatch):
    monkeypatch.setenv("STAYER_LEASE_SECONDS", "2")
    server.will(Stall())
    running = lab.start(*lab.one_task())
    until(lambda: server.requests)
    assert faults() == ""
    with monkeypatch.context() as impatient:
        impatient.setenv("STAYER_STALL_SECONDS", "0.001")
        assert "recorded nothing" in faults()
    running.signal(signal.SIGSTOP)
    until(lambda: "suspended" in faults())
    running.signal(signal.SIGKILL).finish()
    assert lab.cli("--health", "--notify", hook.target).code == 1
    assert "a: It crashed" in json.loads(hook.posted[0])["message"]


@pytest.mark.parametrize(
    ("reply", "hours"), [(call("wait", seconds=86400), 25), (error(503, "No"), 1)]
)
def test_health_finds_an_agent_that_nothing_resumes(lab, server, clock, reply, hours):
    server.rule = reply
    lab.run_task(no_wait=True)
    clock.time += timedelta(hours=hours)
    assert faults() == ""
    clock.time += timedelta(hours=2)
    assert "nothing to resume it" in faults()


@pytest.mark.slow
def test_prune_takes_completed_agents_alone_and_asks_first(lab):
    for name, steps in (("done", 99), ("done-too", 99), ("paused", 1), ("told", 99)):
        lab.run("G", id=name, mock_delay=0, max_steps=steps)
    Agent(resume="told").tell("There is more")
    for path in lab.stored():
        os.utime(path, (0, 0))
    before = lab.stored()
    assert "done-too" in lab.cli("--prune", "--dry-run").out
    assert lab.cli("--prune").code == 2 and lab.stored() == before
    assert lab.piped("y\n", "--delete", "done").code == 0
    assert lab.cli("--delete", "done", "--yes").code == 2  # and it does not take done-too
    assert [one["id"] for one in lab.cli("--prune", "--yes", "--json").json["agents"]] == [
        "done-too"
    ]
    assert {path.name[:4] for path in lab.dir.iterdir()} == {".git", "paus", "told"}
    assert lab.run(resume="paused", max_steps=99).exit_code == 0


def test_delete_never_touches_a_running_agent_or_command(lab):
    lab.plan({"run": HELD})
    running = lab.start("--id", "a", "--plan", "plan.json")
    until(lab.ledger)
    assert lab.cli("--delete", "a", "--yes").code == 75
    running.signal(signal.SIGKILL).finish()
    with pytest.raises(Pause, match="command"):
        Agent(resume="a").delete()
    Agent(resume="a").stop()
    Agent(resume="a").delete()
    assert list(lab.dir.iterdir()) == []


def test_the_log_rotates_and_segments_are_compressed(lab, monkeypatch):
    monkeypatch.setattr(internals.event_log, "ROTATE_BYTES", 300)
    monkeypatch.setattr(internals.journal, "SEGMENT_BYTES", 5000)
    lab.run("G", id="a", mock_delay=0)
    assert 0 < sum(path.stat().st_size for path in lab.dir.glob("a/log*")) < 1200
    assert len(list(lab.dir.glob("a/journal/*.gz"))) > len(list(lab.dir.glob("a/journal/*.jsonl")))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["stayer@.service", "stayer-worker.service"])
def test_systemd_accepts_the_unit(lab, name):
    (lab.write("../home/.local/bin/stayer", "#!/bin/sh\n")).chmod(0o700)
    unit = lab.write(name.replace("@", "@a"), (ROOT / "examples/systemd" / name).read_bytes())
    env = {**os.environ, "XDG_RUNTIME_DIR": str(lab.scratch)}
    verify = ["systemd-analyze", "--user", "verify", unit]
    checked = subprocess.run(verify, env=env, capture_output=True, text=True)
    assert checked.returncode == 0 and unit.name not in checked.stderr, checked.stderr
