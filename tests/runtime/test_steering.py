"""A --tell is heard while a command runs, and a further goal knows what came before."""

import signal

import pytest
from lab import HELD, until
from scripted import call, done, plan

from agent import Agent

TRAIN = call("run_command", command=f"echo epoch 1; {HELD}; echo epoch 2")


def test_a_tell_reaches_the_model_while_its_command_goes_on(lab, server, api):
    def wait_for_it(_):
        lab.release()
        return call("check_command", wait=60)

    server.will(TRAIN + call("mark", text="too soon") + done(), wait_for_it, done("trained"))
    running = lab.start(*lab.one_task(), "--yes", "--api", api)
    until(lab.ledger)
    Agent(resume="a").tell("Use the small model")
    assert running.finish().code == 0 and lab.ledger() == ["started"]
    _, told, last = server.requests
    assert "Use the small model" in told.last
    assert "in the background" in told.results[0] and "epoch 1" in told.results[0]
    assert all("was not made" in result for result in told.results[1:])
    assert last.last.split() == "job-1: exit code 0 epoch 2".split()


def test_a_tell_to_a_killed_run_is_heard_on_resume_and_the_model_may_stop_the_command(lab, server):
    server.will(TRAIN, call("stop_command"), done())
    running = lab.start(*lab.one_task(), "--yes", "--context-tokens", "8000")
    until(lab.ledger)
    running.signal(signal.SIGKILL).wait()
    lab.cli("--tell", "a", "Stop that")
    assert lab.cli("--resume").code == 0 and "was ended" in server.requests[-1].last
    assert "stop_command" in server.requests[1].tools.keys() - server.requests[0].tools.keys()


def test_a_task_that_was_to_end_after_the_command_does_not(lab, server):
    server.will(done("early") + TRAIN, call("stop_command"), done("late"))
    running = lab.start(*lab.one_task(), "--yes", "--json")
    until(lab.ledger)
    Agent(resume="a").tell("One more thing")
    assert running.finish().json["answer"] == "late"


@pytest.mark.parametrize("tasks", [1, 25])
def test_a_further_goal_knows_the_answer_and_can_search_the_steps(lab, server, tasks):
    answer = "The rate is 4.2. " + "Details. " * 900 + "It is in fit.csv."
    server.will(plan("Measure"), call("run_command", command="echo sample 77 is odd"), done(answer))
    lab.run("Find the rate", id="a", review=0, yes=True)
    Agent(resume="a").tell("Which sample was odd?")
    server.requests.clear()
    server.will(call("search_history", text="odd sample"), plan(*["Say"] * tasks))
    server.rule = done()
    assert lab.resume().exit_code == 0
    assert "sample 77 is odd" in server.requests[1].last
    assert answer in server.requests[0].last and answer in server.requests[-1].last
