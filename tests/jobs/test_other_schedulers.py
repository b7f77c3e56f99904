"""PBS and LSF, against stand-ins for their commands that run PSI/J's scripts on this machine."""

import json
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest
from lab import HELD, MAIN, ROOT, until
from scripted import Stall, call, done

pytestmark = pytest.mark.slow

STAND_IN = ROOT / "tests/support/stand_in_scheduler.py"


on_pbs_alone = pytest.mark.parametrize("flags", ["pbs"], indirect=True)


@pytest.fixture(params=["pbs", "lsf"])
def flags(lab, request):
    for name in ("qsub", "qstat", "qdel", "bsub", "bjobs", "bkill"):
        lab.program(name, f'exec {sys.executable} {STAND_IN} {lab.scratch / "queue"} {name} "$@"')
    (lab.scratch / "queue").mkdir()
    yield "--id", "a", "--plan", "plan.json", "--executor", request.param
    (lab.scratch / "queue/full").unlink(missing_ok=True)


def test_a_job_is_submitted_with_its_resources_and_found_again(lab, flags):
    resources = {"queue": "short", "account": "chem", "time": "2h"}
    lab.plan({"run": f"{HELD}; echo the result", "resources": resources})
    running = lab.start(*flags)
    until(lab.ledger)
    running.signal(signal.SIGKILL).finish()
    lab.release()
    assert lab.cli(*flags, "--json").json["result"] == "the result"
    options = json.loads((lab.scratch / "queue/1.options").read_text())
    own = {"pbs": {"-A chem", "-l walltime=2:0:0"}, "lsf": {"-P chem", "-W 2:0"}}[flags[-1]]
    assert lab.ledger() == ["started"] and {"-q short", *own} <= set(options)


def test_a_job_has_bash_and_the_env_file_and_ends_what_it_leaves(lab, flags):
    lab.write(".env", "LAB_TOKEN=made-up-0123456789")
    stored = "grep -rl $LAB_TOKEN checkpoints"
    lab.plan({"run": f"echo $LAB_TOKEN ${{#LAB_TOKEN}} $EDITOR {{a,b}}; {stored}; sleep 600 &"})
    result = lab.cli(*flags, "--json").json["result"]
    assert result.startswith("[redacted] 18 false a b\n[It left sleep (pid ")
    assert "ends with the job" in result


def test_a_collected_job_leaves_one_file_and_no_thread(lab, flags):
    outcome = lab.run(id="a", plan=lab.plan({"run": "echo one line"}), executor=flags[-1])
    until((lab.scratch / "queue/1.ended").exists)
    [file] = lab.dir.glob("a/jobs/*")
    assert outcome.result == "one line" and file.is_file() and file.stat().st_size < 4096
    shared = {"launcher_lib.sh", "single_launch.sh"}  # PSI/J's, for all of the agent's jobs
    assert {path.name for path in lab.dir.glob("a/scheduler/**/*.*")} == shared
    assert not [thread for thread in threading.enumerate() if "Polling" in thread.name]
    assert lab.cli("--delete", "a", "--yes").code == 0 and not (lab.dir / "a").exists()


def test_a_job_that_the_scheduler_ends_fails_with_its_reason(lab, flags):
    lab.plan({"run": HELD})
    running = lab.start(*flags)
    until(lab.ledger)
    subprocess.run(["qdel", "1"], check=True)
    assert running.finish().code == 1
    reason = "Job run at Mon Jan 04 at 12:00 on (node:ncpus=1) and terminated by ada@login"
    assert f"was ended by {flags[-1].upper()} ({reason})" in " ".join(running.err.split())


def test_an_outage_pauses_and_stop_cancels(lab, flags, monkeypatch):
    monkeypatch.setenv("STAYER_RETRY_SECONDS", "1")
    lab.plan({"run": HELD})
    running = lab.start(*flags, "--json")
    until(lab.ledger)
    (lab.scratch / "queue/down").touch()
    assert running.finish().json["reason"] == "scheduler"
    (lab.scratch / "queue/down").unlink()
    assert lab.cli("--stop", "a").code == 0 and (lab.scratch / "queue/1.cancelled").exists()


