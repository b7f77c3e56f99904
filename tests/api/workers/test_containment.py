"""One agent's trouble, or its greed, harms no other."""

import asyncio
import json
import time

import internals
import pytest
from lab import TOOLS, until
from scripted import call, done, error

from agent import Agent, Worker

DONE, BACKOFF = ("completed", "done"), ("paused", "backoff")
CRASH = f"""{TOOLS}
@tool
def crash():
    os._exit(9)
"""


def end_the_wait(lab, name):
    if (path := lab.dir / name / "backoff.json").exists():
        path.write_text(json.dumps(json.loads(path.read_text()) | {"until": None}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "cause"),
    [("def (", "SyntaxError"), ("import sys; sys.exit(1)", "SystemExit"), ("", "no tools")],
)
def test_a_bad_tools_file_is_named_and_tried_again(lab, fleet, source, cause):
    fleet.submit("bad", tools=[lab.write("own.py", TOOLS)])
    fleet.submit("good")
    lab.write("own.py", source)
    worked = fleet.work("--concurrency", "1")
    assert worked.code == 75 and fleet.states() == {"bad": BACKOFF, "good": DONE}
    health = lab.cli("--health")
    assert health.code == 1
    assert all(cause in text for text in (worked.err, health.out, lab.cli("--show", "bad").out))
    lab.write("own.py", TOOLS)
    end_the_wait(lab, "bad")
    assert fleet.work().code == lab.cli("--health").code == 0 and fleet.states()["bad"] == DONE


def test_a_backoff_is_gone_before_the_end_is_stored(lab, fleet):
    """Or a kill between the two would leave a finished agent listed as backed off."""

    def note_at_the_end(event):
        if event.type == "stopped":
            is_left.append((lab.dir / "a/backoff.json").exists())

    fleet.submit("a")
    Worker(per_agent=lambda id, user: 1 / 0, no_wait=True).run()
    end_the_wait(lab, "a")
    is_left = [(lab.dir / "a/backoff.json").exists()]
    Worker(per_agent=lambda id, user: {"on_event": note_at_the_end}, no_wait=True).run()
    assert is_left == [True, False]


@pytest.mark.parametrize(
    "action", [("--undo", "a", "--yes"), ("--redo", "a", "t"), ("--stop", "a")]
)
def test_a_backoff_ends_once_the_agent_is_restored_from_its_mirror(lab, server, action):
    mirror, backoff = lab.scratch / "mirror", lab.dir / "a/backoff.json"
    server.will(call("write_file", path="made", content="t"), done())
    plan = lab.plan({"id": "t", "description": "Write"}, {"run": "true", "approval": True})
    Agent(id="a", plan=plan, mirror=mirror, mirror_files=True).submit()
    Worker(per_agent=lambda id, user: 1 / 0, no_wait=True).run()
    assert lab.resume(mirror=mirror, dir=lab.scratch / "elsewhere").reason == "approval"
    assert backoff.exists()
    ran = lab.cli(*action)
    assert ran.code == 0, ran.err
    assert not backoff.exists() and Agent.list()[0].reason != "backoff"


def test_an_import_that_hangs_holds_up_no_other(lab, fleet):
    fleet.submit("slow", tools=[lab.write("own.py", TOOLS)])
    lab.write("own.py", f"{TOOLS}\nwhile not os.path.exists('go'): time.sleep(0.02)")
    fleet.submit("good", [call("mark", text="A")])
    fleet.worker()
    fleet.until("good", "done")
    lab.release()
    fleet.until("slow", "done")


def test_a_bad_key_store_or_workspace_harms_only_its_agent(lab, fleet):
    fleet.submit("key", lambda seen: error(401, "Wrong key"))
    fleet.submit("store")
    fleet.submit("workspace", workspace=lab.write("own/file", "").parent, tools=[])
    fleet.submit("good")
    (lab.root / "own").rename("moved")
    for path in lab.dir.glob("store*/**/*.json*"):
        path.write_text("junk")
    for path in lab.dir.glob("store*.json"):
        path.write_text("junk")
    lab.write("checkpoints/notes.json", "{}")
    worked = fleet.work("--concurrency", "1")
    assert "cannot be repaired" in worked.err and "notes" not in worked.err
    assert fleet.states() == {
        "key": ("paused", "login"),
        "store": ("damaged", "unreadable"),
        "workspace": BACKOFF,
        "good": DONE,
    }


def test_a_per_agent_function_that_raises_harms_only_that_agent(fleet):
    for name in ("a", "b"):
        fleet.submit(name)
    Worker(per_agent=lambda id, user: {"a": {}}[id], no_wait=True).run()
    assert fleet.states() == {"a": DONE, "b": BACKOFF}
    assert "KeyError" in fleet.listed()["b"].detail


