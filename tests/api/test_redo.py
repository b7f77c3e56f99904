"""A plan that changes, stale tasks, and --redo."""

import json
import os

import pytest
from lab import HELD, until
from scripted import call, done

from agent import Agent, Pause, UsageError

SWEEP = {"id": "sim", "foreach": list("abc"), "run": "sh sim.sh {item}", "inputs": ["sim.sh"]}
SUM = {"id": "sum", "run": "echo sum >> ledger"}
OTHER = {"id": "other", "run": "echo other >> ledger", "after": []}


@pytest.fixture
def run(lab):
    lab.write("sim.sh", "echo old $1 | tee -a ledger")

    def run(*tasks, **options):
        (lab.root / "ledger").unlink(missing_ok=True)
        plan = lab.plan(*tasks)
        if any(one.reason == "stopped" for one in Agent.list()):
            return lab.run(resume="a", **options)
        return lab.run(id="a", plan=plan, **options)

    return run


def stale(outcome):
    return {task["id"]: task["stale"] for task in outcome.tasks if task["stale"]}


def test_a_script_mended_halfway_redoes_only_what_it_had_spoilt(lab, run):
    assert run(OTHER, SWEEP, SUM, max_jobs=3).reason == "budget"
    lab.write("sim.sh", "echo new $1 | tee -a ledger")
    before = lab.stored()
    assert "2 items of sim (sim.sh has changed)" in lab.cli("--resume", "--dry-run").out
    assert lab.stored() == before
    ran = lab.cli("--resume", "--max-jobs", "99")
    assert ran.code == 3 and "--redo a @stale" in ran.err
    assert lab.ledger() == ["other", "old a", "old b", "new c", "sum"]

    before = lab.stored()
    preview = lab.cli("--redo", "a", "@stale", "--dry-run", "--json").json
    assert preview["reset"] == ["sim:a", "sim:b", "sum"] and lab.stored() == before
    assert "Reset 3 tasks" in lab.cli("--redo", "a", "@stale").out
    assert [one.status for one in Agent.list()] == ["paused"]
    outcome = lab.resume()
    assert lab.ledger()[5:] == ["new a", "new b", "sum"] and not stale(outcome)
    history = [entry["content"] for entry in Agent(resume="a").transcript("sim:a")]
    assert "Completed: old a" in history and "Completed: new a" in history


def test_a_changed_command_is_named_and_not_redone_unasked(lab, run):
    run(SWEEP, SUM, OTHER)
    outcome = run(SWEEP | {"run": "sh sim.sh {item}!"}, SUM, {"id": "new", "run": "true"})
    assert stale(outcome) == {
        **dict.fromkeys(["sim:a", "sim:b", "sim:c"], "its command has changed"),
        "sum": "it depends on sim",
        "new": "it depends on sum",
    }
    for line in ("added new.", "removed other.", "changed run of sim."):
        assert f"Plan: {line}" in lab.said()
    assert lab.ledger() == [] and "3 items of sim" in lab.cli("--show").out
    Agent(resume="a").redo("sim*")
    assert lab.resume().exit_code == 0 and lab.ledger() == ["old a!", "old b!", "old c!", "sum"]


def test_only_a_change_of_content_makes_a_task_stale(lab, run):
    lab.write("data/deep/x.csv", "1")
    tasks = [SWEEP | {"inputs": ["{item}.txt"]}, SUM | {"inputs": ["data", "*.sh"], "after": []}]
    lab.write("b.txt", "one")
    run(*tasks)
    assert "no file matches a.txt" in lab.said()
    os.utime(lab.root / "b.txt", (0, 0))
    assert stale(run(*tasks)) == {}
    lab.write("b.txt", "two")
    lab.write("data/deep/x.csv", "2")
    assert stale(run(*tasks)) == {"sim:b": "b.txt has changed", "sum": "data has changed"}
    lab.write("b.txt", "one")
    assert stale(run(*tasks)) == {"sum": "data has changed"}


def test_a_new_item_runs_alone_and_makes_what_follows_stale(lab, run):
    run(SWEEP, SUM)
    outcome = run(SWEEP | {"foreach": list("zabc")}, SUM)
    assert lab.ledger() == ["old z"] and stale(outcome) == {"sum": "sim has changed"}
    assert stale(lab.resume()) == {"sum": "sim has changed"}


def test_one_member_is_redone_from_the_list_as_it_was(lab, run):
    lab.write("batch.json", '["a", "b"]')
    run(SWEEP | {"foreach": "batch.json"}, SUM)
    lab.write("batch.json", '["c"]')
    assert Agent(resume="a").redo("sim:b").reset == ("sim:b", "sum")
    lab.resume()
    assert lab.ledger()[3:] == ["old b", "sum"]
    Agent(resume="a").redo("sim")
    assert [task["id"] for task in lab.resume().tasks] == ["sim", "sim:c", "sum"]


