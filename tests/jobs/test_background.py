"""Commands that run while their task goes on."""

import signal

import internals
import psutil
import pytest
from lab import HELD, until
from scripted import call, done

from agent import Agent

WITH_PID = f"echo $$ > pid; {HELD}"


def start(command=WITH_PID, **more):
    return call("run_command", command=command, background=True, **more)


def once_it_runs(lab, reply):
    return lambda seen: until(lab.ledger) and reply


def is_alive(lab):
    try:
        return psutil.Process(int((lab.root / "pid").read_text())).status() != "zombie"
    except psutil.NoSuchProcess:
        return False


def test_the_model_works_while_a_command_runs_and_gets_only_new_output(lab, server):
    def once_it_has_printed(seen):
        until(lambda: any(path.read_text() for path in lab.dir.glob("a/jobs/*/output.txt")))
        return call("check_command")

    server.will(
        start(f"echo early; {HELD}; echo late"),
        once_it_has_printed,
        call("write_file", path="go", content=""),
        call("check_command", job="job-1", wait=600),
        call("check_command", job=1, wait=600),
        done(),
    )
    assert lab.cli(*lab.one_task(), "--yes").code == 0
    started, first, _, second, third = server.requests[-1].results
    assert started.splitlines()[0] == "Started job-1" and "when this task ends" in started
    assert first == "job-1: still running\nearly\n"
    assert second == "job-1: exit code 0\nlate\n"
    assert third == "job-1: exit code 0\nNo new output."
    assert lab.state()["background"] == [] and lab.state()["notes"] == []


def test_it_needs_approval_like_any_command(lab, server):
    server.will(start())
    assert lab.run_task().reason == "approval" and not lab.ledger()


def test_a_handle_and_a_wait_outlive_a_kill(lab, server):
    server.will(start(f"{HELD}; echo the end"), call("check_command", wait=3600), done())
    running = lab.start(*lab.one_task(), "--yes")
    until(lambda: "Waiting for job-1" in running.err and lab.ledger())
    running.signal(signal.SIGKILL).finish()
    assert lab.cli("--resume", "--no-wait").code == 75 and len(server.requests) == 2
    lab.release()
    until(lambda: lab.cli("--resume", "--no-wait").code == 0)
    assert server.requests[-1].last == "job-1: exit code 0\nthe end\n"
    assert lab.ledger() == ["started"]


def test_a_message_ends_the_wait(lab, server):
    server.will(start(), call("check_command", wait=3600), done())
    running = lab.start(*lab.one_task(), "--yes")
    until(lambda: "Waiting for job-1" in running.err)
    Agent(resume="a").tell("Enough")
    assert running.finish().code == 0
    assert "still running" in server.requests[-1].results[-1]
    assert "Enough" in server.requests[-1].last


def test_the_wait_ends_at_its_time(lab, server, clock):
    server.will(start(), call("check_command", wait=90), done())
    assert lab.run_task(yes=True).exit_code == 0
    assert sum(clock.slept) == 90 and server.requests[-1].last.startswith("job-1: still running")


def test_stop_command_ends_it(lab, server):
    def after_the_stop(seen):
        return done(is_alive(lab))

    server.will(start(), once_it_runs(lab, call("stop_command")), after_the_stop)
    assert lab.run_task(yes=True).result == "false"
    assert "job-1: was ended before it finished" in server.requests[-1].last


def test_it_ends_with_its_task_and_both_the_person_and_the_model_are_told(lab, server):
    lab.plan("First", "Second")
    server.will(start(), once_it_runs(lab, done()), call("check_command"))
    server.will(lambda seen: done(is_alive(lab)))
    ran = lab.cli("--plan", "plan.json", "--yes", "--json")
    assert ran.json["result"] == "false"
    for text in (ran.err, server.requests[2].last, lab.cli("--show").out):
        assert "job-1" in text and "was ended before it finished" in " ".join(text.split())
    assert "no background command" in server.requests[-1].last


def test_a_retry_does_not_run_beside_its_last_attempt(lab, server):
    server.will(start(), once_it_runs(lab, call("mark_task_failed", reason="no")))
    server.will(lambda seen: done(is_alive(lab)))
    assert lab.run_task(task={"retries": 1}, yes=True).result == "false"


