"""An undo takes back this agent's own work, and no other's."""

import shutil
import signal
import subprocess
import time
from unittest.mock import Mock

import pytest
from edits import FLAGS, changes, prepare, sh, work, write
from internals import authors
from lab import HELD, tree, until
from scripted import call, done

from agent import Agent, UsageError

OVERLAP = "another agent was at work at the same time"


def meanwhile(lab, name, reply):
    """A reply, before which a person writes a file."""
    return lambda _: lab.write(name, "theirs") and reply


def git(words):
    who = ("-c", "user.name=t", "-c", "user.email=t@example.invalid")
    subprocess.run(["git", *who, *words.split()], check=True, capture_output=True)


def test_edits_between_commands_stay_and_are_named(lab, server):
    for name in ("before", "between", "apart"):
        lab.write(name, "old")
    lab.plan({"id": "t", "description": "Work"})
    server.will(sh("echo 1 > between; touch own"))
    server.will(meanwhile(lab, "before", sh("echo 2 > before")))
    server.will(meanwhile(lab, "between", sh("echo 3 >> between")))
    server.will(meanwhile(lab, "apart", done()))
    work(lab)
    assert "and stay: apart" in lab.cli("--undo", "a", "--dry-run").out
    undone = Agent(resume="a").undo()
    assert (undone.removed, undone.restored) == (("own",), ("before",))
    assert list(undone.left) == ["between"] and undone.others == ("apart",)
    texts = [(lab.root / name).read_text() for name in ("before", "between", "apart")]
    assert texts == ["theirs", "theirs3\n", "theirs"]


@pytest.mark.slow
def test_a_large_workspace_is_recorded_while_the_model_thinks(lab, server):
    def meddle(_):
        until(lambda: '"active":[]' in lab.journal().rpartition("job_claimed")[2])
        lab.write("many/0", "theirs")
        time.sleep(2)  # longer than a scan takes
        return sh("echo 3 > many/0")

    for n in range(2000):
        lab.write(f"many/{n}", "old")
    lab.plan({"id": "t", "description": "Work"})
    server.will(sh("rm many/1"), sh("touch new"), meddle, sh("echo 4 > many/2"), done())
    work(lab)
    undone = Agent(resume="a").undo()
    assert (undone.restored, undone.removed) == (("many/0", "many/1", "many/2"), ("new",))
    assert (lab.root / "many/0").read_text() == "theirs"


@pytest.mark.parametrize("old", ["old", "not there"])
def test_a_file_tool_claims_its_file_only_while_it_runs(lab, server, old):
    lab.write("doc", "old"), lab.plan({"id": "t", "description": "Work"})
    server.will(call("edit_file", path="doc", old=old, new="new"), meanwhile(lab, "doc", done()))
    work(lab)
    undone = Agent(resume="a").undo()
    assert list(undone.left if old == "old" else undone.others) == ["doc"]
    assert (lab.root / "doc").read_text() == "theirs"


def test_a_background_command_counts_until_it_ends(lab, server):
    def release(_):
        lab.release()
        until(lambda: '"active":[]' in lab.journal().rpartition("background_started")[2])
        lab.write("theirs", "")
        return done()

    lab.plan({"id": "t", "description": "Work"})
    server.will(sh(f"{HELD}; touch late", background=True), release)
    work(lab)
    undone = Agent(resume="a").undo()
    assert (undone.removed, undone.others) == (("go", "late", "ledger"), ("theirs",))


