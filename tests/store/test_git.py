"""Git leaves Stayer's files alone, and still sees the user's."""

import shutil
import signal
import subprocess

import internals
import pytest
from lab import ROOT, until

from agent import Agent, Memory

TRUE = {"run": "true"}
slow = pytest.mark.slow


@pytest.fixture
def git(lab, monkeypatch):
    for name in ("AUTHOR_NAME", "AUTHOR_EMAIL", "COMMITTER_NAME", "COMMITTER_EMAIL"):
        monkeypatch.setenv(f"GIT_{name}", "someone@example.org")

    def run(*words):
        return subprocess.check_output(["git", *words], cwd=lab.root, text=True)

    run("init", "-q")
    lab.plan(TRUE)
    run("add", ".")
    run("commit", "-qm", "Begin")
    return run


def unignored(git):
    return git("ls-files", "--others", "--exclude-standard").splitlines()


@pytest.mark.parametrize("tidy", ["git clean -fd", "git stash -u; git stash pop"])
def test_a_command_that_tidies_the_repository_spares_the_agent(lab, git, tidy):
    plan = lab.plan({"run": tidy}, {"run": "echo done"})
    assert lab.run(id="a", plan=plan).exit_code == 0
    assert (lab.dir / ".gitignore").read_text() == "*\n" and unignored(git) == []
    assert Agent.health()[0].faults == ()


@pytest.mark.parametrize(
    ("dir", "mine"),
    [
        ("checkpoints", ["checkpoints/model.pt", "checkpoints/step-500/weights.pt"]),
        ("runs [1]", ["runs [1]/.gitignore", "runs [1]/scores.json"]),
        (".", ["notes.txt", "users/al/history.jsonl"]),
    ],
)
def test_beside_the_users_files_only_stayers_are_ignored(lab, git, dir, mine):
    for name in mine:
        lab.write(name, "mine")
    for name in ("a", "results"):
        assert lab.run(id=name, dir=dir, plan="plan.json").exit_code == 0
    assert unignored(git) == mine
    assert [(lab.root / name).read_text() for name in mine] == ["mine", "mine"]

    Agent(resume="results", dir=dir).delete()
    new = lab.write(f"{dir}/results/table.csv", "mine").relative_to(lab.root)
    assert sorted(unignored(git)) == sorted([*mine, str(new)])


def test_weights_that_a_run_saves_among_the_checkpoints_are_not_ignored(lab, git):
    lab.run(id="a", plan=lab.plan({"run": "echo 1 > checkpoints/model.pt"}))
    assert unignored(git) == ["checkpoints/model.pt"]


def test_a_large_folder_of_agents_keeps_its_one_line(lab, git, monkeypatch):
    monkeypatch.setattr(internals.ownership, "MOST_RECHECKED", 5)
    for name in "abc":
        lab.run(id=name, plan="plan.json")
    assert (lab.dir / ".gitignore").read_text() == "*\n" and unignored(git) == []


@pytest.mark.parametrize("dir", ["checkpoints", "."])
def test_only_the_first_run_beside_a_users_file_looks_at_other_agents(lab, git, monkeypatch, dir):
    mine = lab.write(f"{dir}/model.pt", "mine").relative_to(lab.root)
    lab.run(id="a", dir=dir, plan="plan.json")
    monkeypatch.setattr(internals.ownership, "stored_names", None)
    assert lab.run(id="b", dir=dir, plan="plan.json").exit_code == 0
    assert unignored(git) == [str(mine)]


def test_agents_in_a_project_are_ignored_as_soon_as_it_is_a_repository(lab, git):
    shutil.rmtree(lab.root / ".git")
    lab.run(id="a", dir=".", plan="plan.json")
    lab.run(id="b", dir=".", plan=lab.plan({"run": "git init -q && git add ."}))
    assert git("ls-files").split() == [".gitignore", "plan.json"]
    Agent(resume="a", dir=".").delete()
    lab.write("a.json", "mine")
    assert unignored(git) == ["a.json"]


def test_it_says_once_that_its_files_cannot_be_ignored(lab, git):
    shutil.rmtree(lab.root / ".git/info")
    lab.write(".git/info", "not a folder")
    assert lab.run(id="a", dir=".", plan="plan.json").exit_code == 0
    assert lab.said().count("git may stage or clean Stayer's files") == 1


