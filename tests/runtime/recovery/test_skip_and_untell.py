"""What a person can do about a mistake."""

import shlex
from pathlib import Path

import pytest
from lab import HELD, until
from mistakes import GIVE_UP, WRONG, add, run, script, statuses
from scripted import call, done, plan

from agent import Agent, UsageError

LAST = {"id": "last", "run": "echo last >> ledger"}
START = ("--id", "a", "--plan", "plan.json")


def test_a_failed_run_ends_with_its_cause_and_commands_that_work(lab):
    lab.plan({"id": "it's", "run": "echo no such flag >&2; exit 2"}, LAST)
    ran = lab.cli(*START, "--dir", "my agents")
    *_, cause, _, skip, tell, resume = ran.err.splitlines()
    assert ran.code == 1 and "no such flag" in cause and "--tell a" in tell
    assert skip in lab.cli("--show", "a", "--dir", "my agents").out
    assert lab.cli(*shlex.split(skip)[2:]).code == 0
    assert "paused (skipped)" in lab.cli("--list", "--dir", "my agents").out
    assert lab.cli(*shlex.split(resume)[4:]).code == 0 and lab.ledger() == ["last"]


def test_failures_that_are_not_shown_are_counted(lab):
    lab.plan(*({"id": f"t{n}", "run": "false", "after": []} for n in range(5)))
    assert "--report a has 2 more failures." in lab.cli(*START).err


@pytest.mark.slow
@pytest.mark.parametrize("task", [{"run": HELD}, {"run": HELD, "foreach": [1, 2, 3]}])
def test_a_running_command_is_ended_and_the_run_goes_on(lab, task):
    lab.plan({"id": "slow", "retries": 2, **task}, LAST)
    running = lab.start(*START, "--json")
    until(lab.ledger)
    assert "in progress" in lab.cli("--skip", "a", "slow").err
    ran = running.finish()
    assert (ran.code, lab.ledger()) == (0, ["started", "last"])
    assert {task["status"] for task in ran.json["tasks"][:-1]} == {"skipped"}
    assert Agent(resume="a").show()["command_output"] == []


def test_a_pending_task_of_a_running_agent_is_skipped(lab):
    lab.plan({"run": HELD}, LAST)
    running = lab.start(*START)
    until(lab.ledger)
    assert Agent(resume="a").skip("last")
    until(lambda: "You skipped last" in running.err)
    lab.release()
    assert (running.finish().code, lab.ledger()) == (0, ["started"])


def test_what_follows_a_skipped_task_still_waits_for_what_came_before(lab):
    lab.plan({"run": "test -e go"}, {"id": "b", "run": "true"}, {"id": "c", "run": "true"}, LAST)
    lab.cli(*START)
    Agent(resume="a").skip("c"), Agent(resume="a").skip("b")
    assert (lab.resume(parallel=4).exit_code, lab.ledger()) == (1, [])
    lab.release()
    assert (lab.resume().exit_code, lab.ledger()) == (0, ["last"])


def test_the_command_of_a_crashed_agent_is_ended_at_the_resume(lab):
    lab.plan({"id": "slow", "run": HELD}, LAST)
    running = lab.start(*START)
    until(lab.ledger)
    running.signal(9).wait()
    assert "next runs" in lab.cli("--skip", "a", "slow").err
    assert lab.resume().exit_code == 0 and lab.ledger() == ["started", "last"]


@pytest.mark.parametrize(
    "reply",
    [call("ask_user", question="Which?"), call("wait", seconds=9999), call("gated", text="A")],
)
def test_a_task_that_waits_is_skipped(lab, server, reply):
    server.will(reply)
    assert lab.run_task(no_wait=True).exit_code in (3, 75)
    Agent(resume="a").skip("t")
    outcome = lab.resume(no_wait=True)
    assert (outcome.exit_code, outcome.requests, lab.ledger()) == (0, [], [])


def test_one_item_of_a_failed_sweep_is_skipped(lab):
    sweep = {"id": "s", "foreach": [1, 2], "run": "echo {item} >> ledger; [ {item} = 1 ]"}
    lab.plan(sweep, LAST)
    assert lab.cli(*START).code == 1
    Agent(resume="a").skip("s:2")
    assert lab.resume().exit_code == 0 and lab.ledger() == ["1", "2", "last"]