@pytest.mark.parametrize("where", [".", pytest.param("sub", marks=pytest.mark.slow)])
def test_the_work_of_an_agent_with_another_dir_and_no_history_stays(lab, server, where):
    (lab.root / "sub").mkdir()
    plan = lab.scratch / "other.json"
    plan.write_text('[{"run": "touch result"}]')
    prepare(lab, server, HELD, "touch sub/alone")
    running = lab.start(*FLAGS)
    until(lab.ledger)
    lab.run(id="b", plan=plan, workspace=where, dir=lab.scratch / "agents")
    lab.release(), running.finish()
    assert "# Another agent was at work" in lab.cli("--diff", "a").out
    undone = Agent(resume="a").undo()
    assert undone.left["result" if where == "." else "sub/result"] == OVERLAP
    assert undone.removed == (("sub/alone",) if where == "." else ("go", "ledger", "sub/alone"))


@pytest.mark.slow
def test_a_command_that_has_outlived_its_runner_counts_until_it_ends(lab, server):
    lab.plan({"run": HELD})
    running = lab.start("--id", "b", "--plan", "plan.json")
    until(lab.ledger)
    running.signal(signal.SIGKILL).finish()
    prepare(lab, server, "touch first", "touch second")
    work(lab, max_steps=2)
    lab.release()
    until(lambda: list(lab.dir.glob("b/jobs/*/exit.json")))
    lab.resume(max_steps=9)
    undone = Agent(resume="a").undo()
    assert (undone.removed, undone.left["first"]) == (("second",), OVERLAP)


@pytest.mark.slow
@pytest.mark.parametrize(("keeps_a_history", "loads"), [(False, 0), (True, 1)])
def test_a_stopped_agent_is_not_loaded_at_each_snapshot(
    lab, server, monkeypatch, keeps_a_history, loads
):
    lab.plan({"run": HELD}, *[{"description": "Work"}] * keeps_a_history)
    running = lab.start("--id", "b", "--plan", "plan.json", "--yes")
    until(lab.ledger)
    running.signal(signal.SIGKILL).finish()
    assert lab.cli("--stop", "b").code == 0
    monkeypatch.setattr(authors, "load", load := Mock(wraps=authors.load))
    prepare(lab, server, "touch one", "touch two")
    work(lab)
    assert Agent(resume="a").undo().removed == ("one", "two") and load.call_count == loads


def test_agents_that_take_turns_undo_their_own_work(lab, server):
    def other(_):
        lab.cli("--id", "b", "--plan", "other.json")
        return sh("touch two")

    lab.write("other.json", '[{"run": "touch result"}]'), lab.plan({"description": "Work"})
    server.will(sh("touch one"), other, done())
    work(lab)
    undone = Agent(resume="a").undo()
    assert (undone.removed, undone.others) == (("one", "two"), ("result",))


@pytest.mark.slow
def test_agents_with_one_dir_know_of_each_other_with_no_home_folder(lab, server, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(lab.write("a-file", "")))
    lab.write("other.json", '[{"run": "touch result"}]')
    prepare(lab, server, HELD)
    running = lab.start(*FLAGS)
    until(lab.ledger)
    lab.run(id="b", plan="other.json")
    lab.release(), running.finish()
    assert Agent(resume="a").undo().left["result"] == OVERLAP


def test_a_store_in_a_subfolder_is_not_recorded(lab, server):
    lab.plan({"run": "true"})
    lab.run(id="b", plan="plan.json", dir="sub/agents")
    prepare(lab, server, "echo >> sub/agents/b/log.jsonl; touch sub/agents/b/inbox sub/own")
    work(lab)
    stored = tree(lab.root / "sub/agents")
    assert Agent(resume="a").undo().removed == ("sub/own",)
    assert tree(lab.root / "sub/agents") == stored


@pytest.mark.slow
def test_a_change_deep_in_a_folder_that_was_scanned_before_is_seen(lab, server):
    for name in ("a/b/same-size", "a/b/gone", "a/c/kept"):
        lab.write(name, "old")
    lab.plan({"id": "t", "description": "Work"})
    edits = "printf new > a/b/same-size", "rm a/b/gone", "mkdir a/c/d; touch a/c/d/e", "chmod 700 a"
    server.will(*(one for edit in edits for one in (sh("sleep 0.1"), sh(edit))), done())
    before = tree(lab.root)
    work(lab)
    assert not Agent(resume="a").undo().left and tree(lab.root) == before


