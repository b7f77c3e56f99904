"""Commands outlive the runner, are launched once, and are ended as a whole."""

import json
import os
import signal
import subprocess

import psutil
import pytest
from lab import HELD, until
from scripted import call, done

from agent import Agent

# Its grandchild ignores TERM and holds the pipe open.
STUBBORN = """sh -c 'trap "" TERM; echo $$ > pid; while :; do sleep 0.05; done' & wait"""


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def is_gone(lab):
    return has_ended(int((lab.root / "pid").read_text()))


def has_a_pid(lab):
    return (lab.root / "pid").exists() and (lab.root / "pid").read_text()


def job_file(lab, name):
    return max(lab.dir.glob(f"a/jobs/*/{name}"), default=None)


def power_cut(lab, running):
    """The runner and the supervisor die together."""
    running.signal(signal.SIGKILL).finish()
    supervisor = psutil.Process(json.loads(job_file(lab, "owner.json").read_text())["pid"])
    supervisor.kill()
    until(lambda: has_ended(supervisor.pid))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "ends_first"),
    [
        (signal.SIGKILL, False),
        (signal.SIGKILL, True),
        (signal.SIGINT, False),
        (signal.SIGHUP, True),
    ],
)
def test_a_command_outlives_the_runner(lab, server, number, ends_first):
    server.will(call("run_command", command=f"{HELD}; echo the result; exit 3"), done())
    running = lab.start(*lab.one_task(), "--yes")
    until(lab.ledger)
    stopped = running.signal(number).finish()
    assert number == signal.SIGKILL or "keeps running" in stopped.err
    if ends_first:
        lab.release()
        until(lambda: job_file(lab, "exit.json"))
    resumed = lab.start("--resume")
    until(lambda: "Re-attached" in resumed.err)
    assert ends_first or len(server.requests) == 1
    lab.release()
    assert resumed.finish().code == 0 and lab.ledger() == ["started"]
    assert server.requests[-1].results == ["exit code 3\nthe result\n"]


@pytest.mark.slow
def test_a_command_outlives_a_closed_terminal(lab):
    terminal = lab.terminal("--id", "a", "--plan", str(lab.plan({"run": f"{HELD}; echo end"})))
    until(lab.ledger)
    terminal.ptyproc.fileobj.close()
    until(lambda: not terminal.isalive())
    assert terminal.exitstatus == 129 and Agent.list()[0].status == "interrupted"
    lab.release()
    assert lab.resume().result == "end" and lab.ledger() == ["started"]


def test_a_timeout_ends_the_whole_group(lab):
    outcome = lab.run(plan=lab.plan({"run": STUBBORN, "timeout": "1s"}))
    assert outcome.exit_code == 1 and "timed out after 1 s" in outcome.result
    until(lambda: is_gone(lab), 5)


@pytest.mark.slow
def test_a_timeout_holds_with_no_runner(lab):
    running = lab.start("--id", "a", "--plan", lab.plan({"run": STUBBORN, "timeout": "2s"}))
    until(lambda: has_a_pid(lab))
    running.signal(signal.SIGKILL).finish()
    until(lambda: is_gone(lab), 20)
    assert "timed out" in lab.resume().result


@pytest.mark.parametrize("how", ["second Ctrl+C", "--stop", "--stop after kill -9"])
def test_a_person_ends_the_whole_group(lab, how):
    running = lab.start("--id", "a", "--plan", lab.plan({"run": STUBBORN}))
    until(lambda: has_a_pid(lab))
    if how == "second Ctrl+C":
        running.signal(signal.SIGINT)
        until(lambda: "A second Ctrl+C ends it" in running.err)
        running.signal(signal.SIGINT)
    else:
        if "kill" in how:
            running.signal(signal.SIGKILL).finish()
        assert lab.cli("--stop", "a").code == 0
    assert running.finish().code == (-9 if "kill" in how else 130)
    until(lambda: is_gone(lab), 5)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2])
