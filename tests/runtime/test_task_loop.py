"""Planning, the tool loop, checks, and never a false success."""

import json
import time

import pytest
from scripted import Say, call, done, error, plan

from agent import Agent, UsageError


def test_a_wrong_plan_goes_back_with_its_fault(lab, server, api):
    server.will(Say("Sure! First we look."), Say('{"tasks": []}'))
    server.will(Say('```json\n{"tasks": ["Only task"]}\n```'), done())
    outcome = lab.run("G", api=api, review=0)
    assert [task["description"] for task in outcome.tasks] == ["Only task"]
    assert '"strict": true' in server.requests[0].text and "json_schema" in server.requests[0].text
    assert "not JSON" in server.requests[1].last
    assert "at least 1 item" in server.requests[2].last


def test_a_model_that_cannot_plan_pauses_the_run(lab, server):
    server.rule = Say("no")
    outcome = lab.run("G", id="a")
    assert (outcome.exit_code, outcome.reason, len(server.requests)) == (3, "stuck", 4)
    server.will(plan("T"), done())
    assert lab.resume(review=0).status == "completed"


def test_the_step_cap_is_no_success(lab, server):
    server.rule = lambda seen: call("mark", text=str(len(seen.results)))
    ran = lab.cli(*lab.one_task(), "--max-steps", "3")
    assert ran.code == 3 and "--max-steps" in ran.err and "--resume a" in ran.err
    assert len(server.requests) == 3
    assert (Agent.list()[0].status, Agent.list()[0].reason) == ("paused", "budget")
    server.will(done())
    assert lab.resume(max_steps=4).status == "completed"


@pytest.mark.parametrize("reply", [Say(""), Say("All done!"), Say("And then", cut_off=True)])
def test_a_reply_with_no_call_earns_a_reminder_and_never_a_completion(lab, server, api, reply):
    server.rule = reply
    outcome = lab.run_task(api=api)
    assert (outcome.exit_code, outcome.reason) == (3, "stuck")
    assert "called no tool" in server.requests[1].last
    assert outcome.tasks[0]["status"] == "in_progress"


def test_a_failed_task_exits_1_and_blocks_those_after_it(lab, server):
    server.will(plan("One", "Two"), call("mark_task_failed", reason="no data"))
    ran = lab.cli("--goal", "G", "--id", "a", "--repairs", "0", "--review", "0")
    assert ran.code == 1 and "no data" in ran.out
    assert [task["status"] for task in lab.state()["tasks"]] == ["failed", "pending"]
    server.will(done(), done())
    assert [task["attempts"] for task in lab.resume().tasks] == [2, 1]
    assert "no data" in server.requests[2].last


def test_errors_and_bad_arguments_go_back_to_the_model(lab, server, api):
    def divide(a: int, b: int):
        return a / b

    def leave():
        raise SystemExit(4)

    calls = call("divide", a=1, b=0) + call("divide", a="x") + call("divide", a=1, b=2, c=3)
    calls += call("no such.tool") + call("leave") + Say(calls=[("divide", "[1]")])
    server.will(calls + done("too soon"), done("really"))
    assert lab.run_task(divide, leave, api=api).result == "really"
    expected = (
        "ZeroDivisionError",
        "a: Input should be a valid integer",
        "c: unknown field",
        "there is no tool",
        "SystemExit(4)",
        "not a JSON object",
        "an earlier call in this reply failed",
    )
    for result, cause in zip(server.requests[1].results, expected, strict=True):
        assert result.startswith("Error:") and cause in result


@pytest.mark.parametrize("cut_off", [False, True])
def test_half_an_argument_is_not_run_and_poisons_nothing(lab, server, api, cut_off):
    server.will(Say(calls=[("mark", '{"text": "a')], cut_off=cut_off), done())
    assert lab.run_task(api=api).status == "completed"
    assert "cut off or are not JSON" in server.requests[1].last
    assert lab.ledger() == []


def test_a_check_decides_completion(lab, server):
    server.will(done("claimed"), call("write_file", path="out.txt", content="x"), done("true"))
    assert lab.run_task(task={"check": "cat out.txt"}).result == "true"
    assert "No such file" in server.requests[1].last