def test_a_copy_of_the_project_must_say_whose_files_it_means(lab, server, monkeypatch):
    prepare(lab, server, write("out", "result"))
    work(lab)
    monkeypatch.chdir(copy := shutil.copytree(lab.root, lab.scratch / "copy"))
    for action in (["--undo", "a", "--yes"], ["--resume", "a"], ["--redo", "a", "t1"]):
        ran = lab.cli(*action)
        assert ran.code == 2 and f"--workspace {copy} or --workspace {lab.root}" in ran.err
    assert "--resume a --workspace ." in lab.cli("--undo", "a", "--yes", "--workspace", ".").out
    assert (lab.root / "out").exists() and not (copy / "out").exists()


@pytest.mark.slow
def test_records_that_were_moved_alone_are_no_copy(lab, server):
    prepare(lab, server, write("out", "result"))
    work(lab)
    moved = shutil.move(lab.dir, lab.scratch)
    shutil.copy(lab.root / "plan.json", lab.scratch)  # a name in common proves nothing
    assert Agent(resume="a", dir=moved).undo().removed == ("out",)
    shutil.copytree(moved, lab.dir)
    with pytest.raises(UsageError, match="in a copy of that"):
        Agent(resume="a", dir=moved).undo()


def test_a_copy_is_known_though_the_agent_has_emptied_the_workspace(lab, server):
    lab.write("src/code", "")
    prepare(lab, server, "rm -r src plan.json")
    work(lab)
    copy = shutil.copytree(lab.root, lab.scratch / "copy")
    with pytest.raises(UsageError, match="in a copy of that"):
        Agent(resume="a", dir=copy / "checkpoints").undo()
    assert not (lab.root / "src").exists()


def test_another_agents_file_tool_contests_only_its_own_path(lab, server):
    lab.write("keep", "good")
    lab.plan({"description": "Work"})
    server.will(sh(f"rm keep; {HELD}"), write("notes/new", "theirs"), done(), done())
    running = lab.start(*FLAGS)
    until(lab.ledger)
    lab.run(id="b", plan="plan.json")
    lab.release(), running.finish()
    undone = Agent(resume="a").undo()
    assert undone.restored == ("keep",) and undone.left["notes/new"] == OVERLAP
    assert (lab.root / "notes/new").read_text() == "theirs"


def test_each_undo_has_the_next_number(lab, server):
    prepare(lab, server, "touch one", "touch two")
    work(lab)
    assert [Agent(resume="a").undo(at).saved_in.name for at in ("t2", "t1")] == ["1", "2"]


def test_it_says_which_commits_and_branches_stay(lab, server):
    commit = "git -c user.name=t -c user.email=t@example.invalid commit -qm Try"
    trying = f"git switch -qc idea; touch f; git add f; {commit}"
    prepare(lab, server, trying, "touch g")
    git("init -b main"), git("commit --allow-empty -m Start")
    work(lab)
    assert Agent(resume="a").undo("t2").warning == ""
    warning = Agent(resume="a").undo().warning
    assert "does not take back git's commits" in warning
    before, now = warning.split("Now: ")
    assert "before: main at" in before and now.startswith("idea at")


def test_the_diff_leaves_out_only_the_caches_that_git_ignores(lab, server):
    lab.write(".gitignore", "__pycache__/\nresults/\n"), git("init")
    folders = "__pycache__ results .mypy_cache"
    prepare(lab, server, f"for d in {folders}; do mkdir $d; touch $d/f; done")
    work(lab)
    assert [path for path, *_ in changes(lab)] == [".mypy_cache/f", "results/f"]
    assert "in caches that git ignores: 1 file" in lab.cli("--diff").err
    assert "__pycache__/f" in Agent(resume="a").undo().removed
