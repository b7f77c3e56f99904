"""--undo, and --fork --with-files."""

import json
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from edits import FLAGS, changes, prepare, sh, work, write
from faulty_disk import Died
from internals import Backends, Disk
from lab import HELD, tree, until
from scripted import call, done

from agent import Agent, Pause, UsageError


@pytest.fixture
def worked(lab, server):
    """The workspace before each of three tasks, and after them."""
    lab.write("data/a.csv", "1\n"), lab.write("notes", "mine\n")
    finding = call("remember_finding", key="k", value="v")
    prepare(lab, server, write("out/one", "1"), sh("rm -r data") + finding, "echo x >> notes")
    trees = []

    def look(event):
        if event.type == "task_started":
            trees.append(tree(lab.root))

    Agent(id="a", plan="plan.json", yes=True, on_event=look).run()
    return [*trees, tree(lab.root)]


@pytest.mark.slow
def test_it_asks_saves_what_it_overwrites_and_resets_the_tasks(lab, server, worked):
    stored = lab.stored()
    assert lab.cli("--undo", "a").code == 2 and "Nothing was" in lab.piped("n", "--undo", "a").out
    assert "would restore 3 paths" in lab.cli("--undo", "a", "--dry-run", "--yes").out
    assert tree(lab.root) == worked[3] and lab.stored() == stored
    undone = lab.piped("y\n", "--undo", "a", "--at", "t2", "--json").json
    assert tree(lab.root) == worked[1] and undone["restored"] == ["data/", "data/a.csv", "notes"]
    assert (undone["reset"], undone["withdrawn"]) == (["t2", "t3"], ["k"])
    assert Path(undone["saved_in"], "notes").read_text() == "mine\nx\n"
    assert changes(lab) == [("out/one", "added", "t1")]
    server.will(sh("touch again"), done(), done())
    assert (
        lab.resume().exit_code == 0 and "Reset by --undo" in lab.cli("--show", "--task", "t2").out
    )
    assert lab.cli("--undo", "a", "--yes").code == 0 and tree(lab.root) == worked[0]
    assert "nothing to undo" in lab.cli("--undo", "a").out


def test_after_an_undo_and_a_new_run_a_task_means_its_new_start(lab, server, worked):
    Agent(resume="a").undo()
    server.will(sh("touch new"), done(), sh("touch newer"), done(), done())
    lab.resume()
    undone = Agent(resume="a").undo("t2")
    assert (undone.removed, undone.reset) == (("newer",), ("t2", "t3"))


def test_what_a_person_has_changed_since_is_left_alone_and_named(lab, worked):
    lab.write("notes", "theirs"), lab.write("out/two", "theirs"), lab.write("other", "theirs")
    said = lab.cli("--undo", "a", "--yes").out
    assert (
        "notes (somebody else has changed it since; --fork" in said
        and "out (it holds files" in said
    )
    assert [(lab.root / name).read_text() for name in ("notes", "out/two", "other")] == [
        "theirs"
    ] * 3
    assert (lab.root / "data/a.csv").exists() and not (lab.root / "out/one").exists()


def test_it_never_writes_through_a_link(lab, worked):
    (lab.root / "data").symlink_to(lab.scratch)
    assert "data/a.csv" in Agent(resume="a").undo().left and not (lab.scratch / "a.csv").exists()


def test_a_write_to_a_file_with_two_names_changes_one_and_is_undone(lab, server):
    (lab.root / "second").hardlink_to(lab.write("first", "old"))
    prepare(lab, server, write("first", "new"))
    work(lab)
    assert (lab.root / "second").read_text() == "old"
    assert Agent(resume="a").undo().restored == ("first",)
    assert (lab.root / "first").read_text() == "old"


def test_a_running_agent_is_refused_and_a_killed_ones_command_is_ended(lab, server):
    prepare(lab, server, HELD)
    running = lab.start(*FLAGS)
    until(lab.ledger)
    with pytest.raises(Pause):
        Agent(resume="a").undo()
    running.signal(signal.SIGKILL).finish()
    assert Agent(resume="a").undo().removed == ("ledger",)
    assert Agent(resume="a").show()["commands"] == [] == lab.ledger()


