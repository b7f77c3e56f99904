"""The members of the library that the command line is built on."""

import asyncio
import hashlib
import json
import sys

import internals
import pytest

from agent import Agent, Answer, Memory
from agent.testing import ScriptedModel

COMMAND = "echo A >> ledger"
RUN, DONE = ("run_command", {"command": COMMAND}), ("mark_task_complete", {"result": "done"})


def test_on_request_answers_without_a_pause(lab):
    def allow(request):
        asked.append(request)
        return Answer(approved=True, always=True)

    asked = []
    assert (
        Agent("G", model=ScriptedModel([RUN, RUN, DONE]), on_request=allow).run().status
        == "completed"
    )
    [request] = asked
    assert request["subject"] == COMMAND and request["scope"] and lab.ledger() == ["A", "A"]


def test_progress_names_each_limit_as_the_reference_does(lab):
    def note(_):
        seen.extend((one.flag, one.most, one.used) for one in agent.progress.limits)

    seen = []
    agent = Agent("G", model=ScriptedModel([DONE]), max_steps=9, on_event=note)
    assert agent.run().exit_code == 0 and seen[-1] == ("--max-steps", 9, 2)


def test_an_async_one_can_deny_with_a_reason(lab):
    async def deny(_):
        return Answer(approved=False, reason="Not today")

    agent = Agent("G", model=ScriptedModel([RUN, DONE]), on_request=deny)
    assert agent.run().status == "completed" and not lab.ledger()
    assert "Denied. Not today" in [entry["content"] for entry in agent.transcript("task-1")]


@pytest.mark.parametrize(
    ("on_request", "is_logged"),
    [(lambda _: None, False), (lambda _: 1 / 0, True), (sys.exit, True), (lambda _: "yes", True)],
)
def test_with_no_answer_the_request_waits(lab, on_request, is_logged):
    outcome = Agent("G", id="a", model=ScriptedModel([RUN]), on_request=on_request).run()
    assert outcome.reason == "approval" and not lab.ledger()
    assert ("on_request_failed" in (lab.dir / "a/log.jsonl").read_text()) == is_logged


@pytest.mark.parametrize("has_subject", [True, False])
def test_an_approval_names_the_subject_or_else_the_question(lab, has_subject):
    lab.run("G", id="a", model=ScriptedModel([RUN]))
    if not has_subject:  # as format 1 stored it
        del (state := lab.state())["requests"][0]["subject"]
        (lab.dir / "a.json").write_text(json.dumps(state))
    asking = "" if has_subject else "Run this command?\n"
    assert lab.cli("--approve", "a", "--json").json["detail"] == f"Approved: {asking}{COMMAND}"


def test_progress_is_there_during_a_run(lab):
    def watch(event):
        if event.type == "job_started" and (now := agent.progress):
            [name] = now.active()[-1:]
            seen.append((now.tasks_done, now.task(name)["parent"], now.counts("s")["pending"]))

    lab.plan({"id": "s", "run": "echo {item}", "foreach": [1, 2]})
    seen, agent = [], Agent(plan="plan.json", on_event=watch)
    assert agent.run().status == "completed" and agent.progress is None
    assert seen == [(0, "s", 1), (1, "s", 0)]


def test_a_conversation_of_several_turns(lab):
    async def talk():
        async with Agent(user="jo").conversation() as chat:
            await chat.reply("The freezer's code is 4417.")
            await chat.update_memory()
            return await chat.reply("What is the freezer's code?"), chat.show()

    reply, shown = asyncio.run(talk())
    assert "4417" in reply and shown["provider"] == "mock"
    assert Memory(user="jo").show().items() <= shown.items()


def test_a_checkpoint_in_batches_has_the_digest_of_its_whole_content(lab, monkeypatch):
    monkeypatch.setattr(internals.checkpoint, "BATCH_SIZE", 2)
    lab.plan({"id": "s", "run": "echo {item}", "foreach": ['é\n  "tasks": [', 2, 3, 4]})
    lab.run(id="a", plan="plan.json")
    stated = (state := lab.state()).pop("digest")
    assert len(state["tasks"]) == 5
    assert stated == hashlib.sha256(json.dumps(state, sort_keys=True).encode()).hexdigest()


def test_show_gives_the_time_of_a_wait_once(lab):
    lab.plan({"run": "true"})
    assert lab.run(id="a", plan="plan.json", every="1h", no_wait=True).reason == "schedule"
    lines = lab.cli("--show", "a").out.splitlines()
    assert len([line for line in lines if line.startswith("Waiting")]) == 1
