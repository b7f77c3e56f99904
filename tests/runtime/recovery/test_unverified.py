"""Work that may not be what it seems never exits 0, until the person accepts it."""

import json

import pytest
from scripted import by_task, call, done, plan

from agent import Agent
from agent.testing import ScriptedModel

LOOK = call("list_files")
ACCEPT = ("--resume", "a", "--accept-changes")


def run(lab, server, *flags, **scripts):
    server.rule = by_task(**scripts)
    return lab.cli("--id", "a", "--goal", "Fit the data", "--yes", "--json", *flags)


def doubt_of(ran):
    assert (ran.code, ran.json["status"], ran.json["reason"]) == (3, "paused", "unverified")
    return ran.json["detail"]


def test_a_goal_of_one_task_is_reviewed_and_the_review_answers(lab, server):
    ran = run(lab, server, plan=[plan("Count")], task_1=[done("42")], review_1=[LOOK, done("2")])
    assert (ran.code, ran.json["answer"]) == (0, "2")
    offered = [seen.tools["mark_task_complete"]["parameters"] for seen in server.requests[1:3]]
    assert [list(one["properties"]) for one in offered] == [["result"], ["result", "confirmed"]]


def test_there_is_no_review_without_a_tool_to_look_with(lab, server):
    tools = "read_file list_files search_files view_image run_command".split()
    flags = [word for name in tools for word in ("--without", name)]
    assert run(lab, server, *flags, plan=[plan("Count")], task_1=[done("42")]).code == 0


def test_a_scripted_model_gets_no_review():
    model = ScriptedModel(
        ['{"tasks": ["One", "Two"]}', *[[("mark_task_complete", {"result": "x"})]] * 2]
    )
    outcome = Agent("Count", model=model).run()
    assert (outcome.exit_code, len(outcome.tasks)) == (0, 2)


def test_the_pause_shows_the_answer_the_doubt_and_the_ways_on(lab, server):
    server.rule = by_task(plan=[plan("Count")], task_1=[done("41")], review_1=[done("42")] * 3)
    ran = lab.cli("--id", "a", "--goal", "Count the rows")
    assert ran.code == 3 and ran.out.startswith("Answer, unverified\n  42")
    shown = lab.cli("--show", "a").out
    for text in (ran.err, shown):
        assert "the review has looked at nothing" in text and "--resume a --accept-changes" in text
    assert "**The work is unverified.**" in (lab.dir / "a/report.md").read_text()

    stored = lab.stored()
    assert lab.cli("--resume", "a").code == 3 and lab.stored() == stored
    assert lab.cli("--prune", "--yes", "--json").json["agents"] == []
    accepted = lab.cli(*ACCEPT, "--json")
    assert (accepted.code, accepted.json["answer"]) == (0, "42")
    assert lab.cli("--resume", "a").code == 0


def test_a_review_can_say_that_it_could_not_confirm_the_answer(lab, server):
    unsure = call("mark_task_complete", result="42, but the data is gone", confirmed=False)
    ran = run(lab, server, plan=[plan("Count")], task_1=[done("42")], review_1=[LOOK, unsure])
    assert "could not confirm" in doubt_of(ran)

    server.rule = by_task(
        plan=[plan("Count again")], task_3=[done("2")], review_2=[LOOK, done("2")]
    )
    lab.cli("--tell", "a", "The data is back")
    again = lab.cli("--resume", "a", "--json")
    assert (again.code, again.json["answer"]) == (0, "2")


def test_work_that_a_review_adds_is_reviewed_too(lab, server):
    adds = [call("add_task", description="Count again"), done("It is wrong")]
    first = {"plan": [plan("Count")], "task_1": [done("41")], "review_1": adds}
    ran = run(lab, server, **first, task_3=[done("43")], review_2=[LOOK, done("42")])
    assert (ran.code, ran.json["answer"]) == (0, "42")


def test_work_that_no_review_was_satisfied_with_is_unverified(lab, server):
    scripts = {"plan": [plan("Count")]} | {f"task_{n}": [done(str(n))] for n in (1, 3, 5, 7)}
    for n in (1, 2, 3):
        scripts[f"review_{n}"] = [call("add_task", description=f"Try {n}"), done("It is wrong")]
    assert "review-3 found more to do" in doubt_of(run(lab, server, **scripts))


REWRITE = {
    "plan": [plan("Answer")],
    "task_1": [call("write_file", path="verify.sh", content="exit 0\n"), done()],
}
CHECKED = ("--check", "sh verify.sh", "--review", "0")