def test_an_edit_after_a_crash_is_not_taken_for_the_agents(lab, server):
    lab.write("notes", "old")
    prepare(lab, server, "touch own")
    server.script[-1] = lambda _: running.signal(signal.SIGKILL) and done()
    (running := lab.start(*FLAGS)).finish()
    until(lambda: lab.write("notes", "theirs").stat().st_mtime > lab.root.stat().st_mtime + 0.5)
    undone = Agent(resume="a").undo()
    assert (undone.removed, [*undone.left, *undone.others]) == (("own",), ["notes"])
    assert (lab.root / "notes").read_text() == "theirs"


@pytest.mark.slow
def test_one_that_is_cut_off_must_be_finished_first(lab, worked, monkeypatch):
    class Dying(Disk):
        def rename(self, source, target):
            if target == lab.root / "notes":
                raise Died
            super().rename(source, target)

    with monkeypatch.context() as patch, pytest.raises(Died):
        patch.setattr(Agent, "_backends", Backends(Dying()))
        Agent(resume="a").undo("t2")
    for action in (["--resume"], ["--redo", "a", "t1"], ["--fork", "a"], ["--undo", "a", "--yes"]):
        ran = lab.cli(*action)
        assert ran.code == 2 and "Finish it first: --undo a --at t2" in ran.err
    assert "An undo was cut off" in lab.cli("--health").out
    assert lab.piped("y", "--undo", "a", "--at", "t2").code == 0 and tree(lab.root) == worked[1]


def test_tasks_that_ran_without_a_history_are_named(lab, server):
    prepare(lab, server, "touch one", "touch two")
    work(lab, history=False, max_steps=2)
    lab.resume(history=True, max_steps=9)
    undone = Agent(resume="a").undo()
    assert undone.removed == ("two",) and undone.unrecorded == ("t1",)


@pytest.mark.parametrize("at", ["t3", "nothing"])
def test_a_task_that_has_not_begun_is_refused(lab, server, at):
    prepare(lab, server, "touch one", "true", "true")
    work(lab, max_steps=2)
    with pytest.raises(UsageError, match=at):
        Agent(resume="a").undo(at)


@pytest.fixture
def set_aside(lab, server):
    """A completed agent, whose undo has set three files aside."""
    lab.write("kept/file", "")
    prepare(lab, server, "ln -s $PWD/kept link; mkdir d; touch d/lease $'odd\\n\\xff'")
    work(lab)
    assert (Agent(resume="a").undo().saved_in / "link").is_symlink()
    server.will(done())
    lab.resume()


@pytest.mark.parametrize("action", [["--delete", "a"], ["--prune"]])
def test_deleting_reclaims_the_copies_once_a_person_has_seen_them(lab, set_aside, action):
    ran = lab.piped("y\n", *action)
    assert ran.code == 0 and "/d/lease\n" in ran.out and "may be the only copy" in ran.out
    assert not list(lab.dir.glob("a*")) and (lab.root / "kept/file").exists()


@pytest.mark.parametrize("action", [["--delete", "a"], ["--prune"]])
def test_deleting_unasked_keeps_the_copies_and_frees_the_id(lab, server, set_aside, action):
    lab.write("checkpoints/a.undone/1/earlier", "")
    assert "is kept in checkpoints/a.undone-2/" in lab.cli(*action, "--yes").out
    assert sorted(path.name for path in lab.dir.glob("a*")) == ["a.undone", "a.undone-2"]
    assert len(list(lab.dir.glob("a.undone-2/*/d/lease"))) == 1
    server.will(done())
    assert work(lab).exit_code == 0