def test_a_failure_keeps_the_same_reply_from_completing_the_task(lab, server):
    server.will(start("exit 3"), call("check_command", wait=600) + done("early"), done("late"))
    assert lab.run_task(yes=True).result == "late"
    assert "job-1: exit code 3" in server.requests[-1].results[1]


def test_its_timeout_holds(lab, server):
    server.will(start(timeout=0.1), call("check_command", wait=600), done())
    lab.run_task(yes=True)
    assert "timed out after 0.1 s" in server.requests[-1].last


def test_a_wrong_handle_lists_the_right_ones(lab, server):
    server.will(start("true"), call("stop_command", job="job-7"), done())
    lab.run_task(yes=True)
    assert "It has job-1 (`true`)" in server.requests[-1].last


@pytest.mark.parametrize("how", [("--stop", "a"), ("--redo", "a", "t")])
def test_a_pause_says_that_it_keeps_running_until_it_is_stopped(lab, server, how):
    server.will(start(), once_it_runs(lab, call("ask_user", question="Well?")))
    assert "A command keeps running" in lab.run_task(yes=True).detail and is_alive(lab)
    assert lab.cli(*how).code == 0 and not is_alive(lab)


def test_a_fork_leaves_the_originals_command_alone(lab, server):
    server.will(start(), once_it_runs(lab, call("ask_user", question="Well?")), done())
    lab.run_task(yes=True)
    assert lab.cli("--fork", "a", "--id", "b").code == 0
    assert lab.run(resume="b").exit_code == 0 and is_alive(lab)
    assert "begun by the original agent" in server.requests[-1].text


def test_checking_a_command_that_has_ended_again_and_again_is_a_loop(lab, server):
    server.will(start("true"))
    server.rule = call("check_command", wait=60)
    assert lab.run_task(yes=True).reason == "stuck"


def test_their_number_is_limited(lab, server, monkeypatch):
    monkeypatch.setattr(internals.toolbox, "MOST_IN_BACKGROUND", 2)
    server.will(start("true") + start("true 2") + start("true 3"), done())
    lab.run_task(yes=True)
    assert "the limit" in server.requests[-1].last and lab.state()["commands_run"] == 2


def test_without_run_command_its_two_helpers_go_too(lab, server):
    server.will(done())
    lab.run_task(without=["run_command"])
    assert "command" not in " ".join(server.requests[0].tools)
    assert "check_command" not in server.requests[0].system


def test_it_cannot_be_started_with_no_way_to_check_it(lab, server):
    server.will(start(), done())
    lab.run_task(yes=True, without=["check_command"])
    assert "leave out `background`" in server.requests[-1].last and not lab.ledger()


@pytest.mark.slow
def test_the_tasks_timeout_holds_while_the_task_is_paused(lab, server):
    server.will(start(), once_it_runs(lab, call("ask_user", question="Well?")))
    assert lab.run_task(task={"timeout": 3}, yes=True).reason == "question"
    until(lambda: not is_alive(lab))
    assert [e.job.timeout <= 3 for e in lab.events if e.type == "job_started"] == [True]


def test_a_retry_is_told_of_one_that_was_cut_off(lab, server):
    server.will(start("kill -9 $$"), call("check_command", wait=600))
    server.will(call("mark_task_failed", reason="no"), done())
    lab.run_task(task={"retries": 1}, yes=True)
    assert "- `kill -9 $$`" in server.requests[-1].last
    assert "`kill -9 $$` was cut off" in lab.cli("--show").out


@pytest.mark.slow
def test_each_of_two_waits_is_announced_once(lab, server):
    lab.plan(*({"description": name, "after": []} for name in "AB"))
    steps = [start("sleep 1.5"), call("check_command", wait=600), done()]
    server.rule = lambda seen: steps[len(seen.results)]
    ran = lab.cli("--plan", "plan.json", "--yes", "--parallel", "2")
    assert ran.code == 0 and ran.err.count("Waiting for job") <= 2
