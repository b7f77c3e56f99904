"""Unfinished work never exits 0, and a message claims only what was done."""

import re
import signal

import psutil
import pytest
from lab import HELD, until
from scripted import Stall, call, done, plan

from agent import Agent


@pytest.mark.parametrize(
    "after", [call("run_command", command="exit 4"), call("read_file", path="no"), call("nothing")]
)
def test_a_call_that_fails_after_mark_task_complete_keeps_the_task_open(lab, server, after):
    server.will(done() + after + call("mark", text="1"), call("mark_task_failed", reason="Broken"))
    assert lab.run_task(yes=True).exit_code == 1
    assert "The task has not ended" in server.requests[-1].results[1]


def test_a_call_that_succeeds_after_mark_task_complete_does_not(lab, server):
    server.will(done() + call("mark", text="1"))
    assert lab.run_task().exit_code == 0 and lab.ledger() == ["1"]


@pytest.mark.slow
@pytest.mark.parametrize("running", [False, True])
def test_what_is_told_to_a_plan_of_commands_becomes_a_further_goal(lab, server, running):
    server.will(plan("Plot it"), done("plotted"))
    first = lab.start("--id", "a", "--plan", lab.plan({"run": HELD}))
    until(lab.ledger)
    if not running:
        first.signal(signal.SIGKILL).finish()
    told = lab.cli("--tell", "a", "Plot the results")
    assert told.code == 0 and "further goal" in told.err
    lab.release()
    assert first.finish().code == (3 if running else -9)
    assert lab.resume(review=0).result == "plotted"
    assert "Plot the results" in server.requests[0].last


def test_telling_a_schedule_of_commands_is_refused(lab):
    lab.run(id="a", plan=lab.plan({"run": "true"}), every="1d", no_wait=True)
    before, told = lab.stored(), lab.cli("--tell", "a", "Go faster")
    assert told.code == 2 and "no model" in told.err and lab.stored() == before


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["timeout 1h", "setsid -w", "timeout 1h env -i"])
@pytest.mark.parametrize("how", ["--stop", "--stop after a kill", "timeout"])
def test_ending_a_command_ends_what_has_left_its_group(lab, wrapper, how):
    lab.write("sim.sh", f"trap '' TERM; echo $$ > pid; {HELD}")
    task = {"run": f"{wrapper} sh sim.sh && echo done", "timeout": 2 if how == "timeout" else 600}
    running = lab.start("--id", "a", "--plan", lab.plan(task))
    until(lab.ledger)
    if "kill" in how:
        running.signal(signal.SIGKILL).finish()
    if how != "timeout":
        stopped = lab.cli("--stop", "a")
        assert stopped.code == 0 and "Ended 1 command." in stopped.err
    running.finish()
    until(lambda: has_ended(int((lab.root / "pid").read_text())), 5)


@pytest.mark.slow
def test_stop_says_so_if_a_command_lives_on(lab):
    running = lab.start("--id", "a", "--plan", lab.plan({"run": f"echo $PPID > pid; {HELD}"}))
    until(lab.ledger)
    running.signal(signal.SIGKILL).finish()
    supervisor = psutil.Process(int((lab.root / "pid").read_text()))
    supervisor.suspend()
    try:
        stopped = lab.cli("--stop", "a")
    finally:
        supervisor.resume()
    assert stopped.code == 75 and "has not ended" in stopped.err and "Ended" not in stopped.err


@pytest.mark.slow
@pytest.mark.parametrize("crashed", [False, True])
def test_stop_claims_no_command_that_there_was_not_and_clears_a_crash(lab, server, crashed):
    server.will(Stall(), done())
    running = lab.start(*lab.one_task())
    until(lambda: server.requests)
    if crashed:
        running.signal(signal.SIGKILL).finish()
    stopped = lab.cli("--stop", "a")
    assert stopped.code == 0 and "command" not in stopped.err
    assert ("Stopped." in stopped.err) != crashed
    assert "interrupted (stopped)" in lab.cli("--list").out and lab.cli("--health").code == 0
    assert "not running" in lab.cli("--stop", "a").err
    assert lab.resume().exit_code == 0


def test_list_shows_what_has_been_answered_or_told(lab, server):
    server.will(call("gated", text="1") + call("gated", text="2"), done())
    lab.run_task()
    Agent(resume="a").approve(1)
    assert Agent.list()[0].reason == "approval" and '"2"' in Agent.list()[0].detail
    Agent(resume="a").approve(2)
    assert "paused (answered)" in lab.cli("--list").out
    assert lab.resume().exit_code == 0
    Agent(resume="a").tell("More")
    assert "paused (told)" in lab.cli("--list").out


def test_list_counts_stale_tasks(lab):
    lab.run(id="a", plan=lab.plan({"id": "t", "run": "true"}, {"run": "echo"}))
    assert "stale" not in lab.cli("--list").out
    lab.run(id="a", plan=lab.plan({"id": "t", "run": ":"}, {"run": "echo"}))
    assert "2/2 (2 stale)" in lab.cli("--list").out and Agent.list()[0].tasks_stale == 2


@pytest.mark.slow
def test_show_tells_a_queued_job_from_a_running_one(lab, slurm):
    held = {"run": HELD, "resources": {"options": {"begin": "now+1hour"}}}
    running = lab.start("--id", "a", "--plan", lab.plan(held), "--executor", "slurm")
    until(lambda: "Submitted as job" in running.err)
    assert "A command is queued" in (shown := lab.cli("--show").out)
    assert f"Cluster jobs queued: {slurm.jobs('pending')[0]}" in shown
    slurm("scontrol", "update", f"job={slurm.jobs('pending')[0]}", "StartTime=now")
    until(lab.ledger)
    assert "A command is running" in lab.cli("--show").out
    lab.release()
    assert running.finish().code == 0


def places(ran):
    return re.findall(r"^\[(\d+/\d+)\]", ran.err, re.MULTILINE)


def test_the_runs_count_agrees_with_list_on_a_sweep(lab):
    ran = lab.cli("--plan", lab.plan({"foreach": [1, 2, 3], "run": "true"}, {"run": "false"}))
    assert places(ran)[-1] == "5/5" and "4/5" in lab.cli("--list").out


def test_the_runs_count_only_rises_when_the_model_adds_a_task(lab, server):
    server.will(call("add_task", description="Run", run="true") + done(), done())
    ran = lab.cli("--plan", lab.plan("One", "Two"), "--yes")
    assert places(ran) == ["1/2", "2/3", "3/3"]


def test_the_mock_does_not_take_up_what_was_told_to_a_plan_of_commands(lab):
    lab.run(id="a", plan=lab.plan({"run": "test -e go"}))
    lab.release()
    assert lab.cli("--tell", "a", "I made the file").code == 0
    assert lab.resume().reason == "model"


def test_a_task_that_continues_keeps_its_place(lab):
    lab.run(
        id="a", plan=lab.plan({"run": "true"}, {"id": "s", "foreach": [1, 2, 3], "run": "true"})
    )
    assert lab.cli("--redo", "a", "s:2").code == 0
    assert places(lab.cli("--resume", "a"))[0] == "2/5"
