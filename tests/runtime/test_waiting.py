"""Waits and cycles are stored times."""

import os
import signal
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import internals
import pytest
from lab import HELD, ROOT, until
from scripted import call, done, error, plan

from agent import Agent, Memory, UsageError

DAY = timedelta(days=1)


def test_a_wait_outlives_a_kill_and_a_message_ends_it(lab, server):
    server.will(call("wait", seconds=3600), done())
    running = lab.start(*lab.one_task())
    until(lambda: "Waiting for task t" in running.err)
    [listed] = Agent.list()
    assert listed.status == "sleeping" and listed.wake_at > datetime.now(UTC)
    running.signal(signal.SIGKILL).finish()

    early = lab.cli("--resume", "--no-wait", "--json")
    assert early.code == 75 and early.json["wake_at"] == listed.wake_at.isoformat()
    assert "sleeping (60 min more)" in lab.cli("--list").out and len(server.requests) == 1
    running = lab.start("--resume")
    until(lambda: "Waiting for task t" in running.err)
    Agent(resume="a").tell("It has arrived")
    assert running.finish().code == 0 and "It has arrived" in server.requests[-1].last


def test_a_wait_is_stored_before_it_is_announced(lab, server, clock):
    server.will(call("wait", seconds=10), done())
    lab.run_task()
    said = [getattr(event, "text", event.type)[:12] for event in lab.events]
    assert said.index("wait_started") < said.index("Waiting for ")


@pytest.mark.parametrize(("away", "slept", "said"), [(6, [4], "over."), (130, [], "2 min late")])
def test_a_resumed_wait_ends_at_its_own_time(lab, server, clock, away, slept, said):
    server.will(call("wait", seconds=10), done())
    assert lab.run_task(no_wait=True).status == "sleeping"
    clock.time += timedelta(seconds=away)
    assert lab.resume().exit_code == 0
    assert clock.slept == slept and said in server.requests[-1].last


def test_no_wait_leaves_a_command_running(lab, monkeypatch):
    monkeypatch.setattr(internals.performers_commands, "GRACE_SECONDS", 0.1)
    lab.plan({"run": HELD})
    assert lab.run(id="a", plan="plan.json", no_wait=True).reason == "command"
    lab.release()
    until(lambda: lab.run(id="a", no_wait=True).exit_code == 0)
    assert lab.ledger() == ["started"]


@pytest.mark.parametrize(
    ("first", "options"),
    [
        (call("wait", seconds=999), {"no_wait": True}),
        (call("gated", text="x"), {}),
        (call("mark", text="x"), {"max_steps": 1}),
        (call("mark_task_failed", reason="x"), {}),
        (done(), {"every": "1d", "no_wait": True}),
        (error(429, "Later.", Retry_After=10800), {"no_wait": True}),
    ],
)
def test_an_idle_resume_writes_nothing(lab, server, first, options):
    server.will(first)
    outcome, stored = lab.run_task(**options), lab.stored()
    assert lab.run_task(**options) == outcome and lab.stored() == stored


def test_missed_cycles_fire_once_and_old_ones_do_not_grow_the_state(lab, server, clock):
    sizes, began = [], clock.time
    for number, days in enumerate([0, 1, 1, 30.5, 1, 1]):
        clock.time += days * DAY
        kept = call("remember_finding", key=f"k{number % 2}", value=number)
        server.will(plan("Look"), kept + done(f"Saw {number}"))
        lab.events.clear()
        outcome = lab.run("Watch", id="a", every="1d", no_wait=True, review=0)
        assert (outcome.exit_code, len(outcome.tasks)) == (75, 1)
        assert (outcome.wake_at - began) % DAY == timedelta(0) < outcome.wake_at - clock.time <= DAY
        sizes.append(len(str(lab.state() | {"answers": "bounded; see test_answer.py"})))
        if days > 1:
            assert [e.late for e in lab.events if e.type == "cycle_started"] == ["30 days"]
    assert outcome.findings == {"k0": 4, "k1": 5} and "Saw 4" in server.requests[-1].text
    assert abs(sizes[-1] - sizes[2]) < 50
    assert lab.resume(every="off").status == "completed"


def test_a_cron_expression_is_in_local_time(lab, clock):
    lab.plan({"run": "true"})
    due = lab.run(plan="plan.json", every="30 6 * * fri", no_wait=True).wake_at.astimezone()
    assert f"{due:%a %H:%M}" == "Fri 06:30" and due - clock.time < 7 * DAY


@pytest.mark.parametrize("every", ["often", "0", "61 * * * *", "0 0 31 2 *", "9" * 30])
def test_a_bad_schedule_is_refused(lab, every):
    with pytest.raises(UsageError, match="cron expression"):
        lab.run("G", every=every)
    assert not lab.dir.exists()


def test_one_failed_cycle_does_not_end_the_schedule_and_three_do(lab, clock):
    lab.plan({"run": "echo x >> ledger; [ $(wc -l < ledger) = 2 ]"})
    outcome = lab.run(plan="plan.json", every="6h")
    assert outcome.exit_code == 1 and len(lab.ledger()) == 5 and clock.slept == [6 * 3600] * 4


def test_each_cycle_follows_the_plan_file(lab, clock):
    lab.plan({"id": "a", "run": "echo old >> ledger"}, {"run": "echo removed >> ledger"})
    lab.run(id="a", plan="plan.json", every="1d", no_wait=True)
    lab.plan({"id": "a", "run": "echo new >> ledger"}, {"run": "false"})
    assert lab.run(id="a", no_wait=True).exit_code == 1  # the added task belongs to this cycle
    clock.time += DAY
    lab.run(id="a", no_wait=True)
    assert lab.ledger() == ["old", "removed", "new"]


def test_each_cycle_reads_the_users_memory_again(lab, server, clock):
    memory = Memory(lab.dir, "ada")
    memory.add("The goal needs the freezer code 4417.")
    server.will(lambda _: memory.forget("4417") and done(), done())
    lab.run_task(every="1d", max_steps=2, user="ada")
    assert ["4417" in seen.text for seen in server.requests] == [True, False]


def test_a_second_ctrl_c_in_a_chat_waits_for_the_save(lab, server):
    server.will(call("work"))
    program = """
        import os, signal, time
        from agent import Agent
        from agent.common.fs import Disk

        def slow_sync(disk, descriptor, sync=Disk.sync):
            Disk.sync = sync
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.5)
            sync(disk, descriptor)
            print("saved")

        def work() -> str:
            "Press Ctrl+C now, and again during the next write."
            Disk.sync = slow_sync
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(60)

        signal.signal(signal.SIGINT, signal.default_int_handler)  # it may be inherited as ignored
        try:
            Agent(user="ann", tools=[work]).chat("Work.")
        except KeyboardInterrupt:
            print("raised")
    """
    command = [sys.executable, lab.write("script.py", program)]
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    assert subprocess.check_output(command, env=env, text=True).split() == ["saved", "raised"]