def test_findings_are_withdrawn_and_added_tasks_removed(lab, run, server):
    def remember(**findings):
        return [call("remember_finding", key=key, value=value) for key, value in findings.items()]

    server.will(*remember(best="first", kept="yes"), done())
    server.will(*remember(best="second", extra="x"), call("add_task", description="More"), done())
    server.will(*remember(best="third"), done())
    run({"id": "one", "description": "One"}, {"id": "two", "description": "Two"})
    undone = Agent(resume="a").redo("two")
    assert (undone.dropped, set(undone.withdrawn)) == (("task-3",), {"best", "extra"})
    assert list(Agent(resume="a").transcript("task-3"))[-1]["content"] == "Removed by --redo."
    findings = {key: one["value"] for key, one in lab.state()["findings"].items()}
    assert findings == {"best": "first", "kept": "yes"}
    server.will(*remember(best="fourth"), done())
    lab.resume()
    assert "- best: first" in server.requests[-2].last and "extra" not in server.requests[-2].last
    Agent(resume="a").redo("two")
    assert lab.state()["findings"]["best"]["value"] == "first"


def test_redo_waits_for_the_runner_and_ends_the_commands_that_it_resets(lab):
    lab.plan({"id": "t", "run": HELD})
    running = lab.start("--id", "a", "--plan", "plan.json")
    until(lab.ledger)
    with pytest.raises(Pause, match="being run by"):
        Agent(resume="a").redo("t")
    running.kill()
    running.wait()
    with pytest.raises(UsageError, match="No task of a matches"):
        Agent(resume="a").redo("u*")
    Agent(resume="a").redo("t")
    assert "cancelled" in next(lab.dir.glob("a/jobs/*/exit.json")).read_text()
    lab.release()
    assert lab.resume().exit_code == 0 and lab.ledger() == ["started"] * 2


def test_a_changed_list_is_stale_and_only_its_new_items_run(lab, run):
    lab.write("batch.json", '["a", "b"]')
    run(SWEEP | {"foreach": "batch.json"}, SUM)
    lab.write("batch.json", '["a", "b", "c"]')
    assert stale(lab.resume()) == {"sim": "batch.json has changed", "sum": "it depends on sim"}
    assert Agent(resume="a").redo("@stale").reset == ("sim", "sum")
    assert not stale(lab.resume()) and lab.ledger()[3:] == ["old c", "sum"]

    lab.write("batch.json", '["c", "d"]')
    lab.write("sim.sh", "echo new $1 >> ledger")
    Agent(resume="a").redo("@stale")
    assert not stale(lab.resume()) and lab.ledger()[5:] == ["new c", "new d", "sum"]


def killed_at_work(lab, *tasks):
    """Its command goes on."""
    running = lab.start("--id", "a", "--plan", lab.plan(*tasks))
    until(lab.ledger)
    running.kill()
    running.wait()
    lab.release()


def stopped_at_work(lab, *tasks, started=1):
    running = lab.start("--id", "a", "--plan", lab.plan(*tasks), "--parallel", "3", "--yes")
    until(lambda: len(lab.ledger()) == started)
    assert Agent(resume="a").stop() and running.finish().code == 130


@pytest.mark.parametrize("sweep", [{}, {"foreach": [1]}])
def test_a_command_that_was_stopped_and_mended_starts_again_as_mended(lab, run, sweep):
    stopped_at_work(lab, {"id": "t", "run": HELD, **sweep})
    lab.release()
    outcome = run({"id": "t", "run": "echo mended >> ledger", **sweep})
    assert outcome.exit_code == 0 and lab.ledger() == ["mended"] and not stale(outcome)


def test_a_mended_sweep_that_is_denied_does_not_run(lab, run):
    sweep = {"id": "t", "foreach": [1, 2], "approval": True}
    stopped_at_work(lab, sweep | {"run": HELD}, started=2)
    [asked] = run(sweep | {"run": "echo mended >> ledger"}, yes=False).requests
    assert "Run 2 commands" in asked["question"]
    Agent(resume="a").deny()
    assert lab.resume().status == "failed" and lab.ledger() == []


def test_a_stopped_command_is_not_stale_once_it_has_run_on_its_new_inputs(lab, run):
    task = {"id": "t", "run": "sh sim.sh", "inputs": ["sim.sh"]}
    lab.write("sim.sh", HELD)
    stopped_at_work(lab, task)
    lab.write("sim.sh", "echo mended >> ledger")
    assert not stale(run(task)) and not stale(lab.resume()) and lab.ledger() == ["mended"]


