"""Commands as jobs of a real Slurm, and the runner as one."""

import os
import shutil
import signal
from collections import Counter
from itertools import pairwise

import pytest
from lab import HELD, MAIN, ROOT, until
from scripted import call, done

pytestmark = pytest.mark.slow

FLAGS = ("--id", "a", "--plan", "plan.json", "--executor", "slurm")


def result_of(lab, name="t"):
    return next(task["result"] for task in lab.state()["tasks"] if task["id"] == name)


def occupy(slurm, queue="main"):
    """A job that takes the whole node."""
    return slurm("sbatch", "--parsable", "-c8", f"-p{queue}", "-o/dev/null", "--wrap=sleep 600")


def test_a_sweep_of_fifty_runs_each_job_once_though_the_runner_is_killed_three_times(lab, slurm):
    run = "echo {item} >> ledger; sleep 1; echo item {item} in job $SLURM_JOB_ID"
    lab.plan({"id": "s", "foreach": list(range(50)), "run": run})
    moments = [
        lambda: len(slurm.jobs()) >= 3,  # while it is submitting
        lambda: len(lab.ledger()) >= 12,
        lambda: len(lab.ledger()) >= 30,
    ]
    for moment in moments:
        running = lab.start(*FLAGS, "--parallel", "20")
        until(moment)
        assert running.signal(signal.SIGKILL).finish().code == -signal.SIGKILL
    last = lab.cli(*FLAGS)
    assert last.code == 0 and "Re-attached" in last.err
    assert Counter(lab.ledger()) == Counter(map(str, range(50)))
    members = lab.state()["tasks"][1:]
    assert [one["result"].split()[1] for one in members] == [str(n) for n in range(50)]
    assert len({one["result"].split()[-1] for one in members}) == 50
    assert {one["attempts"] for one in members} == {1}


def test_a_job_that_is_submitted_twice_around_a_crash_runs_once(lab, slurm):
    blocker = occupy(slurm)
    real = shutil.which("sbatch")
    lab.program("sbatch", f'{real} "$@"; [ -e once ] || {{ touch once; kill -9 $PPID; }}')
    lab.plan({"id": "t", "run": "echo ran >> ledger; echo the result"})
    assert lab.cli(*FLAGS).code == -signal.SIGKILL
    running = lab.start(*FLAGS)
    until(lambda: len(slurm.jobs("pending")) == 2)
    slurm("scancel", blocker)
    assert running.finish().code == 0
    until(lambda: not slurm.jobs("pending,running"))
    assert lab.ledger() == ["ran"] and result_of(lab) == "the result"


