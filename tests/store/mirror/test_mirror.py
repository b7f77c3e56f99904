"""A mirror in a folder and in a real S3 server. Each --dir stands for a machine."""

import json
import os
import shutil
import signal
import socket
from pathlib import Path

import pytest
from internals import Bucket, UnreachableError
from lab import HELD, until
from scripted import Stall, call, done

from agent import Agent

pytestmark = pytest.mark.slow

ELSEWHERE = ("--dir", "elsewhere")


@pytest.fixture
def folder(lab):
    return lab.scratch / "mirror"


@pytest.fixture(params=["folder", "s3"])
def mirror(request, folder, monkeypatch):
    monkeypatch.setenv("STAYER_LEASE_SECONDS", "3")
    if request.param == "s3":
        request.getfixturevalue("s3")
    return "--mirror", "s3://lab/my agents" if request.param == "s3" else str(folder)


def listed(mirror):
    found = Agent.list("nowhere", mirror[1])
    return found and found[0]


def manifest(folder):
    [path] = folder.glob("a/manifests/*")
    return path


def test_an_empty_machine_lists_and_resumes_with_the_whole_history(lab, server, folder):
    server.will(call("run_command", command="seq 100000"), call("mark", text="1"))
    assert lab.run_task(mirror=folder, yes=True, max_steps=2).reason == "budget"
    history, outputs = list(Agent(resume="a").transcript("t")), lab.dir.glob("a/jobs/*/output.txt")
    outputs = {path: path.read_bytes() for path in outputs}
    shutil.rmtree(lab.dir)
    [one] = lab.cli("--list", "--json", "--mirror", folder).json
    assert (one["id"], one["status"], one["reason"]) == ("a", "paused", "budget")
    server.will(done())
    ran = lab.cli("--resume", "--mirror", folder, "--max-steps", "9")
    assert ran.code == 0 and "Restored a from the mirror" in ran.err and lab.ledger() == ["1"]
    assert list(Agent(resume="a").transcript("t"))[: len(history)] == history
    assert outputs and outputs.items() <= lab.stored().items()
    assert Agent.health()[0].faults == ()


def test_the_checkpoints_folder_is_deleted_mid_run(lab, mirror):
    lab.plan(*({"id": f"t{n}", "run": f"echo {n} >> ledger"} for n in range(3)), {"run": HELD})
    command = ("--id", "a", "--plan", "plan.json", *mirror)
    running = lab.start(*command)
    until(lambda: "started" in lab.ledger() and getattr(listed(mirror), "tasks_done", 0) == 3)
    shutil.rmtree(lab.dir)
    assert running.finish().code == 75
    asked = lab.cli(*command)
    assert asked.code == 3 and "Restored a from the mirror" in asked.err
    assert lab.cli("--approve", "a").code == 0
    asked = lab.cli(*command)
    assert asked.code == 3 and "cut off" in asked.err and lab.cli("--approve", "a").code == 0
    resumed = lab.start(*command)
    until(lambda: len(lab.ledger()) == 5)
    lab.release()
    assert resumed.finish().code == 0
    assert lab.ledger() == ["0", "1", "2", "started", "started"]


def test_after_an_unclean_loss_it_says_from_when_and_asks(lab, server, mirror):
    server.will(call("mark", text="1"), Stall())
    running = lab.start(*lab.one_task(), *mirror)
    until(lambda: len(server.requests) == 2 and listed(mirror))
    seen = Agent(resume="a").show()["updated_at"]
    until(lambda: listed(mirror).updated_at.isoformat()[:23] == str(seen)[:23].replace(" ", "T"))
    running.signal(signal.SIGKILL).finish()
    shutil.rmtree(lab.dir)
    assert listed(mirror).status == "crashed"
    asked = lab.cli("--resume", *mirror)
    assert asked.code == 3 and "UTC; work after that may have gone unrecorded" in asked.err
    assert "outcome unknown" in asked.err and len(server.requests) == 2
    server.will(done())
    assert lab.cli("--approve", "a").code == 0 and lab.cli("--resume").code == 0
    assert lab.ledger() == ["1"] and listed(mirror).status == "completed"


def test_an_owner_that_is_lost_before_its_first_upload_is_not_overlooked(lab, server, folder):
    assert lab.run_task(mirror=folder, task={"run": "false"}).status == "failed"
    latest = json.loads(manifest(folder).read_text())
    owner = {"token": "t", "host": "other", "pid": 1, "seconds": 0.1, "dir": "/elsewhere"}
    manifest(folder).write_text(json.dumps(latest | {"owner": owner}))  # all that a claim writes
    outcome = lab.resume()
    assert outcome.reason == "approval" and "may have gone unrecorded" in lab.said()


