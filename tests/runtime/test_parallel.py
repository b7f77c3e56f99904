"""Many tasks in flight."""

import json
import signal
import threading

import pytest
from lab import HELD, TOOLS, until
from scripted import Say, call, done, error

from agent import Agent


def independent(*tasks):
    return [{"id": f"t{n}", "after": [], **task} for n, task in enumerate(tasks)]


def for_the_model(count):
    return independent(*({"description": f"Part {n}"} for n in range(count)))


def most_at_once(events):
    count = most = 0
    for event in events:
        count += {"task_started": 1, "task_finished": -1}.get(event.type, 0)
        most = max(most, count)
    return most


def test_commands_and_model_tasks_run_together_and_no_more_than_asked(lab, server):
    meeting = threading.Barrier(2, timeout=60)

    def reply(seen):
        until(lambda: lab.ledger())
        meeting.wait()
        lab.release()
        return done(seen.task)

    server.rule = reply
    tasks = independent({"run": HELD}, *[{"description": "Think"}] * 4)
    outcome = lab.run(plan=lab.plan(*tasks, {"run": "true", "after": ["t0", "t4"]}), parallel=3)
    assert [task["result"] for task in outcome.tasks] == ["", "t1", "t2", "t3", "t4", ""]
    assert most_at_once(lab.events) == 3


def test_the_model_can_plan_tasks_that_run_together(lab, server):
    steps = [{"description": "A", "after": []}, {"description": "B", "after": []}]
    server.will(Say(json.dumps({"tasks": [*steps, {"description": "C", "after": [1, 2]}]})))
    server.rule = done()
    assert lab.run("Goal", parallel=4, review=0).exit_code == 0
    assert most_at_once(lab.events) == 2


def test_a_person_or_a_timer_holds_up_no_other_task(lab, server, clock):
    replies = {"t0": call("ask_user", question="Which?"), "t1": call("wait", seconds=3600)}
    server.rule = lambda seen: done() if seen.results else replies[seen.task]
    tasks = [*for_the_model(2), {"id": "gate", "run": "true", "approval": True, "after": []}]
    outcome = lab.run(id="a", plan=lab.plan(*tasks, {"id": "free", "run": "true", "after": []}))
    assert [e.task_id for e in lab.events if e.type == "task_finished"] == ["free", "t1"]
    assert (outcome.exit_code, len(outcome.requests)) == (3, 2)
    assert "Request 1 waits for --tell" in lab.said()


def test_an_answer_reaches_a_run_that_is_busy_with_other_tasks(lab):
    lab.plan(*independent({"run": HELD}, {"run": "touch go", "approval": True}))
    running = lab.start("--id", "a", "--plan", "plan.json", "--parallel", "2")
    until(lambda: "Request 1 waits" in running.err)
    Agent(resume="a").approve()
    assert running.finish().code == 0


def test_the_step_limit_is_shared_and_not_overshot(lab, server):
    server.rule = done()
    outcome = lab.run(id="a", plan=lab.plan(*for_the_model(12)), parallel=8, max_steps=5)
    assert (outcome.reason, len(server.requests)) == ("budget", 5)
    assert lab.resume(max_steps=14).exit_code == 0 and len(server.requests) == 13


def test_a_pause_lets_a_tool_at_work_finish(lab, server):
    def reply(seen):
        if seen.task == "t0":
            return done() if seen.results else call("mark_and_block", text="A")
        until(lab.ledger)
        return error(429, "No credit.", "insufficient_quota")

    def on_event(event):
        if "has paused (credit)" in getattr(event, "text", ""):
            lab.release()

    server.rule = reply
    options = {"tools": [lab.write("tools.py", TOOLS)], "parallel": 2, "on_event": on_event}
    outcome = Agent(plan=lab.plan(*for_the_model(2)), **options).run()
    assert (outcome.reason, outcome.tasks[0]["status"]) == ("credit", "completed")


def test_every_task_in_flight_hears_what_is_told_before_it_ends(lab, server):
    meeting = threading.Barrier(3, lambda: Agent(resume="a").tell("Use kelvin"), timeout=60)

    def reply(seen):
        if len(seen.items) == 2:
            meeting.wait()
            until(lambda: any(event.type == "told" for event in lab.events))
        return done(seen.last)

    server.rule = reply
    outcome = lab.run(id="a", plan=lab.plan(*for_the_model(3)), parallel=3)
    assert ["Use kelvin" in task["result"] for task in outcome.tasks] == [True] * 3


def test_one_login_serves_all_the_tasks(lab, server):
    meeting = threading.Barrier(4, timeout=60)

    def reply(seen):
        if seen.headers["authorization"].endswith("made-up-1"):
            meeting.wait()
            return error(401, "Expired.")
        return done()

    server.rule = reply
    command = "echo x >> ledger; echo made-up-$(grep -c x ledger)"
    outcome = lab.run(plan=lab.plan(*for_the_model(4)), parallel=4, api_key_command=command)
    assert (outcome.exit_code, lab.ledger()) == (0, ["x", "x"])


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_commands_in_flight_outlive_the_runner_and_run_once(lab, number):
    lab.plan({"foreach": list(range(6)), "run": f"{HELD}; echo {{item}}"})
    running = lab.start("--id", "a", "--plan", "plan.json", "--parallel", "4")
    until(lambda: len(lab.ledger()) == 4)
    stopped = running.signal(number).finish()
    assert number == signal.SIGKILL or "4 commands keep running" in stopped.err
    lab.release()
    assert [task["result"] for task in lab.resume(parallel=2).tasks[1:]] == list("012345")
    assert len(lab.ledger()) == 6


@pytest.mark.slow
def test_no_wait_leaves_as_many_commands_running_as_it_may(lab):
    start = {"id": "a", "plan": lab.plan({"foreach": list("abc"), "run": HELD}), "no_wait": True}
    for _ in range(2):
        assert (lab.run(**start, parallel=2).exit_code, len(lab.ledger())) == (75, 2)
    assert Agent(resume="a").stop() and Agent(resume="a").show()["commands"] == []


@pytest.mark.slow
def test_a_terminal_shows_each_task_and_keeps_a_question_in_view(lab):
    gated = {"run": "echo gated", "approval": True}
    lab.plan(*independent({"run": HELD}, {"run": f"{HELD} # too"}), gated | {"after": ["t0"]})
    terminal = lab.terminal("--plan", "plan.json", "--parallel", "3")
    terminal.expect(r"t0 \| echo started.*t1 \| echo started.*0 of 3 done")
    lab.release()
    terminal.expect_exact("[y]es")
    terminal.sendline("y")
    terminal.expect("Completed")
