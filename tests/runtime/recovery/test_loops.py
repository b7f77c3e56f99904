"""Loops that span tasks get a warning, and then a named pause."""

import json
from itertools import count

import pytest
from mistakes import GIVE_UP, WRONG, add, edit, redo, run, script
from scripted import Say, call, done, plan

from agent import Agent


def goes_round(lab, server, tasks, rule, **options):
    server.will(plan(*tasks))
    server.rule = rule
    outcome = run(lab, **options)
    assert (outcome.exit_code, outcome.reason) == (3, "loop") and len(server.requests) < 30
    assert "Warning" in lab.said() and "--tell" in outcome.detail
    return outcome


@pytest.mark.parametrize("parallel", [1, 4])
def test_a_task_that_adds_its_own_twin(lab, server, parallel):
    numbers = count()

    def twin(_):
        return add(description=f"Do it, in wording {next(numbers)}") + done()

    goes_round(lab, server, ["Do it"], twin, parallel=parallel)
    Agent(resume="a").tell("Stop adding tasks")
    server.rule = done()
    assert lab.resume().exit_code == 0


def test_a_twin_that_also_adds_the_same_command(lab, server):
    goes_round(lab, server, ["Do it"], add("echo same") + add(description="Again") + done())


def test_a_task_that_keeps_redoing_the_one_before(lab, server):
    rule = lambda seen: redo("task-1") if seen.task == "task-2" else done()  # noqa: E731
    goes_round(lab, server, ["Make", "Judge"], rule)


def test_a_repair_and_a_redo_that_go_round(lab, server):
    def rule(seen):
        if seen.task.startswith("repair"):
            return done() if seen.results else redo("task-1")
        return done() if seen.task == "task-1" else GIVE_UP

    goes_round(lab, server, ["Make", "Use"], rule, repairs=100)


def test_a_repair_that_keeps_retrying_the_same_command(lab, server):
    again = {f"repair_{n}": [edit("task-2") + done()] for n in range(1, 9)}
    script(lab, server, add(WRONG), **again)
    assert (run(lab, repairs=100).reason, len(lab.ledger())) == ("loop", 5)
    Agent(resume="a").skip("task-2")
    assert lab.resume().exit_code == 0


def test_two_loops_at_once_do_not_free_each_other(lab, server):
    def rule(seen):
        earlier = {"task-2": "task-1", "task-4": "task-3"}.get(seen.task)
        return redo(earlier) if earlier else done()

    tasks = [{"description": "Do", "after": after} for after in ([], [1], [], [3])]
    server.will(Say(json.dumps({"tasks": tasks})))
    server.rule = rule
    assert run(lab, parallel=4, max_steps=60).reason == "loop" and len(server.requests) < 30


def test_rounds_that_learn_something_are_no_loop(lab, server):
    def a_round(seen):
        if not seen.results:
            return call("run_command", command="echo x >> ledger; wc -l < ledger")
        return done() if len(lab.ledger()) == 8 else add(description="Next round") + done()

    server.will(plan("Round"))
    server.rule = a_round
    assert run(lab).exit_code == 0 and "Warning" not in lab.said()
