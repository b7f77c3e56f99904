"""What may have happened is not done again unless the model is told, or the person agrees."""

import threading

import pytest
from lab import HELD, until
from scripted import call, done

from agent import Agent, tool

FAILED = call("mark_task_failed", reason="no")
ADD = call("add_task", description="Send", run="echo sent >> ledger")


@pytest.fixture
def pay():
    released = threading.Event()

    def pay(amount: int):
        released.wait()

    yield pay
    released.set()


@pytest.mark.slow
@pytest.mark.parametrize("retries", [0, 1])
@pytest.mark.parametrize("cut", [call("pay", amount=75), call("run_command", command="sleep 75")])
def test_the_attempt_after_a_timeout_is_told_what_was_cut_off(lab, server, pay, retries, cut):
    server.will(cut + call("mark", text="late") + call("run_command", command="touch late"), done())
    outcome = lab.run_task(pay, task={"timeout": "1s", "retries": retries}, yes=True)
    if not retries:
        assert outcome.exit_code == 1
        outcome = lab.resume(tools=[pay])
    briefing = server.requests[-1].last
    assert outcome.exit_code == 0 and "outcome unknown" in briefing and "75" in briefing
    assert "late" not in briefing and lab.ledger() == [] and not (lab.root / "late").exists()


def test_an_unknown_outcome_outlasts_any_number_of_failed_attempts(lab, server):
    server.will(call("run_command", command="kill -9 $$"), FAILED, FAILED, done())
    assert lab.run_task(task={"retries": 2}, yes=True).exit_code == 0
    assert server.requests[1].last.startswith("killed by signal 9\noutcome unknown")
    assert "kill -9 $$" in server.requests[-1].last
    assert "outcome_unknown" not in lab.state()["tasks"][0]


@pytest.mark.parametrize("retries", [0, 1])
@pytest.mark.parametrize(("again", "sent"), [([ADD], ["sent"]), ([], [])])
def test_what_a_failed_attempt_added_is_removed_and_the_next_is_told(
    lab, server, retries, again, sent
):
    server.will(ADD, call("add_task", description="Read it"), FAILED, *again, done())
    ran = lab.cli(*lab.one_task(retries=retries), "--yes")
    ran = ran if retries else lab.cli("--resume")
    assert ran.code == 0 and lab.ledger() == sent and "added: task-2, task-3" in ran.err
    assert "were removed, and never ran" in server.requests[3].last


ENDS = {
    "timeout": {"run": "echo ran >> ledger; [ -e go ] || sleep 60", "timeout": "0.5s"},
    "signal": {"run": "echo ran >> ledger; [ -e go ] || kill -9 $$"},
    "a child's signal": {"run": "echo ran >> ledger; [ -e go ] || sh -c 'kill -9 $$' || exit"},
    "check": {
        "run": "echo ran >> ledger",
        "check": ": {item}; [ -e go ] || sleep 60",
        "timeout": "0.5s",
    },
}


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("more", [{}, {"retries": 3}, {"foreach": [1]}])
def test_once_asks_before_it_runs_again(lab, end, more):
    first = lab.run(id="a", plan=lab.plan({**ENDS[end], **more, "once": True}), yes=True)
    assert first.exit_code == (3 if "retries" in more else 1)
    lab.release()
    for _ in range(2):
        asked = lab.resume()
        assert asked.reason == "approval" and "outcome unknown" in asked.detail
    assert lab.ledger() == ["ran"]
    Agent(resume="a").approve()
    assert lab.resume().exit_code == 0 and lab.ledger() == ["ran"] * 2


def test_once_asks_after_the_plan_is_mended_and_denying_fails_it(lab):
    task = {**ENDS["timeout"], "id": "t", "once": True}
    lab.run(id="a", plan=lab.plan(task))
    lab.plan(task | {"timeout": "1h"})
    assert lab.resume().reason == "approval"
    Agent(resume="a").deny()
    assert lab.resume().tasks[0]["status"] == "failed"
    assert "outcome unknown" in lab.resume(yes=True).detail and lab.ledger() == ["ran"]


@pytest.mark.parametrize(
    "task", [ENDS["signal"], {"run": "echo ran >> ledger; [ -e go ]", "once": True}]
)
def test_a_command_that_is_safe_to_repeat_or_plainly_failed_is_retried(lab, task):
    assert lab.run(id="a", plan=lab.plan(task)).exit_code == 1
    lab.release()
    assert lab.resume().exit_code == 0 and lab.ledger() == ["ran"] * 2


def test_a_fork_asks_before_a_once_command_that_the_original_began(lab):
    running = lab.start("--id", "a", "--plan", lab.plan({"run": HELD, "once": True}))
    until(lab.ledger)
    Agent(resume="a").fork(id="b")
    lab.release()
    assert running.finish().code == 0
    assert lab.run(resume="b").reason == "approval" and lab.ledger() == ["started"]


@pytest.mark.parametrize("then", ["give it back", "drop the call"])
def test_an_approved_call_waits_for_its_function(lab, server, then):
    ordered = []

    @tool(approval=True)
    def order(item: str):
        ordered.append(item)

    server.will(call("order", item="Pt"), done())
    assert lab.run_task(order).reason == "approval"
    Agent(resume="a").approve()
    for _ in range(2):
        waiting = lab.cli("--resume")
        assert waiting.code == 3 and "--without order" in waiting.err and len(server.requests) == 1
    if then == "give it back":
        assert lab.resume(tools=[order]).exit_code == 0 and ordered == ["Pt"]
    else:
        assert lab.cli("--resume", "--without", "order").code == 0 and ordered == []
        assert "there is no tool order" in server.requests[-1].last


def test_a_once_command_that_its_own_timeout_ended_asks_first(lab):
    lab.plan({"run": "timeout 0.5 sh -c 'echo sent >> ledger; sleep 60'", "once": True})
    assert lab.run(id="a", plan="plan.json").exit_code == 1
    assert lab.resume().reason == "approval" and lab.ledger() == ["sent"]
