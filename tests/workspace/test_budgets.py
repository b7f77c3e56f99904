"""What is past a budget is named and never touched, and the history stays within its own."""

import errno
import os
from datetime import timedelta

import internals
import pytest
from edits import FLAGS, prepare, sh, work, write
from internals import Backends, Disk
from lab import tree
from scripted import done

from agent import Agent, UsageError


def stored(lab):
    return sum(path.stat().st_size for path in lab.dir.glob("a/history/*"))


def test_a_large_file_is_named_by_every_command(lab, server):
    os.truncate(lab.write("huge.h5", ""), 50_000_000_000)
    prepare(lab, server, "echo x >> huge.h5; truncate -s 60M new.h5; touch small")
    named = "huge.h5 (over --history-file-mb)"
    assert named in lab.cli(*FLAGS).err and stored(lab) < 2000
    assert "50,000,000,000 -> 50,000,000,002 bytes" in lab.cli("--diff").out
    forked = lab.cli("--fork", "a", "--at", "t1", "--workspace", lab.scratch / "f", "--with-files")
    assert named in forked.err and "huge.h5" in (lab.dir / "a/report.md").read_text()
    undone = Agent(resume="a").undo()
    assert undone.removed == ("small",) and list(undone.left) == ["huge.h5", "new.h5"]
    assert (lab.root / "new.h5").exists()


def test_past_the_count_a_file_tool_is_still_covered_and_new_files_can_be_removed(lab, server):
    for n in range(6):
        lab.write(f"z/{n}", "old")
    prepare(lab, server, write("z/5", "new"), "echo new > z/4; touch n1 n2")
    assert "(past --history-files)" in lab.cli(*FLAGS, "--history-files", "3").err
    undone = Agent(resume="a").undo()
    assert (undone.restored, undone.removed, list(undone.left)) == (("z/5",), ("n1", "n2"), ["z/4"])


def test_a_folder_that_is_too_large_to_list_is_named_and_left(lab, server, monkeypatch):
    monkeypatch.setattr(internals.workspace_compare, "LEAST_LISTED", 10)
    for n in range(30):
        lab.write(f"many/{n}", "")
    prepare(lab, server, "touch a b c")
    before = tree(lab.root)
    work(lab, history_files=5)
    assert "many/ (too many entries to list)" in lab.said()
    assert Agent(resume="a").undo().removed == ("a", "b", "c") and tree(lab.root) == before


def test_contents_are_stored_once_and_an_append_stores_only_the_end(lab, server):
    lab.write("data", os.urandom(3_000_000))
    prepare(lab, server, "cp data copy", "echo more >> data")
    work(lab)
    assert 3_000_000 < stored(lab) < 3_300_000


@pytest.mark.slow
def test_an_agent_on_a_schedule_stays_within_its_budget(lab, server, clock):
    step = sh("head -c 30000 /dev/urandom > latest; cp latest previous")
    server.rule, sizes = step + done(), []
    lab.plan({"id": "t", "description": "Fetch"})
    for _ in range(25):
        before = tree(lab.root)
        work(lab, every="1d", no_wait=True, history_mb=0.2)
        clock.time += timedelta(days=1)
        sizes.append(stored(lab))
    assert 100_000 < max(sizes) <= 200_000 and "oldest changes were dropped" in lab.said()
    assert Agent(resume="a").undo().reset == ("t",) and tree(lab.root) == before


def test_an_undo_past_what_was_dropped_is_refused(lab, server):
    prepare(lab, server, *["head -c 30000 /dev/urandom > f"] * 5)
    work(lab, history_mb=0.1)
    with pytest.raises(UsageError, match="The earliest that it reaches is --at t") as refusal:
        Agent(resume="a").undo()
    assert Agent(resume="a").undo(str(refusal.value)[-3:-1]).restored == ("f",)


@pytest.mark.parametrize("packs_that_fit", [0, 1])
def test_a_full_disk_pauses_the_run_before_the_task_changes_anything(
    lab, server, monkeypatch, packs_that_fit
):
    class Full(Disk):
        def write(self, descriptor, data):
            packs = [path.stat().st_ino for path in lab.dir.glob("a/history/*.pack")]
            if len(packs) > packs_that_fit and os.fstat(descriptor).st_ino in packs:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            super().write(descriptor, data)

    lab.write("data", "old")
    prepare(lab, server, lambda _: lab.write("data", "latest") and sh("rm data"))
    with monkeypatch.context() as patch:
        patch.setattr(Agent, "_backends", Backends(Full()))
        outcome = work(lab)
    assert (outcome.exit_code, outcome.reason) == (75, "disk") and (lab.root / "data").exists()
    assert len(list(lab.dir.glob("a/history/*"))) == packs_that_fit
    assert lab.resume().exit_code == 0 and Agent(resume="a").undo().restored == ("data",)
    assert (lab.root / "data").read_text() == "latest"
