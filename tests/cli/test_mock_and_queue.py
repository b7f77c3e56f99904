"""The mock never passes for a model, and a worker runs what was queued."""

import pytest
from scripted import call, done, plan

GOAL = ("--id", "a", "--goal", "Fix the failing test", "--mock-delay", "0")


def set_a_key(monkeypatch, server):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_MODEL", "scripted")


def test_the_mocks_answer_says_that_no_model_worked(lab):
    assert "No language model worked on this goal" in lab.cli(*GOAL, "--json").json["answer"]


@pytest.mark.parametrize("steps", ["2", "99"])
def test_once_there_is_a_key_a_model_starts_over(lab, servers, monkeypatch, steps):
    lab.cli(*GOAL, "--max-steps", steps)
    set_a_key(monkeypatch, server := servers())
    server.will(plan("Fix it"), done(), call("list_files"), done("Fixed"))
    outcome = lab.cli(*GOAL, "--max-steps", "99", "--json").json
    assert (outcome["exit_code"], outcome["answer"], outcome["findings"]) == (0, "Fixed", {})
    assert outcome["tasks"][0]["description"] == "Fix it"


def test_a_mock_that_was_asked_for_stays(lab, server):
    assert lab.cli(*GOAL, "--provider", "mock").code == 0
    assert lab.cli(*GOAL).code == 0 and server.requests == []


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_worker_without_a_key_does_not_use_the_mock(lab, has_begun):
    if has_begun:
        lab.cli(*GOAL, "--max-steps", "2")
    lab.cli(*GOAL, "--queue", "--max-steps", "99")
    assert "this worker has none" in lab.cli("--worker", "--no-wait").err
    assert lab.cli("--list", "--json").json[0]["status"] == "paused"

    lab.cli("--queue", "--resume", "a", "--provider", "mock")
    lab.cli("--worker", "--no-wait")
    assert lab.cli("--list", "--json").json[0]["status"] == "completed"


def test_a_worker_runs_the_plan_and_instructions_as_they_were_queued(lab, server):
    server.rule = done()
    for name in "ab":
        lab.write("rules.txt", f"You serve {name}.")
        lab.plan({"id": "pay", "run": f"echo {name} >> ledger"}, "Sum up")
        lab.cli("--queue", "--id", name, "--plan", "plan.json", "--instructions", "rules.txt")
    lab.cli("--worker", "--no-wait", "--concurrency", "1")
    assert lab.ledger() == ["a", "b"]
    assert [
        f"You serve {n}." in seen.system for n, seen in zip("ab", server.requests, strict=True)
    ] == [True] * 2
    assert "changed run of pay" in lab.cli("--resume", "a").err


def test_a_real_models_work_is_not_dropped_with_the_mocks(lab, server):
    server.will(plan("Order"), done("Ordered"))
    lab.cli(*GOAL, "--review", "0")
    lab.cli("--tell", "a", "Survey the folder")
    lab.cli("--resume", "a", "--provider", "mock")
    tasks = lab.cli("--resume", "a", "--provider", "openai", "--json").json["tasks"]
    assert (tasks[0]["result"], len(server.requests)) == ("Ordered", 2)