def test_an_emptied_gitignore_stays_empty(lab, git):
    lab.run(id="a", plan="plan.json")
    (lab.dir / ".gitignore").write_text("")
    lab.run(id="b", plan="plan.json")
    assert {"checkpoints/a.json", "checkpoints/b.json"} <= set(unignored(git))


@pytest.mark.parametrize("release", ["format-1", "format-2"])
def test_a_store_of_an_earlier_release_is_ignored_from_its_next_run(lab, git, release):
    shutil.copytree(ROOT / "tests/stored" / release / "checkpoints", lab.dir)
    lab.run(id="new", plan="plan.json")
    assert (lab.dir / ".gitignore").read_text() == "*\n" and unignored(git) == []


@slow
@pytest.mark.parametrize("dir", ["checkpoints", "."])
def test_a_memory_is_ignored(lab, git, dir):
    assert lab.piped("I live in Oslo\n", "--chat", "--user", "al", "--dir", dir).code == 0
    assert Memory(user="al", dir=dir).search("Oslo") and unignored(git) == []


@slow
@pytest.mark.parametrize("mine", [[], ["copy/notes.txt"]])
def test_a_mirror_in_the_repository_is_ignored(lab, git, mine):
    for name in mine:
        lab.write(name, "mine")
    assert lab.run(id="a", plan="plan.json", mirror="copy").exit_code == 0
    assert (lab.root / "copy/a/manifests").is_dir() and unignored(git) == mine


@pytest.mark.parametrize("tidy", ["git clean -fdx", "git stash -a", "git stash -a; git stash pop"])
def test_a_run_whose_folder_is_taken_stops_before_its_next_effect(lab, git, tidy):
    # The runner is held still meanwhile. It would kill git as soon as the job's folder was gone.
    started, go, ended = (lab.scratch / name for name in ("started", "go", "ended"))
    command = f"touch {started}; until [ -e {go} ]; do sleep 0.02; done; {tidy}; touch {ended}"
    lab.plan({"run": command}, {"run": "echo next >> ledger"})
    running = lab.start("--plan", "plan.json", "--id", "a")
    until(started.exists)
    running.signal(signal.SIGSTOP)
    go.touch()
    until(ended.exists)
    ran = running.signal(signal.SIGCONT).finish()
    assert ran.code == 75 and "removed or replaced" in ran.err and lab.ledger() == []
    if "pop" not in tidy:
        assert lab.cli("--resume", "a").code == 2 and lab.ledger() == []


def test_a_run_that_loses_only_the_records_of_its_command_asks_before_it_goes_on(lab, git):
    lab.plan({"run": "rm -r checkpoints/a/jobs; sleep 30"}, {"run": "echo next >> ledger"})
    assert lab.run(id="a", plan="plan.json").reason == "approval" and lab.ledger() == []


@pytest.fixture
def tracked(lab, git):
    """An agent that was committed after the first of its two effects."""
    lab.plan({"run": "echo 1 >> ledger"}, {"run": "echo 2 >> ledger"})
    assert lab.run(id="a", plan="plan.json", max_jobs=1).reason == "budget"
    git("add", "--force", "checkpoints", "plan.json")
    git("commit", "-qm", "Halfway")
    assert lab.resume(max_jobs=9).exit_code == 0


def test_a_tracked_agent_is_rolled_forward_after_a_reset(lab, git, tracked):
    git("reset", "--hard")
    assert lab.resume(max_jobs=9).exit_code == 0 and lab.ledger() == ["1", "2"]


def test_a_tracked_agent_that_a_checkout_rewinds_repeats_nothing_unasked(lab, git, tracked):
    git("add", "--force", "checkpoints")
    git("commit", "-qm", "Finished")
    git("checkout", "-q", "HEAD~")
    assert lab.resume(max_jobs=9, yes=True).reason == "approval" and lab.ledger() == ["1", "2"]


def test_a_tracked_agent_that_a_checkout_removes_is_not_started_afresh(lab, git, tracked):
    git("add", "--force", "checkpoints")
    git("commit", "-qm", "Finished")
    git("checkout", "-q", "HEAD~2")
    lab.plan({"run": "echo 1 >> ledger"})
    assert lab.cli("--plan", "plan.json", "--id", "a").code == 2 and lab.ledger() == ["1", "2"]
