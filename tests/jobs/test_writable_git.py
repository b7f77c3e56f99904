"""--writable .git on the real bubblewrap and git."""

import subprocess

import pytest
from edits import sh
from lab import HELD, tree, until
from scripted import done

pytestmark = pytest.mark.slow
PLACES = ["main", "main/sub", "linked", "linked/sub"]


@pytest.fixture(autouse=True)
def repository(lab, monkeypatch):
    monkeypatch.delenv("STAYER_SANDBOX")
    lab.write("../home/.gitconfig", "[user]\nname = A\nemail = a@example.org\n")
    for folder in ("main", "main/sub"):
        lab.write(f"{folder}/.env", "A=b\n"), lab.write(f"{folder}/code.py", "")
    shell("cd main; git init -q; git add .; git commit -qm one; git worktree add -q ../linked")
    shell("cd main; git worktree add -q ../other")


@pytest.fixture
def start(lab, server, monkeypatch):
    def start(place, *steps, flags=("--writable", ".git")):
        monkeypatch.chdir(lab.root / place)
        plan = lab.plan({"id": "t", "description": "Do it"})
        server.will(*(sh(one) if isinstance(one, str) else one for one in steps), done())
        return lab.start("--id", "a", "--plan", str(plan), *flags)

    return start


@pytest.fixture
def work(server, start):
    def work(*args, **options):
        assert (ran := start(*args, **options).finish()).code == 0, ran.err
        return server.requests[-1].results

    return work


def shell(command):
    return subprocess.check_output(["sh", "-ec", command], text=True)


def marked():
    return [line for line in shell("git ls-files -v").splitlines() if line[0] != "H"]


@pytest.mark.parametrize("place", PLACES)
def test_a_command_commits_branches_and_stashes_and_leaves_hidden_files_alone(lab, work, place):
    lab.write(f"{place}/.env", "A=mine\n"), lab.write(f"{place}/.envrc", "B=c\n")
    lab.write(f"{place}/a [1].csv", "1,2\n")
    said = work(
        place,
        "git checkout -qb try && echo 1 > code.py && git commit -qam two",
        "echo 2 > code.py && touch new && git stash -qu && git status -s && git stash pop -q",
        "git add -A && git commit -qm three && git reset -q --hard && git clean -fdq",
        flags=("--writable", ".git", "--hide", "*.csv"),
    )
    assert [one.strip() for one in said] == ["exit code 0"] * 3
    assert shell("git log --format=%s try").split() == ["three", "two", "one"]
    assert shell("git diff --relative --name-only HEAD~2 HEAD").split() == ["code.py", "new"]
    assert shell("git status -s") == ' M .env\n?? .envrc\n?? "a [1].csv"\n' and not marked()
    assert (lab.root / place / ".env").read_text() == "A=mine\n"


@pytest.mark.parametrize("place", PLACES)
def test_what_makes_git_run_a_program_cannot_be_changed(lab, work, place):
    git = lab.root / "main/.git"
    lab.write("main/.git/modules/one/config", "")
    before = tree(git, ("objects",))
    names = "config config.worktree commondir hooks/pre-commit modules/one/config".split()
    names += [f"worktrees/other/{name}" for name in ("commondir", "config.worktree")]
    names += ["worktrees/linked/commondir", "worktrees/linked/gitdir"]
    work(
        place,
        "git config core.fsmonitor x; git config --worktree core.pager x; sed -i s/./x/ .git; "
        f"cd {git}; for one in {' '.join(names)}; do echo x > $one; done; "
        f"for one in hooks config modules worktrees {git}; do mv $one $one.old; done",
    )
    now = tree(git, ("objects",))
    assert [now.get(name) for name in names] == [before.get(name) for name in names]
    assert shell("git log --format=%s") == "one\n"


def test_the_marks_last_while_any_command_runs_and_a_persons_own_stay(lab, server, start):
    shell("git -C main update-index --skip-worktree sub/.env")
    held = sh(f"{HELD}; echo 1 > code.py; git commit -qam two; touch ended", background=True)
    wait = "touch go; until [ -e ended ]; do sleep 0.02; done; sleep 0.3"
    running = start("main", held, "until [ -e ledger ]; do sleep 0.02; done", wait)
    assert running.finish().code == 0
    assert shell("git show --name-only --format=%s").split() == ["two", "code.py"]
    assert until(lambda: marked() == ["S sub/.env"])


def test_a_timeout_leaves_no_marks(work):
    assert "timed out" in work("main", sh("sleep 60", timeout=1))[0]
    assert not marked()


def test_a_stale_lock_does_not_let_a_commit_blank_a_hidden_file(lab, work):
    lab.write("main/.git/index.lock", "")
    work("main", "rm .git/index.lock; echo 1 > code.py; git commit -qam two")
    assert shell("git show --name-only --format=%s").split() == ["two", "code.py"]


def test_a_tracked_file_of_hide_rules_out_commits(lab, start):
    ran = start("main", "git commit -am two", flags=("--writable", ".git", "--hide", "code.py"))
    assert "has no effect, since it is hidden" in ran.finish().err
    assert shell("git log --format=%s; git status -s") == "one\n"


@pytest.mark.parametrize("place", PLACES)
def test_without_the_flag_the_model_is_told_of_it(work, place):
    [said] = work(place, "echo 1 > code.py; git commit -am two", flags=())
    assert "--writable .git" in said and shell("git log --format=%s") == "one\n"


def test_it_is_refused_outside_a_repository(start):
    ran = start(".").finish()
    assert ran.code == 2 and ".git: there is no such folder" in ran.err