def after_queries(lab, running, count):
    log = lab.scratch / "queue/queries"
    log.write_text("")
    until(lambda: len(log.read_text().splitlines()) >= count or running.poll() is not None)
    assert running.poll() is None, running.err


@on_pbs_alone
def test_without_job_history_a_queued_job_is_waited_for(lab, flags):
    for mark in ("no-history", "full"):
        (lab.scratch / "queue" / mark).touch()
    lab.plan({"run": "echo the result"})
    running = lab.start(*flags, "--json")
    after_queries(lab, running, 3)
    (lab.scratch / "queue/full").unlink()
    assert running.finish().json["result"] == "the result" and "scheduler failed" not in running.err
    assert (lab.scratch / "queue/queries").read_text().count("-x") == 1


@on_pbs_alone
def test_without_job_history_only_an_unknown_job_is_gone(lab, flags):
    for mark in ("no-history", "full"):
        (lab.scratch / "queue" / mark).touch()
    lab.plan({"id": "s", "foreach": ["a", "b"], "run": "echo {item} >> ledger"})
    running = lab.start(*flags, "--parallel", "2")
    until((lab.scratch / "queue/2.pid").exists)
    after_queries(lab, running, 2)
    (lab.scratch / "queue/2.unreachable").touch()  # the server goes down between the two jobs
    subprocess.run(["qdel", "1"], check=True)
    after_queries(lab, running, 2)
    until(lambda: "cannot connect" in running.err)
    for mark in ("2.unreachable", "full"):
        (lab.scratch / "queue" / mark).unlink()
    assert running.finish().code == 0 and sorted(lab.ledger()) == ["a", "b"]
    assert len(list(lab.scratch.glob("queue/*.script"))) == 3  # only the deleted one went again


@on_pbs_alone
def test_no_exported_variable_confuses_the_status(lab, flags, monkeypatch):
    values = ["00", ".123", "123.", "-00.1", 'it\'s \\, "so"', "a\n    job_state = F\nb"]
    for number, value in enumerate(values):
        monkeypatch.setenv(f"ODD_{number}", value)
    (lab.scratch / "queue/full").touch()
    lab.plan({"run": "echo the result"})
    running = lab.start(*flags, "--json")
    after_queries(lab, running, 2)
    (lab.scratch / "queue/full").unlink()
    assert running.finish().json["result"] == "the result" and "scheduler failed" not in running.err


def test_the_pbs_script_stops_before_its_walltime_and_submits_itself(lab, server):
    lab.program("stayer", f'exec {" ".join(MAIN)} "$@" --tools tools.py')
    lab.program("qsub", 'echo "qsub $1" >> ledger')
    lab.one_task()
    (lab.root / "plan.json").rename("plan.yaml")
    server.will(call("mark", text="1"), Stall(), done())
    script = ["bash", ROOT / "examples/cluster/stayer.pbs"]
    env = {**os.environ, "PBS_O_WORKDIR": str(lab.root)}
    job = subprocess.Popen(script, env=env, cwd="/")
    until(lambda: len(server.requests) == 2)
    [timer] = psutil.Process(job.pid).children()
    timer.send_signal(signal.SIGALRM)  # as when its time is up
    assert job.wait(60) == 138 and subprocess.call(script, env=env) == 0
    assert lab.ledger() == ["1", "qsub stayer.pbs"]


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ({"executor": "sge"}, "'slurm'"),
        ({"executor": "lsf"}, "needs `bsub`"),
        ({"resources": {"cores": 2}}, "cores"),
        ({"resources": {"memory": 4}}, "such as 500M or 4G"),
        ({"resources": {"queue": "a\n#SBATCH --uid=0"}}, "may hold only"),
    ],
)
def test_a_request_that_cannot_be_submitted_exits_2(lab, task, cause):
    refused = lab.cli("--plan", lab.plan({"run": "true", **task}))
    assert refused.code == 2 and cause in refused.err and not lab.stored()