def test_a_schedulers_repeated_signal_spares_the_command(lab, number):
    running = lab.start(
        "--id", "a", "--plan", lab.plan({"run": f"{HELD}; echo end"}, {"run": "true"})
    )
    until(lab.ledger)
    running.signal(number)
    until(lambda: "Stopping" in running.err)
    running.signal(signal.SIGCONT).signal(number)
    lab.release()
    assert running.finish().code == 128 + number
    assert [task["result"] for task in lab.resume().tasks] == ["end", ""]


def test_a_lost_command_runs_again_announced_and_never_beside_a_survivor(lab):
    command = "[ -e pid ] && exit 0; echo $$ > pid; while :; do sleep 0.05; done"
    running = lab.start("--id", "a", "--plan", lab.plan({"run": command, "repeatable": True}))
    until(lambda: has_a_pid(lab))
    power_cut(lab, running)
    assert not is_gone(lab)
    resumed = lab.cli("--resume")
    assert resumed.code == 0 and "was cut off; running it again" in resumed.err
    assert is_gone(lab)


@pytest.mark.parametrize(
    ("answer", "runs", "status"), [("approve", 2, "completed"), ("deny", 1, "failed")]
)
def test_once_waits_for_a_person(lab, answer, runs, status):
    running = lab.start("--id", "a", "--plan", lab.plan({"run": HELD, "once": True}))
    until(lab.ledger)
    power_cut(lab, running)
    held = lab.cli("--resume", "--yes")
    assert held.code == 3 and "outcome unknown" in held.err and lab.ledger() == ["started"]
    lab.release()
    assert lab.cli(f"--{answer}", "a").code == 0
    assert lab.resume().tasks[0]["status"] == status and len(lab.ledger()) == runs


def test_a_models_lost_command_is_outcome_unknown(lab, server):
    server.will(call("run_command", command=HELD), done())
    running = lab.start(*lab.one_task(), "--yes")
    until(lab.ledger)
    power_cut(lab, running)
    assert lab.resume().status == "completed" and lab.ledger() == ["started"]
    assert server.requests[-1].last.startswith("outcome unknown")


def test_a_command_that_keeps_killing_its_supervisor_is_held(lab):
    outcome = lab.run(plan=lab.plan({"run": "echo x >> ledger; kill -9 $PPID", "repeatable": True}))
    assert outcome.exit_code == 3 and "3 times, and is held" in outcome.detail
    assert len(lab.ledger()) == 3


def test_a_reused_pid_is_never_signalled(lab):
    running = lab.start("--id", "a", "--plan", lab.plan({"run": HELD, "repeatable": True}))
    until(lab.ledger)
    power_cut(lab, running)
    with subprocess.Popen(["sleep", "100"], start_new_session=True) as stranger:
        try:
            owner = job_file(lab, "owner.json")
            owner.write_text(json.dumps(json.loads(owner.read_text()) | {"pid": stranger.pid}))
            assert lab.cli("--stop", "a").code == 0
            lab.release()
            assert lab.resume().status == "completed"
            assert os.waitpid(stranger.pid, os.WNOHANG) == (0, 0)
        finally:
            stranger.kill()


@pytest.mark.slow
def test_a_copy_of_the_agent_leaves_the_originals_command_alone(lab):
    running = lab.start("--id", "a", "--plan", lab.plan({"run": HELD}))
    until(lab.ledger)
    running.signal(signal.SIGINT).finish()
    lab.write("copy/a.json", (lab.dir / "a.json").read_bytes())
    asked = lab.cli("--resume", "--dir", "copy")
    assert asked.code == 3 and "still running, for another copy" in asked.err
    lab.release()
    assert lab.resume().exit_code == 0 and lab.ledger() == ["started"]


def test_a_stale_command_that_keeps_taking_the_machine_down_is_held(lab):
    lab.write("input", "first")
    crash = "echo ran >> ledger; kill -9 $PPID"
    lab.plan({"id": "one", "run": "true", "inputs": ["input"]}, {"run": crash, "repeatable": True})
    assert lab.run(id="a", plan="plan.json", max_jobs=2).reason == "budget"
    lab.write("input", "second")
    assert lab.resume(max_jobs=3).reason == "budget"
    assert "is held" in lab.resume(max_jobs=4).detail and len(lab.ledger()) == 3