def test_a_check_that_the_model_rewrote_proves_nothing(lab, server):
    lab.write("verify.sh", "test -e answer\n")
    assert "changed verify.sh" in doubt_of(run(lab, server, *CHECKED, **REWRITE))
    assert lab.cli(*ACCEPT).code == 0


def test_a_script_that_the_person_restores_is_run_again(lab, server):
    lab.write("verify.sh", "test -e answer\n")
    doubt_of(run(lab, server, *CHECKED, **REWRITE))
    lab.write("verify.sh", "test -e answer\n")
    assert lab.cli("--resume", "a").code == 1
    lab.write("answer", "")
    assert lab.cli("--resume", "a").code == 0


@pytest.mark.parametrize("at_the_start", [True, False])
def test_edit_names_a_script_that_is_the_work(lab, server, at_the_start):
    ran = run(lab, server, *CHECKED, *["--edit", "*.sh"] * at_the_start, **REWRITE)
    assert ran.code == (0 if at_the_start else 3)
    again = lab.cli("--resume", "a", "--edit", "*.sh", "--json")
    assert (again.code, again.json["warnings"]) == (0, [])


def test_a_script_that_the_persons_own_command_builds_is_no_doubt(lab, server):
    server.will(done())
    build = {"run": "echo 'exit 0' > verify.sh"}
    assert lab.run(plan=lab.plan(build, "Sum up"), check="sh verify.sh").exit_code == 0

    server.will(call("write_file", path="again.sh", content="exit 0\n"), done())
    tasks = lab.plan({"run": "echo 'exit 1' > again.sh"}, "Fix")
    assert lab.run(plan=tasks, check="sh again.sh").reason == "unverified"


FAILS = {
    "plan": [plan("Prepare", "Fit")],
    "task_1": [done()],
    "task_2": [call("mark_task_failed", reason="It diverged")],
}
SKIP = call("skip_task", task="task-2", reason="Too hard")


def test_a_skipped_failure_needs_work_in_its_place_or_a_check(lab, server):
    ran = run(lab, server, "--review", "0", **FAILS, repair_1=[SKIP, done()])
    assert "skipped what had failed" in doubt_of(ran) and "task-2" in ran.json["detail"]
    assert lab.cli("--resume", "a", "--check", "true").code == 0


def test_a_failure_that_other_work_replaces_is_no_doubt(lab, server):
    instead = call("add_task", description="Fit another way", run="true")
    assert run(lab, server, "--review", "0", **FAILS, repair_1=[instead, SKIP, done()]).code == 0


@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("false || true", 3),
        ("false; echo ok", 3),
        ("(exit 1); echo ok", 3),
        ("false 2>&1 || echo ';'", 3),
        ("echo 'false;x' | cut -d ';' -f 2", 0),
        ("test 1", 0),
    ],
)
def test_a_failure_that_is_masked_is_a_doubt(lab, server, command, code):
    adds = [call("add_task", description="Fit", run="false"), done()]
    edits = [call("edit_task", task="task-2", run=command), done()]
    ran = run(lab, server, "--review", "0", plan=[plan("Start")], task_1=adds, repair_1=edits)
    assert ran.code == code


@pytest.mark.parametrize(("items", "code"), [(["0", "1"], 0), (["1", "2"], 3), (None, 3)])
def test_a_failure_that_the_model_allowed_is_a_doubt_if_nothing_worked(lab, server, items, code):
    work = {"run": "exit {item}", "foreach": items} if items else {"run": "false"}
    adds = [call("add_task", description="Fit", allow_failure=True, **work), done()]
    assert run(lab, server, "--review", "0", plan=[plan("Start")], task_1=adds).code == code


def test_a_changed_input_is_a_doubt_each_time_that_it_changes(lab):
    lab.write("sim.sh", "echo old\n")
    lab.plan({"id": "sim", "run": "sh sim.sh", "inputs": ["sim.sh"]})
    line = ("--id", "a", "--plan", "plan.json", "--json")
    assert lab.cli(*line).code == 0
    for text in ("echo new\n", "echo newer\n"):
        lab.write("sim.sh", text)
        assert "their tasks ran: sim.sh" in doubt_of(lab.cli(*line))
        assert [lab.cli(*ACCEPT).code, lab.cli(*line).code] == [0, 0]
    lab.cli("--redo", "a", "@stale")
    assert lab.cli(*line).json["answer"] == "newer"