@pytest.mark.slow
@pytest.mark.parametrize("where", ["tool crash", "tools file"])
def test_one_that_kills_the_worker_is_backed_off_and_then_left_alone(lab, fleet, where):
    fleet.submit("bad", lambda seen: call("crash"), tools=[lab.write("own.py", CRASH)])
    if where == "tools file":
        lab.write("own.py", "import os; os._exit(9)")
    fleet.submit("good", [call("mark", text="A")])
    codes = [fleet.work("--concurrency", "1").code for _ in range(3)]
    assert codes == [9, 9, 75] and fleet.states() == {"bad": BACKOFF, "good": DONE}
    assert f"2 times in a row. Its {where}" in lab.cli("--health").out
    for _ in range(3):
        end_the_wait(lab, "bad")
        assert fleet.work().code == 9
        named = fleet.work()
    assert named.code == 0 and "5 times in a row" in named.err
    end_the_wait(lab, "bad")
    assert fleet.work().code == 0 and fleet.states()["bad"] == ("crashed", "backoff")
    lab.write("own.py", TOOLS)
    fleet.scripts["bad"] = lambda seen: done()
    Agent(resume="bad").submit()
    assert fleet.work().code == 0 and fleet.states()["bad"] == DONE


@pytest.mark.slow
@pytest.mark.parametrize("culprits", [1, 3])
def test_a_slow_tool_is_not_blamed_for_the_crashes_of_others(lab, fleet, culprits):
    source = f"""{TOOLS}
@tool(repeatable=True)
def slow():
    time.sleep(3)
@tool(repeatable=True)
def crash():
    time.sleep(1)
    os._exit(9)
"""
    own, bad = [lab.write("own.py", source)], [f"bad{n}" for n in range(culprits)]
    fleet.submit("good", [call("slow")], tools=own)
    for name in bad:
        fleet.submit(name, [call("crash")], tools=own)
    while fleet.work().code:
        for name in fleet.listed():
            end_the_wait(lab, name)
    assert fleet.states() == {"good": DONE} | dict.fromkeys(bad, ("paused", "approval"))


def test_kills_from_outside_count_against_no_agent_whose_tool_works(lab, fleet):
    source = f"{TOOLS}\n@tool\ndef step(n: int):\n    n % 2 and os.kill(os.getpid(), 9)"
    script = [call("step", n=n) for n in range(8)]
    fleet.submit("a", script, tools=[lab.write("own.py", source)])
    assert [fleet.work().code for _ in range(5)] == [-9, -9, -9, -9, 0]


def test_an_agent_that_never_waits_gives_up_its_place_between_steps(lab, fleet, monkeypatch):
    def endless(seen):
        is_over = "other" in lab.ledger()
        return done() if is_over else call("mark", text=f"{seen.task}-{len(seen.results)}")

    monkeypatch.setattr(internals.loop, "SLICE_SECONDS", 0.1)
    for name in ("a", "b"):
        fleet.submit(name, endless, max_steps=500)
    fleet.submit("c", [call("mark", text="other")])
    assert Worker(concurrency=1, no_wait=True).run() == 0
    assert set(fleet.states().values()) == {DONE}
    assert len(set(lab.ledger())) == len(lab.ledger())
    asked = [(seen.task, len(seen.results)) for seen in fleet.server.requests]
    assert len(set(asked)) == len(asked)


@pytest.mark.parametrize("seconds", [2, pytest.param(7, marks=pytest.mark.slow)])
def test_a_rate_limit_holds_back_all_agents_and_they_return_one_at_a_time(fleet, server, seconds):
    def reply(seen):
        if len(server.requests) == 1:
            return error(429, "Slow down", retry_after=seconds)
        time.sleep(0.3)
        return done()

    fleet.submit("first", reply)
    worker = fleet.worker()
    until(lambda: server.requests)
    for n in range(5):
        fleet.submit(f"a{n}", reply)
    until(lambda: set(fleet.states().values()) == {DONE})
    refused, probe, following, *_ = (seen.at for seen in server.requests)
    assert probe - refused >= seconds and following - probe >= 0.3
    assert len(server.requests) == 7 and worker.poll() is None


def test_health_reports_a_provider_that_keeps_failing(lab, fleet, monkeypatch):
    fleet.submit("a", lambda seen: error(503, "Down", retry_after=60))
    assert fleet.work().code == 75 and lab.cli("--health").code == 0
    monkeypatch.setenv("STAYER_STALL_SECONDS", "0.01")
    assert "Its provider has been failing" in lab.cli("--health").out


def test_the_errors_of_one_request_hold_back_no_other_agent(fleet, server):
    fleet.submit("bad", lambda seen: error(500, "This request breaks me", retry_after=600))
    fleet.submit("good")
    assert fleet.work("--concurrency", "1").code == 75
    assert fleet.states() == {"bad": ("sleeping", "provider"), "good": DONE}


def test_a_workers_trust_covers_only_the_lines_that_it_started_with(lab, fleet):
    fleet.submit("here")
    fleet.submit("later", workspace=lab.write("own/file", "").parent)
    lab.write(".env", "BASH_ENV=/dev/null")
    worker = Worker(trust=True, no_wait=True)
    lab.write("own/.env", "BASH_ENV=planted.sh")
    worker.run()
    assert fleet.states() == {"here": DONE, "later": BACKOFF}
    assert "BASH_ENV" in fleet.listed()["later"].detail


@pytest.mark.parametrize("raised", [SystemExit, KeyboardInterrupt, asyncio.CancelledError])
def test_a_workers_callbacks_may_raise_anything(lab, caplog, raised):
    def fail(value):
        seen.append(value)
        raise raised

    seen = []
    Agent(id="a", plan=lab.plan({"run": "true"})).submit()
    assert Worker(no_wait=True, on_outcome=fail, on_notice=fail).run() == 0
    assert [one.status for one in seen if not isinstance(one, str)] == ["completed"]
    assert caplog.messages.count("callback_failed") == len(seen)
