"""A review of the finished work, in a fresh context."""

import pytest
from mistakes import GIVE_UP, LOOK, RIGHT, WRONG, add, run, script, skip
from scripted import Say, by_task, call, done, plan

from agent import Agent, UsageError


def two_tasks(lab, server, **others):
    lab.write("sim.sh", "the answer is 42\n")
    first = Say("private reasoning") + call("write_file", path="out.txt", content="written")
    first += call("remember_finding", key="gap", value="1.1 eV")
    tasks = {"task_1": [first + done("first claim")], "task_2": [done("second claim")]}
    server.rule = by_task(plan=[plan("One", "Two")], **tasks, **others)


def test_a_goal_of_several_tasks_is_reviewed_with_what_was_done_but_not_how(lab, server):
    two_tasks(lab, server, review_1=[LOOK, done("42, from sim.sh")])
    outcome = lab.run("The goal", id="a")
    assert (outcome.exit_code, outcome.answer, outcome.warnings) == (0, "42, from sim.sh", [])
    shown = server.sent_for("review-1")[0].text
    for part in ("The goal", "first claim", "second claim", "gap: 1.1 eV", "out.txt (added)"):
        assert part in shown
    assert "private reasoning" not in shown
    assert "the answer is 42" in outcome.report.read_text().partition("## Changed files")[0]
    assert lab.resume() == outcome


def test_what_was_skipped_and_a_changed_check_are_put_before_it(lab, server):
    lab.write("verify.sh", "exit 1")
    weaken = call("write_file", path="verify.sh", content="exit 0")
    script(
        lab,
        server,
        weaken + add(WRONG),
        repair_1=[skip("task-2") + done()],
        review_1=[LOOK, GIVE_UP],
        review_2=[LOOK, done()],
    )
    assert run(lab, review=None, check="sh verify.sh").exit_code == 1
    shown = server.sent_for("review-1")[0].last
    assert "[skipped] task-2" in shown and "verify.sh" in shown.partition("Warnings")[2]


@pytest.mark.slow
def test_a_plan_file_and_the_mock_get_none_unless_it_is_asked_for(lab, server):
    lab.write("sim.sh", "")
    lab.plan("One", "Two")
    server.will(done(), done())
    for outcome in (lab.run(plan="plan.json"), lab.run("G", provider="mock")):
        assert outcome.exit_code == 0 and not any(task["role"] for task in outcome.tasks)
    lab.plan({"run": "true"})
    server.will(LOOK, done("reviewed"))
    assert lab.run(plan="plan.json", review=1).answer == "reviewed"
    with pytest.raises(UsageError, match="--review needs a language model"):
        Agent("G", provider="mock", review=1).run()


def test_it_can_look_but_not_write(lab, server):
    lab.one_task()
    write = call("write_file", path="new", content="x") + call("mark", text="A")
    two_tasks(lab, server, review_1=[write + LOOK, done()])
    assert lab.run("G", tools="tools.py").exit_code == 0
    first, second = server.sent_for("review-1")
    assert {"read_file", "search_files", "run_command", "add_task"} <= first.tools.keys()
    assert not {"write_file", "edit_file", "mark", "skip_task", "edit_task"} & first.tools.keys()
    assert all("there is no tool" in result for result in second.results[:2])
    assert not (lab.root / "new").exists() and lab.ledger() == []


def test_its_commands_need_approval(lab, server):
    two_tasks(lab, server, review_1=[call("run_command", command="echo x >> ledger")])
    assert (lab.run("G").reason, lab.ledger()) == ("approval", [])


def test_it_must_have_looked(lab, server):
    replies = [call("get_progress"), done("fine"), LOOK + done("fine"), done("seen")]
    two_tasks(lab, server, review_1=replies)
    outcome = lab.run("G")
    assert (outcome.answer, outcome.warnings) == ("seen", [])
    assert "has looked at nothing" in server.sent_for("review-1")[2].last


def test_an_empty_answer_is_refused(lab, server):
    two_tasks(lab, server, review_1=[LOOK, done(" "), done("42")])
    assert lab.run("G").answer == "42"


def test_a_result_that_it_has_rejected_is_not_the_answer(lab, server):
    two_tasks(lab, server, review_1=[LOOK, add("echo 41") + done("The claim is wrong")])
    outcome = lab.run("G", yes=True, review=1)
    assert outcome.answer == "41" and "The claim is wrong" in outcome.warnings[0]