def test_a_skip_ends_the_tasks_repair_too(lab, server):
    script(lab, server, add(WRONG), repair_1=[call("ask_user", question="Which flag?")])
    assert run(lab).reason == "question"
    Agent(resume="a").skip("task-2")
    outcome = lab.resume()
    assert (outcome.exit_code, statuses(outcome)["repair-1"]) == (0, "skipped")


def test_a_skip_does_not_get_round_the_goals_check(lab):
    lab.plan({"id": "t", "run": "false"})
    lab.cli(*START, "--check", "false")
    lab.cli("--skip", "a", "t")
    assert lab.resume().exit_code == 1


@pytest.mark.parametrize("allowed", [True, False], ids=["allowed", "skipped"])
@pytest.mark.parametrize("parallel", ["1", "2"])
def test_the_goals_check_runs_again_after_work_that_failed(lab, allowed, parallel):
    build = {"id": "build", "run": "touch out", "check": "test -e out"}
    spoil = "until grep -rq 'task_[f]inished' checkpoints; do sleep 0.02; done; rm out; false"
    lab.plan(build, {"id": "tidy", "run": spoil, "after": [], "allow_failure": allowed})
    lab.cli(*START, "--check", build["check"], "--parallel", parallel)
    if not allowed:
        lab.cli("--skip", "a", "tidy")
    outcome = lab.resume()
    assert (outcome.exit_code, outcome.tasks[-1]["description"]) == (1, "Check the goal")


@pytest.mark.parametrize("field", ["check", "run"])
def test_a_tasks_own_check_is_not_the_goals_if_other_work_ended_while_it_ran(lab, field):
    Path("out").touch()
    other_has_ended = "until grep -rq 'task_[f]inished' checkpoints; do sleep 0.02; done"
    check = f"test -e out && touch seen && {other_has_ended}"
    spoil = "until test -e seen; do sleep 0.02; done; rm out"
    build = {"id": "build", "run": "true", field: check}
    lab.plan(build, {"id": "tidy", "run": spoil, "after": []})
    ran = lab.cli(*START, "--check", check, "--parallel", "2", "--no-sandbox", "--json")
    assert (ran.code, ran.json["tasks"][-1]["description"]) == (1, "Check the goal")


@pytest.mark.parametrize(("task", "cause"), [("nope", "has no task"), ("last", "has ended")])
def test_a_wrong_skip_is_refused(lab, task, cause):
    lab.plan(LAST)
    lab.cli(*START)
    ran = lab.cli("--skip", "a", task)
    assert ran.code == 2 and cause in ran.err


def test_what_is_taken_back_in_time_is_never_heard(lab, server):
    server.will(GIVE_UP, done())
    lab.run_task()
    agent = Agent(resume="a")
    agent.tell("Use inches"), agent.tell("Use the new data")
    for text, cause in (("use", "Several things"), ("metres", "Nothing"), (" ", "told")):
        with pytest.raises(UsageError, match=cause):
            agent.untell(text)
    assert "Withdrawn: Use inches" in lab.cli("--untell", "a", "INCHES").err
    assert lab.resume().exit_code == 0
    assert "inches" not in server.requests[-1].text and "new data" in server.requests[-1].text


def test_a_model_that_has_heard_it_is_told_and_later_tasks_are_not(lab, server):
    def tell(_):
        Agent(resume="a").tell("Use inches")
        return call("get_progress")

    def untell(_):
        Agent(resume="a").untell("inches")
        return call("get_progress")

    server.will(plan("One", "Two"), tell, untell, done(), done())
    assert run(lab).exit_code == 0
    *_, heard, withdrawn, later = server.requests
    assert "Use inches" in heard.last and "withdrawn" in withdrawn.last
    assert "inches" not in withdrawn.system + later.text


def test_a_further_goal_is_taken_back_until_it_is_planned(lab, server):
    server.will(plan("One"), done())
    run(lab)
    agent = Agent(resume="a")
    agent.tell("Also plot it")
    assert agent.untell("plot") == "Also plot it"
    assert lab.resume().exit_code == 0 and len(server.requests) == 2
    agent.tell("Also fit it")
    server.will(plan("Fit"), done())
    lab.resume()
    with pytest.raises(UsageError, match="planned already"):
        agent.untell("fit")