def test_a_kill_that_leaves_the_local_copy_asks_nothing(lab, server, mirror):
    server.will(Stall(), done())
    running = lab.start(*lab.one_task(), *mirror)
    until(lambda: server.requests and listed(mirror))
    running.signal(signal.SIGKILL).finish()
    resumed = lab.cli("--resume")
    assert resumed.code == 0 and "Restored" not in resumed.err


def test_of_several_machines_one_owns_the_agent(lab, server, mirror):
    server.will(call("mark", text="1"), call("mark_and_block", text="2"), done())
    assert lab.cli(*lab.one_task(), *mirror, "--max-steps", "1").code == 3
    four = [lab.start("--resume", *mirror, "--max-steps", "9", "--dir", f"m{n}") for n in range(4)]
    until(lambda: sum(one.poll() is None for one in four) == 1 and len(lab.ledger()) == 2)
    assert lab.cli("--resume", "--max-steps", "9").code == 75
    lab.release()
    assert sorted(one.finish().code for one in four) == [0, 75, 75, 75]
    assert lab.ledger() == ["1", "2"]
    behind = lab.cli("--resume")
    assert behind.code == 0 and "It had gone on elsewhere" in behind.err
    assert len(server.requests) == 3 and list(lab.dir.glob("a/damaged/*-replaced/a.json"))


def test_two_machines_that_start_one_id_at_once_run_it_once(lab, mirror):
    lab.plan({"run": HELD})
    two = [lab.start("--id", "a", "--plan", "plan.json", *mirror, "--dir", name) for name in "xy"]
    until(lambda: lab.ledger() and any(one.poll() is not None for one in two))
    lab.release()
    assert sorted(one.finish().code for one in two) == [0, 75]
    for name in "xy":
        assert lab.cli("--id", "a", "--plan", "plan.json", *mirror, "--dir", name).code == 0
    assert lab.ledger() == ["started"]


def test_an_owner_that_was_suspended_stops_when_it_wakes(lab, server, mirror):
    server.will(call("mark_and_block", text="1") + call("mark", text="late"))
    sleeper = lab.start(*lab.one_task(), *mirror)
    until(lambda: lab.ledger() and listed(mirror))
    sleeper.signal(signal.SIGSTOP)
    assert lab.cli("--resume", *mirror, *ELSEWHERE).code == 3
    assert lab.cli("--deny", "a", *ELSEWHERE).code == 0
    assert lab.cli("--resume", *ELSEWHERE).code == 1  # a denied task has failed
    lab.release()
    woken = sleeper.signal(signal.SIGCONT).finish()
    assert woken.code == 75 and lab.ledger() == ["1"] and listed(mirror).status == "failed"


def test_an_outage_warns_and_catches_up(lab, s3):
    mirror = ("--mirror", "s3://lab")
    waits = "while [ ! -e {} ]; do sleep 0.02; done".format
    lab.plan({"run": waits("down")}, {"run": "echo worked on >> ledger"}, {"run": waits("go")})
    running = lab.start("--id", "a", "--plan", "plan.json", *mirror)
    until(lambda: listed(mirror))
    s3.daemons["weed"].terminate()
    s3.daemons["weed"].wait()
    lab.write("down", "")
    until(lambda: lab.ledger() and "is not being updated" in running.err)
    unknown = lab.cli("--id", "a", "--plan", "plan.json", *mirror, *ELSEWHERE, "--json")
    assert (unknown.code, unknown.json["reason"]) == (75, "mirror")
    s3.boot()
    until(lambda: "has caught up" in running.err)
    assert listed(mirror).tasks_done == 2
    lab.release()
    assert running.finish().code == 0 and listed(mirror).status == "completed"


def test_a_run_that_ends_in_an_outage_completes_and_is_uploaded_later(lab, s3, monkeypatch):
    lab.plan({"run": "true"})
    with socket.socket() as deaf, monkeypatch.context() as outage:
        deaf.bind(("127.0.0.1", 0))
        outage.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        ran = lab.cli("--plan", "plan.json", "--mirror", "s3://lab")
    assert ran.code == 0 and "is behind" in ran.err
    monkeypatch.setenv("STAYER_TRUST", "1")
    for name, value in s3.variables.items():
        monkeypatch.delenv(name)
        with Path(".env").open("a") as file:
            file.write(f"{name}={value}\n")
    assert lab.cli("--resume").code == 0
    assert listed(("--mirror", "s3://lab")).status == "completed"
    assert all(b"made-up-secret-key" not in data for data in lab.stored().values())


