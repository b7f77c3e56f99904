"""A collected command is one file, which still claims its job and gives its output."""

import asyncio
import json
import os
import shutil
import subprocess
import threading
import zlib
from contextlib import suppress
from dataclasses import replace
from itertools import count

import internals
import psutil
import pytest
from faulty_disk import FULL, KILL, POWER_CUT, TORN, Died, FaultyDisk
from internals import SUPERVISOR, Disk, Job, JobRunner, Redactor
from lab import HELD, until
from scripted import call, done

OURS = os.urandom(8).hex()  # a cancel kills by the name, also in other tests that run at the time
JOB = Job(name=f"1-{OURS}", command="echo ran >> ledger; echo out")


def collect(lab, job=JOB, disk=None):
    """In a run of its own, which has no record of any earlier one."""

    async def run():
        runner = JobRunner(lab.dir / "a", lab.root, None, disk or Disk(), Redactor(), 1, print)
        try:
            await asyncio.gather(runner.start(job), runner.start(job))
            exit = await runner.wait(job)
            return exit.ended, await runner.output(job, exit, 1000)
        finally:
            await runner.close()

    return asyncio.run(run())


def left(lab):
    return sorted(path.name for path in lab.dir.glob("a/jobs/**/*"))


def test_a_short_command_leaves_one_small_file_that_is_deleted_with_the_agent(lab):
    assert lab.run(id="a", plan=lab.plan({"run": "echo one line"})).result == "one line"
    [file] = lab.dir.glob("a/jobs/*")
    assert file.is_file() and file.stat().st_size < 4096
    assert lab.cli("--delete", "a", "--yes").code == 0 and not (lab.dir / "a").exists()


@pytest.mark.parametrize("lines", [10_000, 100_000], ids=["packed", "too large to pack"])
@pytest.mark.parametrize("where", ["here", "in a fork", "after a restore"])
def test_the_rest_of_the_output_can_be_read(lab, server, where, lines):
    mirror, name = lab.scratch / "mirror", "a"
    server.will(call("run_command", command=f"seq {lines}"))
    lab.run_task(yes=True, max_steps=1, mirror=mirror)
    [job] = lab.dir.glob("a/jobs/*")
    assert job.is_file() == (lines == 10_000)
    path = f"stayer:jobs/{job.stem}/output.txt"
    assert path in str(lab.state()["transcript"])
    if where == "in a fork":
        name, path = "b", f"stayer:outputs/{job.stem.replace('-', '_')}.txt"
        assert lab.cli("--fork", "a", "--id", "b").code == 0
    if where != "here":
        shutil.rmtree(lab.dir / "a" if name == "b" else lab.dir)
    server.will(call("read_file", path=path, offset=18), done())
    assert lab.run(resume=name, mirror=mirror, max_steps=9).exit_code == 0
    assert server.requests[-1].results[-1].startswith("10\n11\n12\n")


def test_a_packed_job_is_found_again_and_a_late_supervisor_runs_nothing(lab):
    assert collect(lab) == collect(lab) == ("exited", "out\n")
    order = {"folder": str(lab.dir / "a/jobs" / JOB.name), "workspace": str(lab.root)}
    order |= replace(JOB, executor="slurm").model_dump() | {"secret_names": []}
    subprocess.run([*SUPERVISOR, lab.write("order.json", json.dumps(order))], check=True)
    assert lab.ledger() == ["ran"] and left(lab) == [f"{JOB.name}.done"]


@pytest.mark.parametrize("how", [KILL, TORN, POWER_CUT, FULL])
def test_a_fault_at_any_step_of_packing_loses_nothing(lab, how):
    for n in count():
        shutil.rmtree(lab.dir, ignore_errors=True)
        (lab.dir / "a/jobs").mkdir(parents=True)
        disk = FaultyDisk((how, n), (POWER_CUT, 0))
        with suppress(Died):
            assert collect(lab, disk=disk) == ("exited", "out\n")
        if not disk.struck:
            break
        disk.restart()
        with suppress(Died):
            collect(lab, disk=disk)
        disk.restart()
        assert collect(lab, disk=disk) == ("exited", "out\n") and len(lab.ledger()) == n + 1
        assert not (lab.dir / "a/jobs" / JOB.name).exists()
    assert n > 4


@pytest.mark.parametrize(("part", "ended"), [(b"ended", "lost"), (b"\nout", "exited")])
def test_a_damaged_packed_job_is_reported_and_not_run_again(lab, part, ended):
    collect(lab)
    [file] = lab.dir.glob("a/jobs/*")
    file.write_bytes(file.read_bytes().replace(part, part.upper()))
    found, output = collect(lab)
    assert found == ended and lab.ledger() == ["ran"]
    assert ended == "lost" or "missing or damaged" in output