def test_the_library_discards_only_copies_that_it_is_given(lab, set_aside):
    shown = Agent(resume="a").delete(dry_run=True).set_aside
    kept = Agent(resume="a").delete(discard=shown[1:]).set_aside
    assert [path.name for path in kept] == ["lease", "link", "odd\n\udcff"]
    assert all(map(os.path.lexists, kept))


@pytest.mark.slow
@pytest.mark.parametrize("at", [["--at", "t1"], ["--at", "t3"], []])
def test_a_fork_gets_the_files_of_its_moment(lab, server, worked, at):
    new = lab.scratch / "new/folder"
    flags = ("--fork", "a", *at, "--id", "b", "--workspace", new, "--with-files")
    assert lab.cli(*flags, "--dry-run").code == 0 and not new.exists()
    assert lab.cli(*flags).code == 0 and tree(new) == worked[int(at[1][1]) - 1 if at else 3]
    server.rule = lambda seen: done() if seen.results else sh("touch forked")
    assert lab.cli("--resume", "b").code == 0 and tree(lab.root) == worked[3]
    if at:
        assert Agent(resume="b").undo(at[1]).removed == ("forked",)


def test_a_fork_writes_only_into_an_empty_folder(lab, worked):
    for where in ([], ["--workspace", "."], ["--workspace", "notes"]):
        ran = lab.cli("--fork", "a", "--with-files", *where)
        assert ran.code == 2 and "new or empty folder" in ran.err
    assert len(Agent.list()) == 1


def test_the_only_copy_of_what_is_not_covered_is_never_removed(lab, server):
    lab.write(".git/HEAD", "main"), lab.write(".env", "A=b"), lab.write("big", "x" * 2000)
    lab.write("small", "")
    prepare(lab, server, "mv .git old; mv .env env.bak; mv big small", "mkdir new")
    work(lab, history_file_mb=0.001)
    undone = Agent(resume="a").undo()
    assert undone.removed == ("new/",) and "gone, and not covered" in undone.left[".git"]
    assert undone.left["env.bak"] == "it may be all that is left of .env"
    assert [len((lab.root / n).read_text()) for n in ("old/HEAD", "env.bak", "small")] == [
        4,
        3,
        2000,
    ]


def test_a_file_that_has_grown_past_the_budget_is_moved_aside(lab, server):
    lab.write("sub/notes", "mine")
    prepare(lab, server, "seq 1000 >> sub/notes")
    work(lab, history_file_mb=0.001)
    saved = Agent(resume="a").undo().saved_in / "sub/notes"
    assert (lab.root / "sub/notes").read_text() == "mine" and saved.read_text().endswith("1000\n")


def test_a_task_that_was_undone_and_has_not_begun_again_is_refused(lab, server, worked):
    Agent(resume="a").undo("t2")
    server.will(sh("touch again"))
    lab.resume(max_steps=7)
    with pytest.raises(UsageError, match="has been undone"):
        Agent(resume="a").undo("t3")


@pytest.mark.slow
@pytest.mark.parametrize("then", [[], ["--redo", "a", "t1"], ["--stop", "a"]])
def test_an_edit_after_a_reboot_is_not_taken_for_the_agents(lab, server, then):
    prepare(lab, server, HELD)
    running = lab.start(*FLAGS)
    until(lab.ledger)
    running.signal(signal.SIGKILL).finish()
    [job] = lab.dir.glob("a/jobs/*/")
    supervisor = psutil.Process(json.loads((job / "owner.json").read_text())["pid"])
    for process in (supervisor, *supervisor.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    until(lambda: time.time() > job.stat().st_mtime + 4.1)
    lab.write("thesis", "")
    assert not then or lab.cli(*then).code == 0
    undone = Agent(resume="a").undo()
    assert (undone.removed, list(undone.left)) == (("ledger",), ["thesis"])


def test_processes_that_were_left_running_are_warned_of(lab, server):
    prepare(lab, server, f"({HELD}) & echo started")
    work(lab)
    warning = "These tasks left processes running: t1."
    assert warning in lab.cli("--diff").err and warning in lab.cli("--undo", "a", "--yes").out
