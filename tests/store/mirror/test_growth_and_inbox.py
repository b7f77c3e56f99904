"""The manifest does not grow with the history, and unread messages outlive the machine."""

import gzip
import json
import os
import shutil
import signal
from pathlib import Path

import internals
import pytest
from internals import Bucket, UnreachableError
from lab import ROOT, until
from scripted import Stall, call, done

from agent import Agent

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(lab):
    return lab.scratch / "mirror"


@pytest.fixture(params=["folder", "s3"])
def url(request, folder):
    if request.param == "s3":
        request.getfixturevalue("s3")
    return "s3://lab" if request.param == "s3" else str(folder)


def manifest(folder):
    [path] = folder.glob("*/manifests/*")
    return json.loads(path.read_text())


def messages(folder):
    return list(folder.glob("a/inbox/*/*"))


def unreachable(*args):
    raise UnreachableError("cut off")


def test_the_manifest_is_bounded_and_the_whole_history_is_restored(lab, folder, monkeypatch):
    monkeypatch.setattr(internals.mirror, "INDEX_BLOBS", 3)
    plan, indexes = lab.plan(*({"run": f"echo {n}"} for n in range(12))), set()
    for most in range(1, 13):  # each run starts a segment
        lab.run(id="a", plan=plan, mirror=folder, max_jobs=most)
        assert len(manifest(folder)["segments"]) <= 3
        indexes.add(manifest(folder)["older"])
    assert len(indexes - {None}) >= 3
    assert Agent(resume="a", dir="elsewhere", mirror=folder).run().status == "completed"
    assert segments(Path("elsewhere/a")).items() >= segments(lab.dir / "a").items()
    assert Agent.health("elsewhere")[0].faults == ()
    next(folder.glob(f"a/blobs/{min(indexes - {None})}")).unlink()
    refused = lab.cli("--resume", "a", "--mirror", folder, "--dir", "third")
    assert refused.code == 2 and "The mirror of a is damaged" in refused.err


def segments(agent_folder):
    found = agent_folder.glob("journal/*.jsonl*")
    read = {".gz": gzip.decompress, ".jsonl": bytes}
    return {path.name[:6]: read[path.suffix](path.read_bytes()) for path in found}


def test_a_mirror_of_format_1_is_continued(lab, folder, monkeypatch):
    monkeypatch.setattr(internals.mirror, "INDEX_BLOBS", 1)
    shutil.copytree(ROOT / "tests/stored/format-1/campaign", lab.root, dirs_exist_ok=True)
    shutil.rmtree(lab.dir)
    shutil.move("mirror", folder)
    old, [name] = manifest(folder), [path.name for path in folder.iterdir()]
    where = {"resume": name, "mirror": folder, "workspace": lab.root}
    first = lab.run(**where)
    assert (old["format_version"], manifest(folder)["format_version"]) == (1, 3)
    assert manifest(folder)["older"] and not old["segments"].keys() & manifest(folder)["segments"]
    assert Agent(**where, dir="elsewhere").run().tasks == first.tasks
    restored = segments(Path("elsewhere", name))
    assert segments(lab.dir / name).items() <= restored.items()
    assert old["segments"].keys() <= restored.keys()


def test_every_job_is_mirrored_with_one_listing_of_the_jobs(lab, folder, monkeypatch):
    monkeypatch.setattr(internals.mirror, "TICK", 0.02)
    listed, iterdir = [], Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda path: listed.append(path.name) or iterdir(path))
    plan = lab.plan(*({"run": f"sleep 0.05; echo {n}"} for n in range(8)))
    assert lab.run(id="a", plan=plan, mirror=folder).exit_code == 0
    assert listed.count("jobs") <= 1 and "Warning" not in lab.said()
    names = [
        {path.stem for path in top.glob("jobs/*")} for top in (lab.dir / "a", folder / "a/files")
    ]
    assert names[0] == names[1] and len(names[0]) == 8


def test_an_approval_and_a_tell_outlive_the_machine(lab, server, url):
    server.will(call("run_command", command="echo ran >> ledger"), done())
    assert lab.cli(*lab.one_task(), "--mirror", url).code == 3
    assert lab.cli("--approve", "a").code == lab.cli("--tell", "a", "Be brief").code == 0
    shutil.rmtree(lab.dir)
    assert lab.cli("--resume", "a", "--mirror", url).code == 0 and lab.ledger() == ["ran"]
    assert b"Be brief" in server.requests[-1].raw
    assert Bucket(url, os.environ).keys("a/inbox") == []


def test_a_tell_that_a_running_agent_has_not_read_outlives_the_machine(lab, server, folder):
    server.will(Stall(), done())
    running = lab.start(*lab.one_task(), "--mirror", folder)
    until(lambda: server.requests and Agent.list("nowhere", folder))
    running.signal(signal.SIGSTOP)
    assert lab.cli("--tell", "a", "Be brief").code == 0
    running.signal(signal.SIGKILL).finish()
    shutil.rmtree(lab.dir)
    assert lab.resume(mirror=folder).reason == "approval"  # for the work that may be unrecorded
    assert lab.state()["directions"] == ["Be brief"] and not messages(folder)


def test_a_message_is_read_once_however_many_follow_it(lab, server, folder, monkeypatch):
    server.rule = call("mark", text="1")
    lab.run_task(mirror=folder, max_steps=1)
    told = [f"Rule {n}" for n in range(25)]  # more than state keeps the ids of
    for text in told:
        Agent(resume="a").tell(text)
    shutil.copytree(lab.dir, "behind")
    with monkeypatch.context() as outage:
        outage.setattr(internals.RemoteInbox, "delete_read", unreachable)
        lab.resume(max_steps=2)
    assert len(messages(folder)) == 25
    for steps, dir in enumerate(("behind", "empty"), 3):
        with monkeypatch.context() as outage:
            if dir == "behind":
                outage.setattr(internals.RemoteInbox, "delete_read", unreachable)
            lab.resume(dir=dir, mirror=folder, max_steps=steps)
        assert Agent(resume="a", dir=dir).show()["directions"] == told
    assert not messages(folder)


def test_in_an_outage_a_tell_warns_and_goes_with_the_next(lab, server, folder):
    server.rule = call("mark", text="1")
    lab.run_task(mirror=folder, max_steps=1)
    away = folder.rename(folder.with_name("away"))
    told = lab.cli("--tell", "a", "First")
    assert told.code == 0 and "may not have this message" in " ".join(told.err.split())
    away.rename(folder)
    assert "Warning" not in lab.cli("--tell", "a", "Second").err
    shutil.rmtree(lab.dir)
    lab.resume(mirror=folder, max_steps=2)
    assert lab.state()["directions"] == ["First", "Second"]
