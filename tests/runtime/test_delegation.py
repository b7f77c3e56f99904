"""add_task(wait=true) runs a task in a fresh context, and returns its result to the call."""

import signal
import threading

import pytest
from lab import HELD, until
from scripted import call, done, plan

from agent import Agent


def delegate(description, **more):
    return call("add_task", description=description, wait=True, **more)


def by_description(**scripts):
    """For `Server.rule`: each task's replies, by the first word of its description."""

    def reply(seen):
        one = scripts[seen.system.rpartition("): ")[2].split()[0]].pop(0)
        return one(seen) if callable(one) else one

    return reply


def test_the_result_comes_back_and_the_steps_do_not(lab, server, api):
    server.will(call("mark", text="before"), delegate("Search"))
    server.will(call("mark", text="inside"), done("In b.py"), done("The answer"))
    outcome = lab.run_task(api=api)
    assert (outcome.exit_code, outcome.answer, outcome.result) == (0, "The answer", "The answer")
    _, _, first, _, last = server.requests
    assert "marked before" not in first.text and "waits for it" in first.last
    assert "add_task" not in first.text
    assert last.results == ["marked before", "In b.py"] and "inside" not in last.text
    assert [(task["id"], task["role"]) for task in outcome.tasks] == [
        ("t", None),
        ("t.2", "delegate"),
    ]


def test_several_in_one_reply_run_together(lab, server):
    both = threading.Barrier(2, timeout=30)

    def once_both_have_begun(result):
        return lambda _: both.wait() is None or done(result)

    server.rule = by_description(
        Do=[delegate("Left") + delegate("Right") + call("mark", text="after"), done()],
        Left=[once_both_have_begun("L")],
        Right=[once_both_have_begun("R")],
    )
    assert lab.run_task(parallel=2).exit_code == 0 and len(server.requests) == 4
    assert server.requests[-1].results == ["L", "R", "marked after"]


def test_a_delegate_goes_before_tasks_that_have_not_begun(lab, server):
    lab.plan(*({"id": name, "description": name, "after": []} for name in ("First", "Second")))
    server.rule = by_description(First=[delegate("Help"), done()], Help=[done()], Second=[done()])
    lab.run(plan="plan.json")
    assert [seen.task for seen in server.requests] == ["First", "First.1", "First", "Second"]


def test_a_failure_is_the_calls_error_and_needs_no_repair(lab, server):
    server.will(plan("Lead"), delegate("Search"), call("mark_task_failed", reason="Not there"))
    server.will(done("It is nowhere."), call("list_files"), done("Confirmed."))
    outcome = lab.run("G", id="a")
    assert (outcome.exit_code, outcome.answer, outcome.warnings) == (0, "Confirmed.", [])
    assert server.requests[3].last == "Error: the task failed. Not there"


def test_a_delegate_cannot_delegate_and_a_bad_call_holds_up_no_other(lab, server):
    server.will(delegate("Search") + delegate("Later", after=["t"]) + delegate(""))
    server.will(delegate("Deeper"), done("Found"), done())
    assert lab.run_task().exit_code == 0
    assert "cannot add tasks" in server.requests[2].last
    results = " ".join(server.requests[-1].results)
    assert all(part in results for part in ("Found", "leave out `after`", "bad arguments"))


def test_a_sweep_of_commands_returns_each_items_result(lab, server):
    server.will(delegate("Try", run="echo got {item}; [ {item} != b ]", foreach=["a", "b"]), done())
    assert lab.run_task(yes=True).exit_code == 0
    result = server.requests[-1].last
    assert "[completed] a: got a" in result and "[failed] b: exit code 1" in result


@pytest.mark.parametrize("more", [{}, {"foreach": ["a", "b"]}])
def test_approvals_are_shared_and_a_denial_is_the_calls_result(lab, server, more):
    server.will(delegate("Send", run="echo sent >> ledger", **more), done())
    assert lab.run_task().reason == "approval"
    Agent(resume="a").deny("Not now")
    assert lab.resume().exit_code == 0 and lab.ledger() == []
    assert "Denied by the person. Not now" in server.requests[-1].last


