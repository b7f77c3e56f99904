"""The tools with which a model changes its own plan."""

import pytest
from lab import HELD
from mistakes import GIVE_UP, RIGHT, WRONG, add, edit, redo, run, script, skip, statuses
from scripted import by_task, call, done, plan

from agent import Agent


def test_a_pending_task_is_edited_and_another_skipped(lab, server):
    revise = edit("task-2", description="Second, in metres") + skip("task-3")
    server.will(plan("First", "Second", "Third"), revise + done(), done("second"))
    outcome = run(lab)
    assert list(statuses(outcome).values()) == ["completed", "completed", "skipped"]
    assert "Second, in metres" in server.requests[-1].system and outcome.answer == "second"
    kinds = [event.type for event in lab.events]
    assert "task_edited" in kinds and "task_skipped" in kinds


def test_the_order_can_be_changed(lab, server):
    first = add("echo a >> ledger") + add("echo b >> ledger", after=[])
    script(lab, server, first + edit("task-2", after=["task-3"]))
    assert run(lab, parallel=4).exit_code == 0 and lab.ledger() == ["b", "a"]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (edit("nope", description="x"), "there is no task 'nope'"),
        (edit("task-1", description="x"), "is in progress"),
        (edit("task-2"), "changes nothing"),
        (edit("task-2", after=["task-3"]), "would wait for task-2 in turn"),
        (edit("task-2", after=["nope"]), "no task has that id"),
        (edit("task-2", run="echo {item}"), "foreach"),
        (skip("task-1"), "is in progress"),
        (redo("task-2"), "Only a finished task"),
        (call("forget_finding", key="k", reason="r"), "there is no finding 'k'"),
    ],
)
def test_a_change_that_makes_no_sense_is_refused(lab, server, reply, cause):
    server.will(plan("One", "Two", "Three"), reply, done(), done(), done())
    assert run(lab).exit_code == 0
    assert server.requests[2].last.startswith("Error:") and cause in server.requests[2].last


@pytest.mark.parametrize("reply", [edit("last", run="true"), skip("last"), redo("first")])
def test_a_plan_files_tasks_are_not_the_models_to_change(lab, server, reply):
    lab.plan({"id": "first", "run": "echo 1 >> ledger"}, "Think", {"id": "last", "run": "false"})
    server.will(reply, done())
    assert lab.run(plan="plan.json", yes=True).exit_code == 1
    assert "the person's own task" in server.requests[1].last and lab.ledger() == ["1"]


def test_a_redo_resets_what_follows_and_withdraws_its_findings(lab, server):
    server.rule = by_task(
        plan=[plan("One", "Two", "Three")],
        task_1=[call("remember_finding", key="length", value="3 in") + done(), done("again")],
        task_2=[done(), done()],
        task_3=[redo("task-1"), done("end")],
    )
    outcome = run(lab)
    assert (outcome.exit_code, outcome.findings, outcome.answer) == (0, {}, "end")
    assert [task["attempts"] for task in outcome.tasks] == [2, 2, 2]
    assert "task-3 reset task-1, task-2, task-3. wrong units" in lab.cli("--show", "a").out


@pytest.mark.parametrize(("approved", "runs"), [(True, 2), (False, 1)])
@pytest.mark.parametrize("sweep", [{}, {"foreach": ["x"]}])
def test_a_redo_asks_before_it_repeats_a_command_even_with_yes(lab, server, approved, runs, sweep):
    command = RIGHT.replace("x", "{item}") if sweep else RIGHT
    first = add(command, **sweep) + add(description="Judge")
    script(lab, server, first, task_3=[redo("task-2"), done()])
    outcome = run(lab)
    assert (outcome.reason, len(lab.ledger())) == ("approval", 1)
    Agent(resume="a").approve() if approved else Agent(resume="a").deny()
    assert (lab.resume(repairs=0).exit_code, len(lab.ledger())) == (0 if approved else 1, runs)


def test_a_command_that_a_redone_task_adds_again_is_asked_for_too(lab, server):
    first = add(RIGHT) + add(description="Judge") + done()
    lab.write("sim.sh", "echo ran >> ledger")
    server.will(plan("Start"), first, redo("task-1"), first)
    assert (run(lab).reason, lab.ledger()) == ("approval", ["ran"])