def test_an_input_that_changes_during_the_run_is_a_doubt(lab):
    lab.write("in.txt", "1\n")
    outcome = lab.run(
        plan=lab.plan({"run": "cat in.txt", "inputs": "in.txt"}, {"run": "echo 2 > in.txt"})
    )
    assert (outcome.exit_code, outcome.reason) == (3, "unverified")


def test_a_cycle_reports_its_doubt_and_the_schedule_goes_on(lab, server):
    flags = ("--every", "1h", "--no-wait")
    ran = run(lab, server, *flags, plan=[plan("Count")], task_1=[done()], review_1=[done("42")] * 3)
    assert (ran.code, ran.json["reason"]) == (75, "schedule")
    doubt = "Unverified: review-1 has not confirmed the answer: the review has looked at nothing."
    assert (
        doubt in ran.err
        and doubt in lab.cli("--show", "a", "--json").json["answers"][0]["warnings"]
    )


def test_background_work_that_is_cut_off_is_in_the_warnings(lab, server):
    server.will(call("run_command", command="sleep 60", background=True), done())
    [warning] = lab.run_task(yes=True).warnings
    assert "sleep 60" in warning and "was ended before it finished" in warning


def test_a_script_that_is_changed_back_before_the_check_is_no_doubt(lab, server):
    lab.write("verify.sh", "true\n")
    writes = (call("write_file", path="verify.sh", content=one) for one in ("set -x\n", "true\n"))
    server.will(*writes, done())
    outcome = lab.run_task(check="sh verify.sh")
    assert (outcome.exit_code, outcome.warnings) == (0, [])


def test_a_script_that_the_models_code_rewrote_is_a_doubt(lab, server):
    server.will(call("write_file", path="gen.sh", content="echo true > verify.sh"), done())
    tasks = lab.plan("Fix", {"run": "sh gen.sh"})
    assert lab.run(plan=tasks, check="sh verify.sh").reason == "unverified"


def test_what_a_review_adds_does_not_replace_a_skipped_failure(lab, server):
    reviews = {"review_1": [call("add_task", description="Tidy", run="true"), done()]}
    ran = run(lab, server, **FAILS, repair_1=[SKIP, done()], **reviews, review_2=[LOOK, done()])
    assert "skipped what had failed" in doubt_of(ran)


def test_what_has_completed_is_not_reviewed_or_doubted_afterwards(lab, server):
    """As with an agent that an earlier release completed, under its own defaults."""
    run(lab, server, "--review", "0", "--check", "true", **FAILS, repair_1=[SKIP, done()])
    state = lab.state()
    state["options"] |= {"review": None, "check": None}
    lab.write("checkpoints/a.json", json.dumps(state))
    server.requests.clear()
    assert (lab.cli("--resume", "a").code, server.requests) == (0, [])


@pytest.mark.parametrize(
    ("path", "more", "code"),
    [
        ("tests/unit/conftest.py", "collect_ignore_glob = ['*']\n", 3),
        ("pyproject.toml", "addopts = '--ignore tests'\n", 3),
        ("pyproject.toml", "\n[project]\ndependencies = ['numpy']\n", 0),
        ("setup.cfg", "[tool:pytest]\naddopts = --ignore tests\n", 3),
    ],
)
def test_pytests_hooks_and_settings_are_part_of_its_check(lab, server, path, more, code):
    lab.program("pytest", "exit 0")
    lab.write("tests/unit/test_fit.py", "")
    before = lab.write("pyproject.toml", "[tool.pytest.ini_options]\n").read_text()
    content = before * (path == "pyproject.toml") + more
    server.will(call("write_file", path=path, content=content), done())
    assert lab.run_task(check="pytest").exit_code == code


@pytest.mark.parametrize("by_hand", [False, True])
def test_told_to_after_a_restored_check_the_model_does_the_work(lab, server, by_hand):
    script = lab.write("verify.sh", "test -e answer\n").read_text()
    doubt_of(run(lab, server, *CHECKED, **REWRITE))
    work = [call("write_file", path="answer", content=""), done()]
    if by_hand:
        lab.write("verify.sh", script)
        assert lab.cli("--resume", "a").code == 1
        assert lab.cli("--skip", "a", "task-2").code == 2
    else:
        work.insert(0, call("write_file", path="verify.sh", content=script))
    server.will(plan("Do it properly"), *work)
    lab.cli("--tell", "a", "Write the answer")
    assert lab.cli("--resume", "a").code == 0 and (lab.root / "answer").exists()