def test_a_check_that_keeps_failing_fails_the_task(lab, server):
    server.rule = done()
    outcome = lab.run_task(task={"check": "false", "retries": 1})
    assert (outcome.exit_code, outcome.tasks[0]["attempts"], len(server.requests)) == (1, 2, 6)


def test_the_goals_check_runs_once_all_else_is_done(lab, server):
    server.will(
        plan("One", "Two"), done(), done(), call("write_file", path="go", content=""), done()
    )
    check = "echo ran >> ledger; test -e go"
    assert lab.run("G", id="a", check=check, review=0).status == "completed"
    assert lab.ledger() == ["ran", "ran"]
    assert lab.resume(check="false").exit_code == 1


def test_findings_progress_and_added_tasks(lab, server):
    stored = call("remember_finding", key="band gap", value={"eV": 1.1})
    looked_up = call("recall_finding", key="band gap") + call("recall_finding", key="the gap")
    server.will(stored + call("add_task", description="More"), looked_up + call("get_progress"))
    server.will(done(), done("more done"))
    outcome = lab.run_task()
    exact, nearest, progress = server.requests[2].results[2:]
    assert json.loads(exact) == outcome.findings["band gap"] == {"eV": 1.1}
    assert "- band gap:" in nearest
    assert "0 of 2 tasks done" in progress and "[pending] task-2: More" in progress
    assert outcome.result == "more done"
    assert lab.state()["findings"]["band gap"].keys() >= {"value", "task_id", "at"}


def test_the_prompt_is_byte_stable_within_a_task(lab, server):
    server.will(call("remember_finding", key="k", value="v"), call("mark", text="A"), done())
    lab.run_task()
    first, second, third = (seen.items for seen in server.requests)
    assert second[: len(first)] == first and third[: len(second)] == second


def test_a_long_plan_shows_a_window(lab, server):
    server.will(done())
    lab.run(plan=lab.plan(*(f"Task number {n}" for n in range(3000))), max_steps=1)
    assert len(server.requests[0].system.partition("Goal:")[2]) < 1500


def test_instructions_and_without(lab, server):
    lab.write("rules.md", b"\xef\xbb\xbfUse SI units.\r\n")
    server.will(
        call("add_task", description="x", run="true")
        + call("write_file", path="rules.md", content=""),
        done(),
    )
    lab.run_task(instructions="rules.md", without=["run_command"])
    assert "instructions:\nUse SI units.\n" in server.requests[0].system
    assert "run_command" not in server.requests[0].tools
    assert [
        "may not run commands" in server.requests[1].results[0],
        "read-only" in server.requests[1].last,
    ] == [True, True]


@pytest.mark.parametrize(
    ("name", "cause"), [("run_comand", "run_command"), ("mark_task_complete", "could end")]
)
def test_without_refuses_a_slip(lab, name, cause):
    with pytest.raises(UsageError, match=cause):
        lab.run("G", without=name)


def test_a_model_task_has_a_timeout(lab, server):
    def hang():
        time.sleep(60)

    server.will(call("hang"))
    outcome = lab.run_task(hang, task={"timeout": "0.5s"})
    assert (outcome.exit_code, outcome.result) == (1, "The task timed out after 0.5 s.")


def test_a_refused_request_pauses_and_fails_no_task(lab, server):
    server.will(error(404, "model 'scripted' not found"))
    outcome = lab.run_task()
    assert (outcome.exit_code, outcome.reason) == (3, "model")
    assert outcome.tasks[0]["status"] == "in_progress"


@pytest.mark.parametrize("asks_first", [True, False])
def test_a_task_does_not_end_before_its_answer_is_read(lab, server, asks_first):
    question = call("ask_user", question="Is it right?")
    server.will(question + done("early") if asks_first else done("early") + question, done("late"))
    assert lab.run_task().reason == "question"
    Agent(resume="a").tell("No, redo it")
    assert lab.resume().result == "late" and "No, redo it" in server.requests[-1].text


def test_a_task_is_shown_the_results_of_the_tasks_that_ran_last(lab, server):
    server.will(done())
    lab.run(plan=lab.plan(*({"run": f"echo result-{n}."} for n in range(22)), "Sum up"))
    shown = [n for n in range(22) if f"): result-{n}." in server.requests[0].last]
    assert shown == list(range(2, 22))
