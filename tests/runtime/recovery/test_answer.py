"""The answer comes first, and what it rests on can be found."""

import json
import re

import pytest
from mistakes import GIVE_UP, RIGHT, add, run, script
from scripted import call, done, plan

from agent import Agent

READ = call("read_file", path="data.csv")


@pytest.fixture(autouse=True)
def data(lab):
    lab.write("data.csv", "name,gap\nSi,1.12\nGe,0.664\n")


def test_it_opens_the_terminal_the_overview_and_both_reports(lab, server):
    lab.plan({"id": "t", "description": "Think"}, {"run": "echo tidied"})
    server.will(call("write_file", path="new.txt", content="x") + done("It is <b>Si</b>."))
    ran = lab.cli("--id", "a", "--plan", "plan.json")
    for text in (ran.out, lab.cli("--show", "a").out):
        assert text.startswith("Answer\n  It is <b>Si</b>.\n")
    outcome = lab.cli("--resume", "a", "--json").json
    assert (outcome["answer"], outcome["result"]) == ("It is <b>Si</b>.", "tidied")
    assert lab.cli("--show", "a", "--json").json["answer"] == outcome["answer"]
    report = (lab.dir / "a/report.md").read_text()
    assert re.findall("^## (.*)", report, re.M) == ["Answer", "Changed files", "Tasks"]
    page = Agent(resume="a").report().read_text().partition("<body>")[2]
    assert page.index("It is &lt;b&gt;Si") < page.index("new.txt") < page.index("tidied")


def test_with_no_model_it_is_the_result(lab):
    lab.plan({"run": "echo 1"}, {"run": "echo 2"})
    assert lab.run(plan="plan.json").answer == "2"


def test_a_failure_that_is_allowed_is_not_the_answer(lab, server):
    lab.plan("Find", {"description": "Try", "allow_failure": True})
    server.will(done("found"), GIVE_UP)
    assert lab.run(plan="plan.json").answer == "found"


@pytest.mark.slow
def test_it_opens_the_notification(lab, server):
    server.pages["/hook"] = {}
    script(lab, server, add(RIGHT))
    run(lab, notify=f"json://127.0.0.1:{server.server_port}/hook")
    assert json.loads(server.posted[-1])["message"].startswith("started")


def test_an_unfinished_run_shows_no_answer(lab, server):
    lab.plan("Think", {"run": "false"})
    server.will(done("too early"))
    ran = lab.cli("--id", "a", "--plan", "plan.json")
    assert "Answer" not in ran.out + lab.cli("--show", "a").out
    assert 'id="answer"' not in Agent(resume="a").report().read_text()


def test_a_finding_links_to_its_step_and_the_output_that_has_it(lab, server):
    seen = call("remember_finding", key="Si", value="1.12 eV")
    guessed = call("remember_finding", key="C", value="1.12 gives 5.5 eV")
    server.will(READ, call("list_files"), seen + guessed + done())
    report = lab.run_task().report.read_text()
    findings = lab.cli("--show", "a", "--json").json["findings"]
    step, source = findings["Si"]["step"], findings["Si"]["source"]
    assert (source["call"], source["excerpt"]) == ("read_file(data.csv)", "Si,1.12")
    assert "Si,1.12" in report and report.count("No output has it word for word") == 1
    page = Agent(resume="a").report().read_text()
    steps = lab.cli("--show", "a", "--task", "t").out
    for name in (step, source["step"]):
        assert f'href="#{name}"' in page and f'id="{name}"' in page and name in steps


@pytest.mark.slow
def test_each_cycles_answer_is_kept_and_the_latest_are_listed(lab, server, clock):
    for cycle in range(1, 24):
        server.will(GIVE_UP if cycle == 22 else done(f"Level {cycle}"))
        lab.run_task(every="1d", no_wait=True)
        clock.time = Agent(resume="a").show()["wake_at"] or lab.resume(no_wait=True).wake_at
    shown = lab.cli("--show", "a").out
    assert shown.index("Level 23") < shown.index("Failed: t.") < shown.index("Level 21")
    assert [one["cycle"] for one in lab.state()["answers"]] == list(range(4, 24))
    assert '"answer":"Level 1"' in lab.journal()


class TestASmallModel:
    @pytest.fixture(autouse=True)
    def small(self, server):
        server.pages["/v1/models"] = {"data": [{"id": "scripted", "meta": {"n_params": 3e9}}]}

    def test_a_number_that_no_tool_has_shown_is_sent_back(self, lab, server):
        server.will(done("It is 1.4 eV"), READ, done("It is 0.66 eV"))
        assert lab.run_task().answer == "It is 0.66 eV"
        assert "no tool has shown 1.4" in server.requests[1].last

    def test_one_that_it_keeps_to_fails_the_task(self, lab, server):
        server.will(READ, call("run_command", command="echo 1.4"))
        server.rule = done("It is 1.4 eV")
        outcome = lab.run_task(yes=True)
        assert outcome.exit_code == 1 and "no tool has shown 1.4" in outcome.result

    def test_a_result_after_a_failed_call_is_sent_back(self, lab, server):
        server.will(call("read_file", path="none.csv"), done("Silicon"), READ, done("Si"))
        assert lab.run_task().answer == "Si"
        assert "the last call, read_file, failed" in server.requests[2].last

    def test_a_file_that_the_task_names_must_have_been_touched(self, lab, server):
        copy = call("write_file", path="copy.csv", content="Si")
        server.will(READ, done("Copied"), copy, done("Copied now"))
        outcome = lab.run_task(task={"description": "Copy data.csv to copy.csv, e.g. by hand"})
        assert outcome.answer == "Copied now"
        assert "no call has touched copy.csv." in server.requests[2].last

    @pytest.mark.parametrize(("before", "after"), [("[1, 2]", "[1, 2]"), ("[1, 2", "[, 2")])
    def test_an_edit_may_not_break_a_json_file_that_parsed(self, lab, server, before, after):
        file = lab.write("list.json", before)
        server.will(call("edit_file", path="list.json", old="1", new=""), READ, done())
        lab.run_task()
        assert file.read_text() == after
        assert ("no longer parse" in server.requests[1].last) == (before == after)

    def test_a_plan_of_one_task_keeps_the_goals_words(self, lab, server):
        server.will(plan("Sort by price"), done())
        [task] = lab.run("Which is widest?", review=0).tasks
        assert task["description"] == "Which is widest?"

    def test_through_a_schema_it_must_look_first_and_again_after_an_error(self, lab, server):
        def allowed(seen):
            options = seen.body["response_format"]["json_schema"]["schema"]["properties"]["call"]
            return {one["properties"]["name"]["enum"][0] for one in options["anyOf"]}

        server.will(call("read_file", path="none"), READ, done("9 eV"), READ, done("1.12 eV"))
        lab.run_task(task={"description": "Look in data.csv"}, tool_calls="schema")
        may_end = ["mark_task_complete" in allowed(seen) for seen in server.requests]
        assert may_end == [False, False, True, False, True]


def test_a_larger_model_may_calculate(lab, server):
    server.will(plan("Add"), READ, done("1.784"))
    assert run(lab).answer == "1.784"