def test_an_upload_that_breaks_off_at_any_write_is_never_taken_for_whole(lab, folder, monkeypatch):
    monkeypatch.setenv("STAYER_LEASE_SECONDS", "1")
    lab.plan({"id": "one", "run": "seq 50000"}, {"id": "two", "run": "echo 2"})
    assert lab.run(id="a", plan="plan.json", mirror=folder, max_jobs=1).reason == "budget"
    for name in (lab.dir, folder):
        shutil.copytree(name, f"{name}.before")
    found, writes = set(), []

    def breaking(method):
        def write(*args):
            writes.append(args)
            if len(writes) > most:
                raise UnreachableError("cut off")
            return method(*args)

        return write

    for most in range(100):
        with monkeypatch.context() as outage:
            for name in ("put", "create", "delete"):
                outage.setattr(Bucket, name, breaking(getattr(Bucket, name)))
            assert lab.resume(max_jobs=2).status == "completed"
        shutil.rmtree(lab.dir)
        outcome = lab.resume(mirror=folder)
        assert not Agent.health()[0].faults
        found.add((outcome.reason, *(task["status"] for task in outcome.tasks)))
        if len(writes) <= most:
            break
        writes.clear()
        for name in (lab.dir, folder):
            shutil.rmtree(name)
            shutil.copytree(f"{name}.before", name)
    assert found == {
        ("budget", "completed", "pending"),
        ("approval", "completed", "pending"),
        ("done", "completed", "completed"),
    }


@pytest.mark.parametrize("damage", ["a blob is missing", "a blob is cut", "the manifest is cut"])
def test_a_damaged_mirror_is_refused_and_a_local_copy_is_not_harmed(lab, folder, damage):
    lab.plan({"run": "echo ran >> ledger"})
    lab.run(id="a", plan="plan.json", mirror=folder)
    path = manifest(folder) if "manifest" in damage else min(folder.glob("a/blobs/*"))
    path.unlink() if "missing" in damage else path.write_bytes(path.read_bytes()[:40])
    refused = lab.cli("--id", "a", "--plan", "plan.json", "--mirror", folder, *ELSEWHERE)
    assert refused.code == 2 and "The mirror of a is damaged" in refused.err
    assert lab.resume().status == "completed" and lab.ledger() == ["ran"]


def test_only_what_is_new_is_uploaded(lab, server, folder):
    server.rule = call("run_command", command="head -c 200000 /dev/urandom | base64")
    lab.run_task(mirror=folder, yes=True, max_steps=3)
    before = {path: path.stat().st_ino for path in folder.rglob("*") if path.is_file()}
    lab.resume(max_steps=4)
    gone = [path for path in before if not path.exists() or path.stat().st_ino != before[path]]
    assert sorted(path.parent.name for path in gone) == ["blobs", "manifests"]  # the checkpoint's
    assert len(before) > 6


def test_another_agent_of_the_same_id_is_never_overwritten(lab, folder):
    lab.plan({"run": "true"})
    lab.run(id="a", plan="plan.json", mirror=folder, dir="elsewhere")
    lab.run(id="a", plan="plan.json")
    before = manifest(folder).read_bytes()
    refused = lab.cli("--resume", "--mirror", folder)
    assert refused.code == 2 and "another agent named a" in refused.err
    assert manifest(folder).read_bytes() == before


def test_a_newer_mirror_is_refused(lab, folder):
    lab.plan({"run": "true"})
    lab.run(id="a", plan="plan.json", mirror=folder)
    newer = json.loads(manifest(folder).read_text()) | {"format_version": 99}
    manifest(folder).write_text(json.dumps(newer))
    refused = lab.cli("--resume", "a", "--mirror", folder, *ELSEWHERE)
    assert refused.code == 2 and "99" in refused.err


def test_a_fork_is_mirrored_as_an_agent_of_its_own_and_off_ends_mirroring(lab, folder):
    lab.plan({"id": "t", "run": "true"})
    lab.run(id="a", plan="plan.json", mirror=folder)
    Agent(resume="a").fork("t", id="b")
    Agent(resume="a").fork("t", id="c")
    assert lab.run(resume="b").status == lab.run(resume="c", mirror="off").status == "completed"
    assert sorted(one.id for one in Agent.list("nowhere", folder)) == ["a", "b"]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("ftp://127.0.0.1/x", "--mirror takes s3://"),
        ("s3://key:secret@bucket", "not in the URL"),
        ("checkpoints/inside", "cannot be inside"),
        ("plan.json", "Cannot use the mirror"),
    ],
)
def test_a_bad_mirror_exits_2(lab, url, cause):
    refused = lab.cli("--plan", lab.plan({"run": HELD}), "--mirror", url)
    assert refused.code == 2 and cause in refused.err and not lab.stored()


