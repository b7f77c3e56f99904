"""--mirror-files: another machine restores the workspace."""

import shutil
import signal

import pytest
from edits import FLAGS, prepare, sh, work, write
from lab import tree, until
from scripted import Stall, done

from agent import Agent

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("is_moved", [True, False])
def test_a_workspace_deleted_mid_run_is_resumed_elsewhere_from_s3(lab, server, s3, is_moved):
    mirror, other = ("--mirror", "s3://lab/agents"), lab.scratch / "other"
    lab.write("data/in.csv", "1\n"), lab.write(".env.local", "A=b"), other.mkdir()
    prepare(lab, server, "cp data/in.csv out; chmod +x out; ln -s out link", write("notes", "n"))
    server.script[-1] = Stall()
    first = tree(lab.root)
    running = lab.start(*FLAGS, *mirror, "--mirror-files")
    until(lambda: len(server.requests) == 4)
    seen = Agent(resume="a").show()["updated_at"]
    until(lambda: any(one.updated_at >= seen for one in Agent.list(other, mirror[1])))
    before = tree(lab.root)
    shutil.rmtree(lab.root)
    running.signal(signal.SIGKILL).finish()
    root, moved = (other, ["--workspace", "."]) if is_moved else (lab.root, [])
    ran = lab.cli("--resume", "a", *mirror, *moved, cwd=other)
    assert ran.code == 3 and f"Restored the workspace {root}" in ran.err and ".env.local" in ran.err
    del before[".env.local"], first[".env.local"]
    assert tree(root) == before
    server.will(sh("cat out notes"), done())
    assert lab.cli("--approve", "a", cwd=other).code == 0 == lab.cli("--resume", cwd=other).code
    assert "1\nn" in server.requests[-1].last
    assert lab.cli("--undo", "a", "--yes", cwd=other).code == 0 and tree(root) == first


def test_the_first_machine_catches_up_but_keeps_what_was_never_recorded(lab):
    mirror, other = lab.scratch / "mirror", lab.scratch / "other"
    lab.write("a", "old"), lab.write("b", "old"), lab.write("gone", "")
    lab.plan({"run": "true"}, {"run": "echo new | tee a b; rm gone"})
    assert work(lab, mirror=mirror, mirror_files=True, max_jobs=1).reason == "budget"
    lab.write("b", "theirs")
    assert lab.resume(mirror=mirror, dir="m2", workspace=other, max_jobs=9).exit_code == 0
    lab.resume(workspace=".")
    assert [(lab.root / name).read_text() for name in "ab"] == ["new\n", "theirs"]
    assert "as earlier versions: a, gone." in lab.said()
    assert "b (somebody else" in lab.said() and not (lab.root / "gone").exists()


def test_a_redo_on_the_first_machine_works_on_the_latest_files(lab):
    mirror, other = lab.scratch / "mirror", lab.scratch / "other"
    lab.write("a", "old")
    lab.plan({"run": "true"}, {"id": "t", "run": "echo new > a"})
    assert work(lab, mirror=mirror, mirror_files=True, max_jobs=1).reason == "budget"
    assert lab.resume(mirror=mirror, dir="m2", workspace=other, max_jobs=9).exit_code == 0
    assert Agent(resume="a", workspace=".").redo("t").reset == ("t",)
    assert (lab.root / "a").read_text() == "new\n"


def test_the_mirror_drops_what_the_history_drops(lab, server):
    prepare(lab, server, *["head -c 30000 /dev/urandom > f; sleep 0.6"] * 6)
    work(lab, mirror=lab.scratch / "mirror", mirror_files=True, history_mb=0.1)
    mirrored = {path.name for path in lab.scratch.glob("mirror/a/files/history/*")}
    assert mirrored == {path.name for path in lab.dir.glob("a/history/*")}


def test_without_the_flag_no_file_leaves_the_machine(lab, server):
    prepare(lab, server, "touch one", "touch two")
    work(lab, mirror=lab.scratch / "mirror", max_steps=2)
    assert not list(lab.scratch.glob("mirror/**/*.pack"))
    shutil.rmtree(lab.dir)
    assert lab.resume(mirror=lab.scratch / "mirror", max_steps=9).exit_code == 0
    assert "only with --mirror-files" in lab.said()
    assert Agent(resume="a").undo().unrecorded == ("t1",)


def test_a_pack_that_the_mirror_has_lost_names_the_way_on(lab, server):
    prepare(lab, server, "touch one", "true")
    work(lab, mirror=(mirror := lab.scratch / "mirror"), mirror_files=True, max_steps=2)
    min(mirror.glob("a/files/history/*")).unlink()
    flags = ("--resume", "--dir", "m2", "--mirror", mirror, "--max-steps", "9")
    assert "give --no-mirror-files" in lab.cli(*flags).err
    assert lab.cli(*flags, "--no-mirror-files").code == 0