def test_a_kill_while_it_waits_repeats_nothing(lab, server):
    server.will(delegate("Search"), call("run_command", command=HELD), done("Found"), done())
    running = lab.start(*lab.one_task(), "--yes")
    until(lab.ledger)
    running.signal(signal.SIGKILL).wait()
    lab.release()
    ran = lab.cli("--resume")
    assert ran.code == 0 and lab.ledger() == ["started"] and len(server.requests) == 4
    assert server.requests[-1].results == ["Found"] and "Do it (continuing)" in ran.err


@pytest.mark.parametrize(("skipped", "requests"), [("t", 2), ("t.1", 3)])
def test_a_skip_ends_the_delegate_too_or_alone(lab, server, skipped, requests):
    server.will(delegate("Search"), call("run_command", command=HELD), done())
    running = lab.start(*lab.one_task(), "--yes")
    until(lab.ledger)
    assert lab.cli("--skip", "a", skipped).code == 0
    assert running.finish().code == 0 and len(server.requests) == requests
    assert lab.state()["tasks"][1]["status"] == "skipped"


@pytest.mark.parametrize("task", ["t", "t.1"])
def test_a_redo_drops_the_delegates_and_their_findings(lab, server, task):
    server.will(delegate("Search"), call("remember_finding", key="k", value=1), done(), done())
    lab.run_task()
    Agent(resume="a").redo(task)
    assert [(one["id"], one["status"]) for one in lab.state()["tasks"]] == [("t", "pending")]
    assert not lab.state()["findings"]


def test_the_check_runs_after_the_caller_and_a_review_cannot_delegate(lab, server):
    server.will(plan("Lead"), delegate("Search"), done(), done())
    server.will(delegate("Mend it") + call("list_files"), done("Confirmed."))
    outcome = lab.run("G", id="a", check="true")
    assert outcome.answer == "Confirmed." and "cannot `wait`" in server.requests[-1].results[0]
    assert [event.task_id for event in lab.events if event.type == "checked"] == ["task-1"]


@pytest.mark.parametrize("ending", [done("Nothing"), call("mark_task_failed", reason="No")])
def test_the_same_delegation_again_and_again_is_a_loop(lab, server, ending):
    server.rule = lambda seen: delegate("Search") if seen.task == "t" else ending
    assert lab.run_task().reason == "stuck"


def test_a_repaired_task_asks_before_its_delegate_repeats_a_call(lab, server):
    lab.one_task()
    sending = delegate("Send"), call("mark", text="sent"), done()
    server.will(plan("Lead"), *sending, call("mark_task_failed", reason="A later step"))
    server.will(call("edit_task", task="task-1"), done(), *sending[:2])
    assert lab.run("G", tools=["tools.py"]).reason == "approval" and lab.ledger() == ["sent"]


def test_the_caller_learns_of_a_call_that_was_cut_off(lab, server):
    server.will(delegate("Send"), call("mark_and_block", text="sent"))
    server.will(call("mark_task_failed", reason="Unsure"), done())
    running = lab.start(*lab.one_task())
    until(lab.ledger)
    running.signal(signal.SIGKILL).wait()
    assert lab.resume().exit_code == 0
    assert "outcome unknown: mark_and_block" in server.requests[-1].last


def test_a_repair_may_delegate_its_fix(lab, server):
    server.will(plan("Lead"), call("add_task", description="Read", run="cat word"), done())
    server.will(delegate("Write it"), call("write_file", path="word", content="x"), done(), done())
    assert lab.run("G", id="a", yes=True, review=0).exit_code == 0
    assert [one["path"] for one in Agent(resume="a").diff("repair-1")] == ["word"]


def test_a_delegates_time_counts_toward_its_callers_timeout(lab, server):
    server.rule = delegate("Rest", run="sleep 0.3")
    outcome = lab.run_task(task={"timeout": 0.7}, yes=True)
    assert "timed out" in outcome.result and len(server.requests) <= 3