def test_resources_reach_slurm_and_provider_keys_do_not(lab, slurm, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up-0123456789")
    resources = {"queue": "short", "account": "chem", "cpus": 3, "memory": "500M", "time": "2h"}
    resources["options"] = {"comment": "screening"}
    run = 'scontrol show job $SLURM_JOB_ID | tr -s " \n" " "; echo "key=[$OPENAI_API_KEY]"'
    lab.plan(
        {"id": "t", "run": run, "executor": "slurm", "resources": resources},
        {"id": "plain", "run": run, "executor": "slurm"},
        {"id": "here", "run": 'echo "[$SLURM_JOB_ID]"'},
    )
    assert lab.cli(*FLAGS[:4]).code == 0
    asked = {"Partition=short", "Account=chem", "CPUs/Task=3", "TimeLimit=02:00:00"}
    asked |= {"MinMemoryNode=500M", "Comment=screening", "JobName=stayer-1", "key=[]"}
    assert asked <= set(result_of(lab).split())
    assert "TimeLimit=UNLIMITED" in result_of(lab, "plain")
    assert result_of(lab, "here") == "[]"


def test_a_folder_whose_name_needs_quotes_and_a_command_full_of_them(lab, slurm):
    lab.write("my 'runs' $HOME/plan.json", lab.plan({"run": """echo "a'b" '$c'"""}).read_bytes())
    ran = lab.cli(*FLAGS, "--json", cwd=lab.root / "my 'runs' $HOME")
    assert ran.json["result"] == "a'b $c"


def test_the_timeout_leaves_out_time_in_the_queue(lab, slurm):
    blocker = occupy(slurm)
    lab.plan(
        {"id": "t", "run": "echo in time", "timeout": 2},
        {"id": "slow", "run": "sleep 600", "timeout": 2},
    )
    running = lab.start(*FLAGS)
    until(lambda: slurm.jobs("pending") and slurm("squeue", "-hj", blocker, "-o%M") >= "0:05")
    slurm("scancel", blocker)
    assert running.finish().code == 1
    assert result_of(lab) == "in time" and result_of(lab, "slow") == "timed out after 2 s"


@pytest.mark.parametrize("how", ["was cancelled", "was preempted", "ran out of time"])
def test_a_job_that_slurm_ends_is_reported_as_such_and_retried(lab, slurm, how):
    lab.plan({"id": "t", "run": f"trap 'exit 0' TERM; {HELD}", "retries": 1})
    running = lab.start(*FLAGS)
    until(lab.ledger)
    [job] = slurm.jobs()
    if how == "was cancelled":
        slurm("scancel", job)
    elif how == "was preempted":
        urgent = occupy(slurm, "urgent")
        until(lambda: urgent in slurm.jobs("running"))
        slurm("scancel", urgent)
    else:
        slurm("scontrol", "update", f"JobId={job}", "EndTime=now+1")
    until(lambda: len(lab.ledger()) == 2, 90)
    lab.release()
    ran = running.finish()
    assert ran.code == 0 and f"The slurm job {how}" in ran.err
    assert lab.state()["tasks"][0]["attempts"] == 2


def test_a_job_cancelled_in_the_queue_while_no_runner_is_there(lab, slurm):
    occupy(slurm)
    lab.plan({"id": "t", "run": HELD})
    assert lab.cli(*FLAGS, "--no-wait").code == 75
    slurm("scancel", *slurm.jobs("pending"))
    assert lab.cli(*FLAGS).code == 1
    assert result_of(lab) == "The slurm job was cancelled" and not lab.ledger()


def test_a_job_that_slurm_refuses_fails_with_its_words(lab, slurm):
    lab.plan({"id": "t", "run": "true", "resources": {"queue": "nowhere"}})
    assert lab.cli(*FLAGS).code == 1
    assert "was refused" in result_of(lab) and "invalid partition" in result_of(lab)


@pytest.mark.parametrize("runner", ["running", "stopped"])
def test_stop_cancels_running_and_queued_jobs(lab, slurm, runner):
    lab.plan({"id": "s", "foreach": [1, 2, 3], "run": HELD, "resources": {"cpus": 8}})
    running = lab.start(*FLAGS, "--parallel", "3")
    until(lambda: lab.ledger() and len(slurm.jobs("pending")) == 2)
    if runner == "stopped":
        assert "3 commands keep running" in running.signal(signal.SIGTERM).finish().err
        assert lab.cli("--delete", "a", "--yes").code == 75
    assert lab.cli("--stop", "a").code == 0
    until(lambda: not slurm.jobs("pending,running,completing"))
    running.finish()
    assert lab.ledger() == ["started"]
    lab.release()
    assert lab.cli("--resume").code == 0 and len(lab.ledger()) == 4


def test_a_copy_never_cancels_a_job_by_its_id_and_asks_before_it_runs_it_again(lab, slurm):
    lab.plan({"id": "t", "run": HELD})
    mirror, there = ("--mirror", lab.scratch / "mirror"), ("--dir", "elsewhere")
    first = lab.cli(*FLAGS, *mirror, "--no-wait")
    assert first.code == 75 and "psij" not in first.err
    [job] = slurm.jobs("running")
    assert f"Cluster jobs running: {job}" in lab.cli("--show").out
    asked = lab.cli("--resume", *mirror, *there)
    assert asked.code == 3 and f"slurm job {job} of another copy" in asked.err
    (lab.root / "copied").mkdir()
    shutil.copy(lab.dir / "a.json", "copied")
    assert lab.cli("--stop", "a", "--dir", "copied").code == 0
    assert slurm.jobs() == slurm.jobs("running") == [job]
    assert "Ended 1 command" in lab.cli("--stop", "a").err


def test_all_jobs_are_polled_in_one_query(lab, slurm):
    queries, real = lab.root / "queries", shutil.which("squeue")
    lab.program("squeue", f'date +%s.%N >> {queries}; exec {real} "$@"')
    lab.plan({"id": "s", "foreach": list(range(16)), "run": "sleep 3"})
    assert lab.cli(*FLAGS, "--parallel", "16").code == 0
    times = [float(line) for line in queries.read_text().split()]
    assert len(times) > 1 and all(b - a >= 2 for a, b in pairwise(times))


def test_a_scheduler_that_does_not_answer_pauses_the_run_and_fails_nothing(lab, slurm, monkeypatch):
    monkeypatch.setenv("STAYER_RETRY_SECONDS", "2")
    lab.plan({"id": "t", "run": HELD}, {"id": "next", "run": "echo next >> ledger"})
    running = lab.start(*FLAGS, "--json")
    until(lab.ledger)
    slurm.stop_controller()
    polling = running.finish()
    lab.release()
    until(lambda: list(lab.dir.glob("a/jobs/*/exit.json")))
    submitting = lab.cli(*FLAGS, "--json")
    for paused in (polling, submitting):
        assert (paused.code, paused.json["reason"]) == (75, "scheduler")
    assert [task["status"] for task in lab.state()["tasks"]] == ["completed", "in_progress"]
    slurm.start_controller()
    monkeypatch.delenv("STAYER_RETRY_SECONDS")
    assert lab.cli(*FLAGS).code == 0 and lab.ledger() == ["started", "next"]


def test_a_models_command_is_a_job_and_its_check_is_not(lab, slurm, server):
    server.will(call("run_command", command="echo job $SLURM_JOB_ID"), done())
    flags = lab.one_task(check='test -z "$SLURM_JOB_ID"')
    assert lab.cli(*flags, "--yes", "--executor", "slurm").code == 0
    assert f"job {slurm.jobs()[0]}" in server.requests[-1].last


def test_the_cron_line_drives_a_sweep_to_its_end(lab, slurm):
    line = (ROOT / "examples/cluster/crontab").read_text().splitlines()[-1].split(maxsplit=5)[-1]
    folder = lab.scratch / "screening"
    (folder / ".venv/bin").mkdir(parents=True)
    (folder / ".venv/bin/stayer").symlink_to(lab.program("stayer", f'exec {" ".join(MAIN)} "$@"'))
    (folder / "plan.yaml").write_bytes(lab.plan({"foreach": [1, 2, 3], "run": HELD}).read_bytes())
    assert os.waitstatus_to_exitcode(os.system(line)) == 75
    assert len(slurm.jobs("running")) == 3
    (folder / "go").touch()
    until(lambda: not slurm.jobs("running"))
    assert os.system(line) == 0 and (folder / "ledger").read_text() == "started\n" * 3


@pytest.mark.parametrize("how", ["requeued", "warned of its time limit", "preempted"])
def test_the_runner_as_a_job_carries_on_mid_task(lab, slurm, server, how):
    lab.program("stayer", f'exec {" ".join(MAIN)} "$@"')
    server.will(call("mark", text="before"), call("run_command", command=HELD))
    server.will(call("mark", text="after"), done("carried on"))
    script = ROOT / "examples/cluster/stayer.sbatch"
    submit = ("sbatch", "--parsable", script, *lab.one_task(), "--yes", "--executor", "slurm")
    job = slurm(*submit)
    until(lambda: len(lab.ledger()) == 2)
    if how == "requeued":
        slurm("scontrol", "requeue", job)
    elif how == "preempted":  # seven of eight cores, so that one job of the two must go
        slurm("scontrol", "update", f"JobId={int(job) + 1}", "Priority=4294967000")
        urgent = slurm("sbatch", "--parsable", "-c7", "-purgent", "--wrap=true")
        until(lambda: urgent in slurm.jobs("completed"))
    else:
        slurm("scancel", "--batch", "--signal=USR1", job)
    output = lab.root / f"slurm-{job}.out"
    until(lambda: "Re-attached" in output.read_text(), 90)
    lab.release()
    until(lambda: job in slurm.jobs("completed"))
    assert "Restarts=1" in slurm("scontrol", "show", "job", job)
    again = slurm(*submit)
    until(lambda: again in slurm.jobs("completed"))
    assert lab.ledger() == ["before", "started", "after"] and len(server.requests) == 4
    assert result_of(lab) == "carried on"