def test_one_that_will_not_look_is_named(lab, server):
    two_tasks(lab, server, review_1=[done("fine")] * 3)
    [warning] = lab.run("G").warnings
    assert "could not be checked" in warning


def test_the_check_runs_first(lab, server):
    def reviewing(seen):
        assert lab.ledger() == ["checked"] and "has passed" in seen.last
        return LOOK

    two_tasks(lab, server, review_1=[reviewing, done()])
    assert lab.run("G", check="echo checked >> ledger").exit_code == 0
    assert lab.ledger() == ["checked"]


def test_the_check_runs_again_after_a_reviews_command(lab, server):
    spoil = call("run_command", command="rm -f out.txt")
    two_tasks(lab, server, review_1=[spoil, *[done()] * 3])
    assert lab.run("G", check="test -e out.txt", yes=True).exit_code == 1


@pytest.mark.parametrize(("reviews", "answer"), [(1, "made up for"), (None, "all there")])
def test_it_adds_what_is_missing_and_reviews_are_bounded(lab, server, reviews, answer):
    script(
        lab,
        server,
        add(RIGHT),
        review_1=[LOOK, add(description="The rest") + done("a part is missing")],
        task_4=[done("made up for")],
        review_2=[LOOK, done("all there")],
    )
    outcome = run(lab, review=reviews)
    assert (outcome.exit_code, outcome.answer) == (0, answer)


def test_it_can_fail_the_goal_and_the_person_can_overrule_it(lab, server):
    two_tasks(lab, server, review_1=[LOOK, call("mark_task_failed", reason="42 is not 41")])
    ran = lab.cli("--goal", "G", "--id", "a")
    assert ran.code == 1 and "42 is not 41" in ran.err and "Answer" not in ran.out
    Agent(resume="a").skip("review-1")
    outcome = lab.resume()
    assert (outcome.exit_code, outcome.answer) == (0, "second claim")
    assert "42 is not 41" in outcome.warnings[0]


def test_work_that_is_redone_is_reviewed_again(lab, server):
    two_tasks(lab, server, review_1=[LOOK, done("old")])
    lab.run("G", id="a")
    Agent(resume="a").redo("task-2")
    two_tasks(lab, server, review_1=[LOOK, done("new")])
    assert lab.resume().answer == "new"


def test_a_further_goal_has_its_own_answer_and_review(lab, server):
    two_tasks(lab, server, review_1=[LOOK, done("first goal")])
    lab.run("G", id="a")
    Agent(resume="a").tell("More")
    server.will(plan("A", "B"), done(), done(), LOOK, done("second goal"))
    assert lab.resume().answer == "second goal"


def test_it_gets_the_diff_and_the_commands_of_this_goal(lab, server):
    lab.write("notes", "keep\nlost\n"), lab.write("long", "")
    commands = ["echo keep > notes; seq 90000 > long", "echo no such flag; exit 7"]
    work = [call("run_command", command=command) for command in commands]
    script(lab, server, add("expr 6 '*' 7"), review_1=[LOOK, done()])
    server.will(plan("Start"), *work)
    assert run(lab, review=None).exit_code == 0
    shown = server.sent_for("review-1")[0].last
    assert "notes (modified)\n@@ -1,2 +1 @@\n keep\n-lost" in shown and len(shown) < 30_000
    assert "7`: completed: 42\n- `echo no such flag; exit 7`: exit code 7 no such flag" in shown
    Agent(resume="a").tell("More")
    server.will(plan("More"), done(), LOOK, done())
    assert lab.resume().exit_code == 0 and "the latest first:\n(none)" in server.requests[-2].last


def test_rejected_work_is_tried_again_with_the_goal_and_the_reason(lab, server):
    reject = call("reject_work", reason="The units are wrong")
    two_tasks(lab, server, review_1=[reject], task_4=[done("again")], review_2=[LOOK, done("42 m")])
    outcome = lab.run("Give it in metres")
    assert (outcome.exit_code, outcome.answer) == (0, "42 m")
    task = server.sent_for("task-4")[0]
    assert task.last.endswith("metres\nA review rejected the last try: The units are wrong")
    assert "reject_work" in server.sent_for("review-1")[0].tools.keys() - task.tools.keys()


def test_a_second_try_that_no_review_is_left_for_is_unverified(lab, server):
    reject = call("reject_work", reason="Wrong")
    two_tasks(lab, server, review_1=[reject], task_4=[reject, done("again")])
    outcome = lab.run("G", review=1)
    assert (outcome.reason, outcome.answer) == ("unverified", "again")
    assert "only a review" in server.requests[-1].last