@pytest.mark.parametrize("once", [False, True])
def test_a_stopped_command_that_has_left_the_plan_does_not_start_again(lab, run, once):
    stopped_at_work(lab, {"id": "t", "run": HELD, "once": once})
    lab.release()
    assert run(OTHER).exit_code == 0 and lab.ledger() == ["other"]


def test_a_retry_follows_the_plan(lab, run):
    killed_at_work(lab, SUM | {"run": f"{HELD}; false", "retries": 1})
    assert run(SUM | {"retries": 1}).exit_code == 0 and lab.ledger() == ["sum"]


def test_the_cut_off_members_of_a_sweep_are_ruled_on_together_or_alone(lab):
    stopped_at_work(lab, {"id": "s", "foreach": [1, 2, 3], "run": HELD, "once": True}, started=3)
    lab.release()
    asked = lab.cli("--resume", "--json")
    assert asked.code == 3 and "3 commands of s were cut off" in asked.err
    assert asked.err.count("--approve a") == 1 and asked.err.count("waits for") <= 1
    first = asked.json["requests"][0]
    Agent(resume="a").deny(request=first["number"])
    assert "2 commands of s" in Agent(resume="a").approve()
    members = [task for task in lab.resume().tasks if task["parent"]]
    denied = [task["id"] for task in members if task["status"] == "failed"]
    assert denied == [first["task_id"]] and len(lab.ledger()) == 5


@pytest.mark.slow
def test_always_at_the_terminal_answers_for_every_cut_off_member(lab):
    stopped_at_work(lab, {"id": "s", "foreach": [1, 2, 3], "run": HELD, "once": True}, started=3)
    lab.release()
    terminal = lab.terminal("--resume")
    terminal.expect("lways allow running the commands of s again")
    terminal.sendline("a")
    terminal.expect("Completed")
    assert len(lab.ledger()) == 6


@pytest.mark.parametrize(
    ("now", "runs"),
    [({"retries": 0}, 0), ({"retries": 2}, 3), ({"retries": 0, "allow_failure": True}, 0)],
)
def test_a_command_that_fails_follows_the_plan_as_it_is_by_then(lab, run, now, runs):
    task = {"id": "t", "run": f"{HELD}; false", "retries": 1}
    killed_at_work(lab, task)
    assert run(task | now).exit_code == ("allow_failure" not in now)
    assert len(lab.ledger()) == runs


def test_a_command_that_fails_after_it_has_left_the_plan_runs_only_if_it_is_put_back(lab, run):
    task = {"id": "t", "run": f"{HELD}; [ -e mended ]"}
    killed_at_work(lab, task)
    assert run(OTHER).exit_code == lab.resume().exit_code == 0 and lab.ledger() == ["other"]
    lab.write("mended", "")
    assert run(task, OTHER).exit_code == 0 and lab.ledger() == ["started"]


def test_once_that_is_added_after_a_stop_asks_about_the_command_that_would_run(lab, run):
    stopped_at_work(lab, {"id": "t", "run": HELD})
    [asked] = run({"id": "t", "run": "echo mended >> ledger", "once": True}).requests
    assert asked["question"].endswith("?\necho mended >> ledger") and lab.ledger() == []


def test_an_item_whose_fields_change_is_new_and_one_that_has_left_stays_out(lab, run):
    sweep = SWEEP | {"foreach": "batch.json", "run": "sh sim.sh {item.kelvin}"}
    items = [{"name": name, "kelvin": 300} for name in ("Pt", "Pd", "Ni")]
    lab.write("batch.json", json.dumps(items))
    run(sweep, SUM)
    lab.write("batch.json", json.dumps([{"name": "Pt", "kelvin": 400}, items[1]]))
    Agent(resume="a").redo("@stale")
    assert not stale(lab.resume()) and lab.ledger()[4:] == ["old 400", "sum"]
    run(sweep | {"run": "sh sim.sh {item.name}"}, SUM)
    Agent(resume="a").redo("@stale")
    assert not stale(lab.resume()) and lab.ledger() == ["old Pt", "old Pd", "sum"]


def test_a_missing_workspace_makes_nothing_stale(lab):
    lab.write("here/sim.sh", "true")
    plan = lab.write("here/plan.json", json.dumps([SWEEP]))
    lab.run(id="a", plan=plan, workspace="here")
    (lab.root / "here").rename("there")
    with pytest.raises(UsageError, match="say where with --workspace"):
        Agent(resume="a").redo("@stale")
    assert lab.cli("--redo", "a", "@stale", "--workspace", "there", "--json").json["reset"] == []
    assert "--resume a --workspace there" in lab.cli("--redo", "a", "*", "--workspace", "there").out