@pytest.mark.parametrize(
    ("flags", "module", "extra"),
    [(("--mirror", "copy"), "obstore", "mirror"), (("--executor", "slurm"), "psij", "cluster")],
)
def test_a_missing_extra_exits_2_with_the_install_command(lab, monkeypatch, flags, module, extra):
    site = lab.write("site/sitecustomize.py", f"import sys; sys.modules['{module}'] = None")
    monkeypatch.setenv("PYTHONPATH", str(site.parent))
    refused = lab.cli("--plan", lab.plan({"run": HELD}), *flags)
    assert refused.code == 2 and "pip install" in refused.err and f"[{extra}]" in refused.err
    assert not lab.stored()


def test_a_redo_starts_from_the_mirror_and_reaches_it(lab, folder):
    lab.plan({"id": "t", "run": "echo t >> ledger"}, {"id": "u", "run": "echo u >> ledger"})
    assert lab.run(id="a", plan="plan.json", mirror=folder, max_jobs=1).reason == "budget"
    assert lab.resume(mirror=folder, dir="elsewhere", max_jobs=9).status == "completed"
    redone = lab.cli("--redo", "a", "u")
    assert "It had gone on elsewhere" in redone.err and "Reset 1 task" in redone.out
    assert lab.resume(dir="elsewhere").status == "completed" and lab.ledger() == ["t", "u", "u"]


def test_a_remembered_folder_that_is_gone_only_warns_and_is_not_made(lab, folder):
    lab.plan({"run": "true"}, {"run": "echo 2"})
    lab.run(id="a", plan="plan.json", mirror=folder, max_jobs=1)
    shutil.rmtree(folder)
    assert lab.resume(max_jobs=2).status == "completed"
    assert "there is no such folder" in lab.said() and not folder.exists()
    lab.resume(mirror=folder)
    assert lab.resume(mirror=folder, dir="elsewhere").status == "completed"


def test_a_mirror_that_is_emptied_mid_run_is_sent_again(lab, mirror):
    lab.plan({"run": "echo first"}, {"run": HELD})
    running = lab.start("--id", "a", "--plan", "plan.json", *mirror)
    until(lambda: lab.ledger() and getattr(listed(mirror), "tasks_done", 0))
    running.signal(signal.SIGSTOP)
    bucket = Bucket(mirror[1], os.environ)
    bucket.delete(f"a/{key}" for key in bucket.keys("a"))
    running.signal(signal.SIGCONT)
    until(lambda: "has caught up" in running.err)
    lab.release()
    assert running.finish().code == 0
    assert lab.cli("--resume", *mirror, *ELSEWHERE).code == 0
    assert not Agent.health("elsewhere")[0].faults


def test_a_wrong_bucket_or_key_exits_2_unless_there_is_a_local_copy(lab, s3, monkeypatch):
    plan = ("--plan", lab.plan({"run": "true"}))
    for flags in (plan, (*plan, "--id", "a"), ("--list",), ("--resume",)):
        refused = lab.cli(*flags, "--mirror", "s3://no-such-bucket")
        assert refused.code == 2 and "says NoSuchBucket;" in refused.err and not lab.stored()
    assert lab.cli(*plan, "--id", "a", "--mirror", "s3://lab").code == 0
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-made-up-key")
    refused = lab.cli("--resume", "--mirror", "s3://lab", *ELSEWHERE)
    assert refused.code == 2 and "says SignatureDoesNotMatch;" in refused.err
    resumed = lab.cli("--resume", "--mirror", "s3://lab")
    assert resumed.code == 0 and "Warning: the mirror" in resumed.err


def test_in_an_outage_another_local_agent_does_not_stand_in(lab, monkeypatch):
    lab.run(id="unrelated", plan=lab.plan({"run": "true"}))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "made-up")
        for which in (True, "far"):
            assert lab.run(resume=which, mirror="s3://lab").reason == "mirror"


def test_a_manifest_that_is_listed_and_never_there_is_an_outage(lab, folder, monkeypatch):
    lab.run(id="a", plan=lab.plan({"run": "true"}), mirror=folder)
    monkeypatch.setattr(Bucket, "get", lambda *_: None)
    assert lab.run(resume="a", mirror=folder, dir="elsewhere").reason == "mirror"


def test_an_agent_is_private_in_a_shared_folder(lab, folder):
    folder.mkdir(0o777)
    lab.run(id="a", plan=lab.plan({"run": "true"}), mirror=folder)
    assert (folder / "a").stat().st_mode & 0o777 == 0o700


def test_stopping_a_crashed_agent_reaches_its_mirror(lab, server, mirror):
    server.rule = Stall()
    running = lab.start(*lab.one_task(), *mirror)
    until(lambda: server.requests and listed(mirror))
    running.signal(signal.SIGKILL).wait()
    assert lab.cli("--stop", "a").code == 0
    assert (listed(mirror).status, listed(mirror).reason) == ("interrupted", "stopped")
