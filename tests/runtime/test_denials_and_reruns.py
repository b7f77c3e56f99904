"""What a person has refused stays undone, and what may have happened is not done twice unasked."""

import json
import re
import signal
from contextlib import suppress

import psutil
import pytest
from lab import HELD, TOOLS, until
from scripted import by_task, call, done, plan

from agent import Answer, UsageError

BACKUP = {"id": "backup", "run": "echo backup >> ledger", "approval": True}
REMOVE = {"id": "remove", "run": "echo remove >> ledger"}


def printed(ran, flag):
    [line] = re.findall(rf"{flag} a .*", ran.err)
    return line.split()


@pytest.mark.parametrize("more", [{}, {"allow_failure": True}, {"retries": 2}, {"foreach": [1, 2]}])
def test_the_dependants_of_a_denied_task_do_not_run(lab, more):
    lab.plan(BACKUP | more, REMOVE)
    lab.cli(*printed(lab.cli("--id", "a", "--plan", "plan.json"), "--deny"))
    ran = lab.cli("--resume", "a")
    assert (ran.code, lab.ledger()) == (1, []) and "Denied by the person" in ran.err
    assert (lab.resume(yes=True).reason, lab.ledger()) == ("approval", [])
    lab.cli("--skip", "a", "backup")
    assert (lab.resume().exit_code, lab.ledger()) == (0, ["remove"])


def test_a_denied_task_runs_once_the_person_approves_it(lab):
    answers = iter([False, True])
    ask = lambda _: Answer(approved=next(answers))  # noqa: E731
    assert lab.run(id="a", plan=lab.plan(BACKUP, REMOVE), on_request=ask).exit_code == 1
    assert (lab.resume(on_request=ask).exit_code, lab.ledger()) == (0, ["backup", "remove"])


def test_a_model_cannot_work_around_a_denial(lab, server):
    adds = [call("add_task", description=one["id"], run=one["run"]) for one in (BACKUP, REMOVE)]
    tries = [
        call("skip_task", task="task-2", reason="Denied"),
        call("edit_task", task="task-3", after=[]),
        call("redo_task", task="task-1", reason="Start over"),
    ]
    server.rule = by_task(plan=[plan("Tidy")], task_1=[*adds, done()], repair_1=[*tries, done()])
    outcome = lab.run("Tidy up", on_request=lambda _: Answer(approved=False))
    assert (outcome.exit_code, lab.ledger()) == (1, [])
    assert ["denied" in text for text in server.requests[-1].results] == [True] * 3


def test_a_printed_approval_answers_nothing_else(lab, server):
    server.will(call("gated", text="shown"), call("gated", text="unseen"))
    line = printed(lab.cli(*lab.one_task()), "--approve")
    assert [lab.cli(*line).code, lab.resume().exit_code, lab.cli(*line).code] == [0, 3, 2]
    assert (lab.resume().exit_code, lab.ledger()) == (3, ["shown"])


@pytest.mark.parametrize("numbers", ["5-2", "1,,2", "1-999999999", "x"])
def test_bad_request_numbers_are_refused(lab, numbers):
    ran = lab.cli("--approve", "a", "--request", numbers)
    assert ran.code == 2 and "--request" in ran.err


def lose_the_machine(lab, *flags, started=1):
    running = lab.start("--id", "a", "--plan", "plan.json", *flags)
    until(lambda: len(lab.ledger()) == started)
    until(lambda: lab.journal().count('"job_claimed"') >= started)
    running.signal(signal.SIGKILL).wait()
    for owner in lab.dir.glob("a/jobs/*/owner.json"):
        supervisor = psutil.Process(json.loads(owner.read_text())["pid"])
        for process in (supervisor, *supervisor.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    lab.release()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "top", "runs"),
    [
        ({}, {}, 1),
        ({"repeatable": True}, {}, 2),
        ({"retries": 1}, {}, 2),
        ({}, {"repeatable": True}, 2),
        ({"repeatable": False}, {"repeatable": True}, 1),
        ({"once": True}, {"repeatable": True}, 1),
    ],
)
def test_a_lost_command_runs_again_only_if_it_is_declared_safe(lab, task, top, runs):
    lab.write("plan.json", json.dumps({"tasks": [{"run": HELD, **task}], **top}))
    lose_the_machine(lab)
    assert (lab.resume().exit_code, len(lab.ledger())) == (0 if runs == 2 else 3, runs)


@pytest.mark.slow
@pytest.mark.parametrize("during_the_run", [False, True])
def test_a_lost_sweep_asks_once(lab, during_the_run):
    lab.plan({"id": "s", "run": HELD, "foreach": [1, 2, 3]})
    lose_the_machine(lab, "--parallel", "3", started=3)
    ran, asked = lab.cli("--resume", "a"), []
    if not during_the_run:
        assert lab.cli(*printed(ran, "--approve")).code == 0
    outcome = lab.resume(on_request=lambda one: asked.append(one) or Answer(approved=True))
    assert (ran.code, outcome.exit_code, len(lab.ledger()), len(asked)) == (3, 0, 6, during_the_run)


@pytest.mark.parametrize("task", [{"description": "Think"}, {"run": "true", "once": True}])
def test_repeatable_is_refused_where_it_would_mean_nothing(lab, task):
    with pytest.raises(UsageError, match="`repeatable` is for a task with `run`"):
        lab.run(plan=lab.plan(task | {"repeatable": True}))


@pytest.mark.parametrize("how", ["redo", "repair"])
@pytest.mark.parametrize("approved", [False, True])
def test_a_task_that_a_model_does_over_asks_before_it_repeats_a_tool(lab, server, how, approved):
    lab.write("tools.py", TOOLS)
    lab.release()
    work = [call("safe_block"), call("mark", text="order")]
    ending = done() if how == "redo" else call("mark_task_failed", reason="No receipt")
    server.rule = by_task(
        plan=[plan("Order", "Check")],
        task_1=[*work, ending, *work, done()],
        task_2=[*[call("redo_task", task="task-1", reason="Unsure")] * (how == "redo"), done()],
        repair_1=[call("edit_task", task="task-1"), done()],
    )
    outcome = lab.run("Order toluene", id="a", tools=["tools.py"], yes=True, review=0)
    assert [one["tool"] for one in outcome.requests] == ["mark"]
    assert lab.resume(on_request=lambda _: Answer(approved=approved)).exit_code == 0
    assert lab.ledger().count("order") == 1 + approved


def test_each_repeated_call_asks_unless_the_person_says_always(lab, server):
    lab.write("tools.py", TOOLS)
    work = [*(call("mark", text=text) for text in "abc"), done()]
    redo = [call("redo_task", task="task-1", reason="Unsure"), done()]
    server.rule = by_task(plan=[plan("Order", "Check")], task_1=work * 2, task_2=redo)
    answers = [Answer(approved=True, always=True), Answer(approved=True)]
    outcome = lab.run("Order", tools=["tools.py"], review=0, on_request=lambda _: answers.pop())
    assert (outcome.exit_code, lab.ledger(), answers) == (0, list("abcabc"), [])


def test_a_retry_that_the_plan_allows_does_not_ask(lab, server):
    mark, give_up = call("mark", text="x"), call("mark_task_failed", reason="Not yet")
    server.will(mark, give_up, mark, call("add_task", description="More"), done(), mark, done())
    assert lab.run_task(task={"retries": 1}).exit_code == 0