def test_a_task_is_not_redone_under_one_that_is_using_it(lab, server):
    def refused(seen):
        lab.release()
        return done(seen.last)

    held = add(HELD, after=["task-2"]) + add(description="Judge", after=["task-2"])
    wait = call("run_command", command="until [ -e ledger ]; do sleep 0.02; done")
    script(lab, server, add("true") + held, task_4=[wait, redo("task-2"), refused])
    assert "in progress: task-3" in run(lab, parallel=2).answer


def test_a_redo_does_not_bring_back_what_the_person_has_skipped(lab, server):
    first = add(description="Make") + add(WRONG) + add(description="Judge")
    judging = [redo("task-3"), redo("task-2"), done()]
    script(lab, server, first, task_2=[done(), done()], task_4=judging)
    assert run(lab, repairs=0).exit_code == 1
    Agent(resume="a").skip("task-3")
    assert lab.resume().exit_code == 0 and len(lab.ledger()) == 1
    assert "only they can bring it back" in server.sent_for("task-4")[1].last


def test_a_skip_between_two_redos_does_not_get_round_the_approval(lab, server):
    judging = [redo("task-2") + skip("task-2") + redo("task-2") + done()]
    script(lab, server, add(RIGHT) + add(description="Judge", after=[]), task_3=judging)
    assert (run(lab).reason, len(lab.ledger())) == ("approval", 1)


def test_items_that_are_taken_out_of_a_pending_sweep_are_named(lab, server):
    script(lab, server, add("echo {item}", foreach=[*"abc"]) + edit("task-2", foreach=["a"]))
    assert run(lab).warnings == ["The model took 2 items out of task-2: b, c."]


def test_a_task_still_waits_if_the_one_that_it_was_put_after_is_dropped(lab, server):
    reorder = add("true", after=[]) + edit("task-2", after=["task-3"])
    server.will(plan("One", "Two"), reorder + GIVE_UP, GIVE_UP)
    assert run(lab, repairs=0).exit_code == 1
    assert statuses(lab.resume()) == {"task-1": "failed", "task-2": "pending"}


def gap(value):
    return call("remember_finding", key="gap", value=value)


@pytest.mark.parametrize(
    ("between", "restored"),
    [
        (call("recall_finding", key="gap"), {"gap": "1.12"}),
        (call("forget_finding", key="gap", reason="Wrong."), {}),
    ],
    ids=["overwritten", "forgotten"],
)
def test_a_redo_restores_the_finding_that_was_overwritten(lab, server, between, restored):
    server.rule = by_task(
        plan=[plan("One", "Two", "Three")],
        task_1=[gap("1.12") + between + done()],
        task_2=[gap("9.99") + done(), done()],
        task_3=[redo("task-2"), done()],
    )
    assert run(lab).findings == restored
    assert all(one["step"] for one in Agent(resume="a").show()["findings"].values())


def test_a_forgotten_finding_stays_in_the_journal_alone(lab, server):
    store = call("remember_finding", key="gap", value="1.1 eV")
    forget = call("forget_finding", key="gap", reason="It was for silicon.")
    server.will(plan("One", "Two", "Three"), store + done(), forget + done(), done())
    assert run(lab).findings == {} and "1.1 eV" not in server.requests[-1].text
    assert "It was for silicon." in lab.cli("--show", "a").out
    assert "1.1 eV" in lab.journal()


def test_a_users_own_tool_may_have_one_of_these_names(lab, server):
    def edit_task(ticket: int):
        return f"edited {ticket}"

    server.will(call("edit_task", ticket=7), done())
    assert lab.run_task(edit_task).exit_code == 0 and server.requests[1].last == "edited 7"


def test_a_persons_redo_brings_new_repairs(lab, server):
    for _ in range(2):
        script(lab, server, add(WRONG), repair_1=[edit("task-2", run=RIGHT) + done()])
        assert run(lab, repairs=1).exit_code == 0
        Agent(resume="a").redo("task-1")
    assert lab.ledger() == ["--wrong x", "--right x"] * 2
