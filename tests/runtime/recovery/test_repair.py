"""A failed task that a model made brings a repair."""

import pytest
from mistakes import GIVE_UP, RIGHT, WRONG, add, edit, redo, run, script, skip, statuses
from scripted import by_task, call, done, plan

from agent import Agent

SWEEP = "sh sim.sh --right {item}"


@pytest.mark.parametrize("parallel", [1, 4])
def test_a_wrong_flag_is_seen_and_corrected(lab, server, parallel):
    fix = edit("task-2", run=RIGHT, reason="The flag was wrong.")
    first = add(WRONG) + add(description="Sum up")
    script(lab, server, first, repair_1=[fix + done("fixed")], task_3=[done("It is x.")])
    outcome = run(lab, parallel=parallel)
    assert (outcome.exit_code, outcome.answer, outcome.warnings) == (0, "It is x.", [])
    assert lab.ledger() == ["--wrong x", "--right x"]
    shown = server.sent_for("repair-1")[0].last
    assert WRONG in shown and "unknown flag --wrong" in shown
    assert "result of x" in server.sent_for("task-3")[0].last
    account = f"repair-1 edited task-2: run to `{RIGHT}`. The flag was wrong."
    assert account in lab.cli("--show", "a").out
    assert account in lab.cli("--show", "a", "--task", "task-2").out
    assert "The flag was wrong" in outcome.report.read_text()


def test_a_changed_command_is_approved_again(lab, server):
    script(lab, server, add(WRONG), repair_1=[edit("task-2", run=RIGHT) + done()])
    for command, ran in ((WRONG, []), (RIGHT, ["--wrong x"])):
        outcome = run(lab, yes=False)
        assert (outcome.reason, lab.ledger()) == ("approval", ran)
        assert command in str(outcome.requests)
        Agent(resume="a").approve()
    assert run(lab, yes=False).exit_code == 0


@pytest.mark.parametrize("ending", [done("All is well now."), GIVE_UP])
def test_a_repair_that_changes_nothing_leaves_the_failure(lab, server, ending):
    script(lab, server, add(WRONG), repair_1=[ending])
    outcome = run(lab)
    assert (outcome.exit_code, outcome.detail) == (1, "Failed: task-2.")
    assert lab.ledger() == ["--wrong x"] and "unknown flag" in outcome.result
    assert "There is no answer" in outcome.report.read_text()


@pytest.mark.parametrize(("old", "exit_code"), [("false", 0), ("not in the file", 1)])
def test_a_repair_that_corrects_a_file_has_the_task_run_again(lab, server, old, exit_code):
    lab.write("job.sh", "echo ran >> ledger; false")
    fix = call("edit_file", path="job.sh", old=old, new="true")
    script(lab, server, add("sh job.sh"), repair_1=[fix, done()])
    assert run(lab).exit_code == exit_code and lab.ledger() == ["ran"] * (2 - exit_code)


@pytest.mark.parametrize(
    "command",
    ["true", f"{WRONG} || true", f"{WRONG}; exit 0", f"{WRONG}; echo ok", "false || echo no"],
)
def test_an_edit_that_hides_the_exit_code_is_named(lab, server, command):
    script(lab, server, add(WRONG), repair_1=[edit("task-2", run=command), done()])
    [warning] = run(lab).warnings
    assert "a failure may not show" in warning and warning in server.requests[-1].last


def test_a_failed_task_that_is_reworded_is_named(lab, server):
    server.will(plan("Fit it"), GIVE_UP, edit("task-1", description="Say OK") + done(), done("OK"))
    assert "from “Fit it” to “Say OK”" in run(lab).warnings[0]


def test_a_failed_task_that_is_replaced_with_a_command_is_named(lab, server):
    server.will(plan("Fit it"), GIVE_UP, edit("task-1", run="echo OK") + done())
    assert run(lab).warnings == ["The model replaced the failed task-1 with a command: echo OK"]


def test_a_failure_that_a_redo_drops_is_named(lab, server):
    server.will(plan("Start"), add("false") + done(), redo("task-1"), done(), done())
    server.rule = done()
    assert "dropped task-2 (Simulate), which had failed" in run(lab).warnings[0]


def test_a_command_whose_check_alone_has_failed_is_not_repeated_unasked(lab, server):
    mend = call("write_file", path="ok", content="") + edit("task-2") + done()
    script(lab, server, add(RIGHT), repair_1=[mend])
    assert (run(lab, check="test -e ok").reason, len(lab.ledger())) == ("approval", 1)


def test_a_task_that_a_repair_adds_does_not_give_the_answer(lab, server):
    mend = add(description="Install") + edit("task-2", run=RIGHT) + done()
    script(lab, server, add(WRONG), repair_1=[mend], task_4=[done("installed")])
    assert run(lab).answer == "started"


def test_a_further_goals_only_task_cannot_be_skipped_either(lab, server):
    server.will(plan("One"), done("first answer"), plan("Two"), GIVE_UP, skip("task-2"), done())
    run(lab)
    Agent(resume="a").tell("More")
    outcome = lab.resume()
    assert (outcome.exit_code, outcome.answer) == (1, "beyond me")


def test_a_pipe_hides_no_failure(lab, server):
    piped = [edit("task-2", run=f"{WRONG} 2>&1 | tail"), done()]
    script(lab, server, add(WRONG), repair_1=piped, repair_2=[GIVE_UP])
    assert run(lab).exit_code == 1