@pytest.mark.parametrize("command", ["seq 9999", "kill -9 $PPID"])
def test_nothing_blocks_the_event_loop(lab, monkeypatch, command):
    seen = {}

    def watch(owner, name):
        def watched(*args, **options):
            seen.setdefault(name, set()).add(threading.current_thread())
            return original(*args, **options)

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, watched)

    for place in ((os, "fsync"), (psutil, "process_iter"), (zlib, "crc32")):
        watch(*place)
    for name in ("__init__", "wait"):
        watch(subprocess.Popen, name)
    collect(lab, replace(JOB, command=command))
    assert seen.keys() >= {"fsync", "wait", "crc32" if "seq" in command else "process_iter"}
    assert [name for name in seen if threading.current_thread() in seen[name]] == []


def fork_servers():
    with suppress(psutil.Error):
        return [one for one in psutil.Process().children() if "--fork-server" in one.cmdline()]
    return fork_servers()


def test_agents_share_a_fork_server_that_ends_when_it_is_idle(lab, monkeypatch):
    async def run():
        folders = [lab.dir / name for name in "abc"]
        runners = [JobRunner(one, lab.root, None, Disk(), Redactor(), 1, print) for one in folders]
        before, job = psutil.Process().num_fds(), replace(JOB, command=HELD)
        await asyncio.gather(*(runner.start(job) for runner in runners))
        [server] = fork_servers()
        await asyncio.to_thread(until, lambda: not server.is_running())
        assert psutil.Process().num_fds() <= before
        lab.release()
        for runner in runners:
            assert (await runner.wait(job)).succeeded
            await runner.start(other := replace(JOB, name=f"2-{OURS}"))
            assert (await runner.wait(other)).succeeded
            await runner.close()
        assert not fork_servers()

    monkeypatch.setattr(internals.jobs_local, "IDLE_SECONDS", 1)
    asyncio.run(run())


def test_a_fork_server_that_was_killed_is_replaced(lab):
    kill = "kill -9 $(ps -o ppid= -p $PPID)"  # the parent of the command's supervisor
    slowly = f"{kill}; sleep 0.2"  # so that its supervisor is not kept for the next
    assert lab.run(plan=lab.plan({"run": slowly}, {"run": "echo last"})).result == "last"


def in_turn(lab, monkeypatch, *commands, between=lambda output: None):
    """Run commands that all count as short, and return what each printed."""

    async def run():
        runner, outputs = JobRunner(lab.dir / "a", lab.root, None, Disk(), Redactor(), 1, print), []
        for number, command in enumerate(commands):
            await runner.start(job := Job(name=f"{number}-{OURS}", command=command))
            outputs.append(await runner.output(job, await runner.wait(job), 1000))
            between(outputs[-1])
        await runner.close()
        return outputs

    monkeypatch.setattr(internals.jobs_local, "SHORT_COMMAND", 30)
    monkeypatch.setattr(internals.jobs_local, "IDLE_SECONDS", 30)
    return asyncio.run(run())


def has_ended(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_short_commands_share_a_supervisor_that_ends_with_the_run(lab, monkeypatch):
    files = []

    def count_files(pid):
        files.append(psutil.Process(int(pid)).num_fds())

    [pid] = set(in_turn(lab, monkeypatch, *["echo $PPID"] * 5, between=count_files))
    assert len(set(files)) == 1
    until(lambda: has_ended(int(pid)))


def test_a_supervisor_whose_command_left_a_process_takes_no_other(lab, monkeypatch):
    leaves = f"echo $PPID; ({HELD}) > /dev/null 2>&1 &"
    first, second = in_turn(lab, monkeypatch, leaves, "echo $PPID")
    lab.release()
    assert "It left" in first and int(second) != int(first.split()[0])


def test_a_process_that_keeps_forking_is_not_blamed_on_the_next_command(lab, monkeypatch):
    forks = "( ( ( ( sleep 0.8 & ) & ) & ) & ) > /dev/null 2>&1 &"
    results = in_turn(lab, monkeypatch, *[forks, "echo next"] * 3)
    assert [one.strip() for one in results[1::2]] == ["next"] * 3


def test_a_spare_supervisor_that_was_ended_is_replaced(lab, monkeypatch):
    def end(pid):
        psutil.Process(int(pid)).terminate()
        until(lambda: has_ended(int(pid)))

    assert len(set(in_turn(lab, monkeypatch, "echo $PPID", "echo $PPID", between=end))) == 2
