"""PBS and LSF, against stand-ins for their commands that run PSI/J's scripts on this machine."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from lab import HELD, MAIN, ROOT, until
from scripted import Stall, call, done

pytestmark = pytest.mark.slow

STAND_IN = ROOT / "tests/support/stand_in_scheduler.py"


@pytest.fixture(params=["pbs", "lsf"])
def flags(lab, request):
    for name in ("qsub", "qstat", "qdel", "bsub", "bjobs", "bkill"):
        lab.program(name, f'exec {sys.executable} {STAND_IN} {lab.scratch / "queue"} {name} "$@"')
    return "--id", "a", "--plan", "plan.json", "--executor", request.param


def test_a_job_is_submitted_with_its_resources_and_found_again(lab, flags):
    resources = {"queue": "short", "account": "chem", "time": "2h"}
    lab.plan({"run": f"{HELD}; echo the result", "resources": resources})
    running = lab.start(*flags)
    until(lab.ledger)
    running.signal(signal.SIGKILL).finish()
    lab.release()
    assert lab.cli(*flags, "--json").json["result"] == "the result"
    script = (lab.scratch / "queue/1.script").read_text().replace('"', "")
    assert lab.ledger() == ["started"] and "-q short" in script and "chem" in script


def test_a_job_that_the_scheduler_ends_fails_with_its_reason(lab, flags):
    lab.plan({"run": HELD})
    running = lab.start(*flags)
    until(lab.ledger)
    subprocess.run(["qdel", "1"], check=True)
    assert running.finish().code == 1
    assert f"was ended by {flags[-1].upper()} (ended by its owner)" in running.err


def test_an_outage_pauses_and_stop_cancels(lab, flags, monkeypatch):
    monkeypatch.setenv("STAYER_RETRY_SECONDS", "1")
    lab.plan({"run": HELD})
    running = lab.start(*flags, "--json")
    until(lab.ledger)
    (lab.scratch / "queue/down").touch()
    assert running.finish().json["reason"] == "scheduler"
    (lab.scratch / "queue/down").unlink()
    assert lab.cli("--stop", "a").code == 0 and (lab.scratch / "queue/1.cancelled").exists()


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