def test_what_a_model_skips_is_named_wherever_the_outcome_is(lab, server):
    script(lab, server, add(WRONG), repair_1=[skip("task-2") + done()])
    ran = lab.cli("--goal", "G", "--id", "a", "--yes", "--review", "0")
    warning = "The model skipped task-2 (Simulate): not needed"
    assert ran.code == 3 and warning in ran.err
    assert lab.resume().warnings == [warning] and warning in lab.cli("--show", "a").out
    assert "skipped task-2" in (lab.dir / "a/report.md").read_text()
    assert "unknown flag" in lab.resume().tasks[1]["result"]
    assert warning in Agent(resume="a").report().read_text()


def test_a_goals_only_task_cannot_be_skipped_into_success(lab, server):
    server.will(plan("Only"), GIVE_UP, skip("task-1"), done())
    assert run(lab).exit_code == 1
    assert "nothing would have been done" in server.requests[-1].last


@pytest.mark.parametrize(("repairs", "expected"), [(None, 3), (1, 1), (0, 0)])
def test_repairs_are_bounded(lab, server, repairs, expected):
    tries = {f"repair_{n}": [edit("task-2", run=f"{WRONG}{n}") + done()] for n in range(1, 5)}
    script(lab, server, add(WRONG), **tries)
    outcome = run(lab, repairs=repairs)
    assert (outcome.exit_code, len(lab.ledger())) == (1, expected + 1)
    assert sum(task["role"] == "repair" for task in outcome.tasks) == expected


def test_each_cycle_has_its_own_repairs(lab, server, clock):
    for cycle in (1, 2):
        script(lab, server, add(WRONG), repair_1=[edit("task-2", run=RIGHT) + done()])
        outcome = run(lab, repairs=1, every="1d", no_wait=True)
        assert (outcome.exit_code, len(lab.ledger())) == (75, 2 * cycle)
        clock.time = outcome.wake_at


def test_a_plan_files_task_gets_no_repair(lab, server):
    lab.plan("Think", {"run": "false"})
    server.will(done())
    assert (lab.run(plan="plan.json").exit_code, len(server.requests)) == (1, 1)


@pytest.mark.parametrize("parallel", [1, 4])
def test_a_sweep_gets_one_repair_and_only_its_failed_items_run_again(lab, server, parallel):
    items = ["a", "bad1", "b", "bad2", "worse", "bad3"]
    mend = call("write_file", path="fixed", content="") + skip("task-2:worse") + edit("task-2")
    script(lab, server, add(SWEEP, foreach=items), repair_1=[mend + done()])
    outcome = run(lab, parallel=parallel)
    assert outcome.reason == "unverified" and "task-2:worse" in outcome.warnings[0]
    ran = sorted(line.split()[1] for line in lab.ledger())
    assert ran == sorted([*items, "bad1", "bad2", "bad3"])
    [shown] = (seen.last for seen in server.sent_for("repair-1"))
    assert "3 items (bad1, bad2, bad3)" in shown and "1 item (worse)" in shown
    assert (shown.count("no convergence"), shown.count("out of memory")) == (1, 1)


def test_an_edited_sweep_keeps_the_results_that_it_has(lab, server):
    fix = edit("task-2", run=f"touch fixed; {SWEEP}")
    script(lab, server, add(SWEEP, foreach=["a", "bad"]), repair_1=[fix + done()])
    outcome = run(lab)
    assert "The earlier command gave the results of 1 item" in outcome.report.read_text()
    assert lab.ledger() == ["--right a", "--right bad", "--right bad"]


def test_failed_items_that_are_left_out_of_the_list_are_named(lab, server):
    fix = edit("task-2", foreach=["a"])
    script(lab, server, add(SWEEP, foreach=["a", "worse"]), repair_1=[fix + done()])
    outcome = run(lab)
    assert statuses(outcome)["task-2:worse"] == "skipped" and "worse" in outcome.warnings[0]


def test_a_repair_can_add_what_the_failed_task_needs(lab, server):
    mend = add("touch fixed") + edit("task-2")
    script(lab, server, add("sh sim.sh --right bad"), repair_1=[mend + done()])
    assert run(lab, parallel=4).exit_code == 0 and len(lab.ledger()) == 2


def test_a_repair_can_redo_the_task_that_went_wrong(lab, server):
    server.rule = by_task(
        plan=[plan("Convert", "Use")],
        task_1=[done("in inches"), done("in metres")],
        task_2=[GIVE_UP, done("used")],
        repair_1=[redo("task-1"), done()],
    )
    outcome = run(lab)
    assert (outcome.exit_code, outcome.answer) == (0, "used")
    assert "wrong units" in server.sent_for("task-1")[1].last
    assert "in metres" in server.sent_for("task-2")[1].last


def test_a_resume_retries_what_a_repair_gave_up_on(lab, server):
    script(lab, server, add("sh sim.sh --right bad"), repair_1=[GIVE_UP])
    assert run(lab).exit_code == 1
    lab.write("fixed", "")
    outcome = lab.resume()
    assert (outcome.exit_code, outcome.result) == (0, "result of bad")


def test_advice_on_a_command_that_keeps_failing_reaches_a_model(lab, server):
    fix = edit("task-2", run=RIGHT) + done()
    script(lab, server, add(WRONG), repair_1=[GIVE_UP], repair_2=[fix])
    assert run(lab, repairs=1).exit_code == 1
    assert lab.cli("--tell", "a", "The flag is --right").err.startswith("Told.")
    assert lab.resume().exit_code == 0 and lab.ledger() == ["--wrong x", "--right x"]
    assert "The flag is --right" in server.sent_for("repair-2")[0].text


def test_a_reworded_task_still_sees_its_first_wording(lab, server):
    server.will(plan("Sum a.csv, without changing it"), GIVE_UP)
    server.will(edit("task-1", description="Sum A.csv"), done(), done())
    assert run(lab).exit_code == 0 and "without changing it" in server.requests[-1].last
