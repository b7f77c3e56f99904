"""--worktree, on real repositories."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from edits import FLAGS, prepare, sh, work, write
from lab import HELD, ROOT, tree, until
from scripted import call, done

from agent import Agent, UsageError
from agent.common.git import git_state

pytestmark = pytest.mark.slow
SECRET = "not-a-real-token-0123456789"
GIT = shutil.which("git")


def git(*words, cwd=None):
    author = ("-c", "user.name=Ada", "-c", "user.email=ada@example.org")
    return subprocess.check_output([GIT, *author, *map(str, words)], cwd=cwd, text=True).strip()


def commit_all():
    git("add", "-A"), git("commit", "-qm", "Start")


def subjects(name="a"):
    return git("log", "--reverse", "--format=%s", f"HEAD..stayer/{name}").splitlines()


def changed(name="a"):
    return git("diff", "--name-only", f"HEAD...stayer/{name}").splitlines()


def top(name="a"):
    return Path(Agent(resume=name).show()["branch"]["worktree"])


def checkout(lab):
    return tree(lab.root, ("checkpoints", ".git")), git("status", "--porcelain", "--branch")


def run(lab, *commands, **options):
    lab.plan(*({"run": one} if isinstance(one, str) else one for one in commands))
    return work(lab, worktree=True, **options)


def results(outcome):
    assert outcome.status == "completed", outcome
    return [task["result"].strip() for task in outcome.tasks]


@pytest.fixture(autouse=True)
def repository(lab, monkeypatch):
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    git("init", "-q", "-b", "main")
    lab.write(".gitignore", "plan.json\ndata/\n.venv/\nnode_modules/\nbuild/\n__pycache__/\n.env\n")
    lab.write("notes", "one\n"), lab.write("sub/file", "")
    commit_all()


def test_each_task_is_a_commit_and_the_printed_commands_review_and_merge_it(lab, server):
    lab.write("notes", "mine\n")
    prepare(lab, server, write("new", "1\n"), "true", "rm sub/file")
    before = checkout(lab)
    ran = lab.cli(*FLAGS, "--worktree")
    assert ran.code == 0 and "lacks your 1 uncommitted change: notes" in ran.err
    assert subjects() == ["Task 1", "Task 3"] and checkout(lab) == before
    assert git("log", "-1", "--format=%an %b", "stayer/a").startswith("Stayer done")
    branch = lab.cli("--show", "a", "--json").json["branch"]
    assert (Path(branch["worktree"]) / "notes").read_text() == "one\n"
    texts = ran.err, lab.cli("--show", "a").out, (lab.dir / "a/report.md").read_text()
    for text in (*texts, Agent(resume="a").report().read_text()):
        assert branch["review"] in text and branch["merge"] in text
    assert "+++ b/new" in git(*shlex.split(branch["review"])[1:])
    assert "+++ b/new" in lab.cli("--diff", "a").out
    git(*shlex.split(branch["merge"])[1:])
    assert (lab.root / "new").exists() and not (lab.root / "sub").exists()


@pytest.mark.parametrize(
    ("setup", "flags", "cause"),
    [
        ("rm -rf .git", (), "needs a git repository"),
        ("rm -rf .git; git init -q", (), "has none yet"),
        ("git branch stayer/a", (), "stayer/a exists already"),
        ("git branch stayer", (), "'refs/heads/stayer' exists"),
        ("mkdir data", ("--workspace", "data"), "only committed files"),
        ("true", ("--id", "a..b"), "cannot be an id"),
        ("true", ("--mirror", "../mirror", "--mirror-files"), "does not go with --mirror-files"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_stored(lab, setup, flags, cause):
    lab.plan({"run": "true"})
    subprocess.run(setup, shell=True, check=True)
    ran = lab.cli(*FLAGS, "--worktree", *flags)
    assert ran.code == 2 and cause in ran.err and not lab.dir.exists()
    assert not list(lab.scratch.glob(".local/share/stayer/worktrees/a-*"))


def test_it_needs_git(lab, monkeypatch):
    monkeypatch.setenv("PATH", str(lab.scratch))
    with pytest.raises(UsageError, match="git could not be started"):
        run(lab, "true")


def test_a_start_that_fails_leaves_no_branch(lab):
    with pytest.raises(UsageError, match="broken"):
        run(lab, "true", tools=[lab.write("tools.py", "raise ValueError('broken')")])
    assert not git("branch", "--list", "stayer/*") and len(git("worktree", "list").split("\n")) == 1


@pytest.mark.parametrize("began_with", [True, False])
def test_it_cannot_be_added_or_removed_later(lab, began_with):
    lab.plan({"run": "true"})
    work(lab, worktree=began_with)
    with pytest.raises(UsageError, match="cannot change"):
        lab.resume(worktree=not began_with)
    assert work(lab, worktree=began_with, workspace=lab.root).status == "completed"


def test_a_subfolder_of_a_detached_linked_worktree_with_gits_variables_set(lab, monkeypatch):
    git("worktree", "add", "-q", "--detach", linked := lab.scratch / "linked")
    git("config", "commit.gpgsign", "true"), git("config", "user.name", "Ada")
    index = (lab.root / ".git/index").read_bytes()
    with monkeypatch.context() as patch:
        patch.setenv("GIT_DIR", str(lab.root / ".git"))
        patch.setenv("GIT_INDEX_FILE", str(lab.root / ".git/index"))
        outcome = run(lab, "touch new; git branch --show-current", workspace=linked / "sub")
    assert results(outcome) == ["stayer/a"] and changed() == ["sub/new"]
    assert (lab.root / ".git/index").read_bytes() == index
    assert git("log", "-1", "--format=%an", "stayer/a") == "Ada"


def test_untracked_files_that_options_name_are_there_and_committed_only_if_changed(lab):
    for name in ("check.sh", "draft", "gold/a", "script.sh", "unrelated"):
        lab.write(name, "true\n")
    named = {"check": "sh check.sh", "edit": "draft", "protect": lab.root / "gold"}
    outcome = run(lab, "sh ./script.sh && cat gold/a && echo x >> draft", **named)
    assert results(outcome)[0] == "true" and changed() == ["draft"]
    assert not (top() / "unrelated").exists() and (lab.root / "draft").read_text() == "true\n"
    lab.plan({"id": "more", "run": "touch more"})
    assert lab.resume().status == "completed" and "more" in changed()


def test_ignored_files_are_usable_and_never_committed_and_output_is_the_worktrees_own(lab, server):
    for name in ("data/a.csv", "node_modules/pkg/i.js", "node_modules/.cache/x", "build/old"):
        lab.write(name, "1,2\n")
    lab.write("stale/__pycache__/x.pyc", ""), lab.write(".env", f"MY_TOKEN={SECRET}\n")
    reading = call("read_file", path="data/a.csv") + call("list_files", path="data")
    refused = write("data/b", "") + call("read_file", path=".env")
    making = "mkdir build stale node_modules/.cache && cat node_modules/pkg/i.js > stale/a"
    prepare(lab, server, reading + refused + sh(f"{making}; : > .gitignore; cp .env leak"))
    before = checkout(lab)
    outcome = work(lab, worktree=True)
    said = [event.content for event in lab.events if event.type == "call_finished"]
    assert "1,2" in said[0] and "a.csv" in said[1] and "read-only" in said[2]
    assert changed() == [".gitignore", "stale/a"] and checkout(lab) == before
    assert "holds a secret, is hidden or is a repository: leak" in str(outcome.warnings)
    assert SECRET not in lab.journal() and "as there is no sandbox" in lab.said()
    assert "can write its own: build." in lab.said()


def test_a_folder_that_is_named_as_writable_is_the_checkouts(lab):
    lab.write("build/old", "")
    assert results(run(lab, "touch build/new", sandbox=True, writable="build"))
    assert (lab.root / "build/new").exists() and not subjects()


def test_untracked_instructions_tools_and_mcp_servers_serve_in_the_worktree(lab, server):
    shutil.copy(ROOT / "tests/support/mcp_server.py", "server.py")
    script = f"touch started; exec {sys.executable} server.py"
    lab.write(
        "mcp.json", json.dumps({"mcpServers": {"s": {"command": "sh", "args": ["-c", script]}}})
    )
    lab.write("rules", "Be brief."), lab.write("AGENTS.md", "Be kind.")
    server.will(call("mark", text="x"), done())
    flags = (*lab.one_task(), "--mcp", "mcp.json", "--instructions", "rules", "--worktree")
    before = checkout(lab)[1]
    assert lab.cli(*flags).code == 0 and changed() == ["ledger", "started"]
    assert checkout(lab)[1] == before and "Be brief." in lab.journal() and "kind" in lab.journal()


def test_the_checkouts_env_serves_a_worker_elsewhere_and_stays_out_of_messages(lab):
    lab.write(".env", f"MY_TOKEN={SECRET}\n")
    lab.plan({"description": "--amend $(touch x)\0", "run": "touch new; echo is $MY_TOKEN"})
    assert lab.cli(*FLAGS, "--worktree", "--queue").code == 0
    assert lab.cli("--worker", "--no-wait", "--dir", str(lab.dir), cwd=lab.scratch).code == 0
    message = git("log", "-1", "--format=%B", "stayer/a")
    assert message.startswith("--amend $(touch x)\\x00\n\nis [") and SECRET not in message


def test_in_the_sandbox_the_checkout_is_read_only_and_its_secrets_are_hidden(lab, server):
    (
        lab.write("data/a", "seen\n"),
        lab.write(".env", "A=hidden\n"),
        lab.write("sub/.env", "B=hidden"),
    )
    writing = f"echo x > data/a; echo x > {lab.root}/notes; touch new; git log --format=%s"
    prepare(
        lab, server, f"rm sub/.env; cat data/a .env {lab.root}/.env {lab.root}/sub/.env; {writing}"
    )
    before = checkout(lab)
    work(lab, worktree=True, sandbox=True)
    [said] = (e.content for e in lab.events if getattr(e, "name", "") == "run_command")
    assert "seen" in said and "Start" in said and "=hidden" not in said
    assert checkout(lab) == before and changed() == ["new"]


@pytest.mark.parametrize("folder", ["src/", ""])
def test_an_editable_install_imports_the_worktrees_code(lab, folder):
    lab.write(f"{folder}pkg/__init__.py", "WHOSE = 'checkout'\n")
    where = "package_dir={'': 'src'}, " if folder else ""
    lab.write("setup.py", f"import setuptools; setuptools.setup(name='p', {where}packages=['pkg'])")
    lab.write("pyproject.toml", ""), lab.write("sub/test.py", "import pkg; print(pkg.WHOSE)")
    commit_all()
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", ".venv"], check=True)
    pip = [".venv/bin/python", "-m", "pip", "install", "--no-index", "--no-build-isolation", "-e."]
    subprocess.run(pip, env=os.environ | {"PYTHONPATH": sysconfig.get_path("purelib")}, check=True)
    edit = f"sed -i s/checkout/worktree/ {folder}pkg/__init__.py"
    outcome = run(lab, edit, ".venv/bin/python sub/test.py", sandbox=True)
    assert results(outcome)[1] == "worktree" and "still import" not in lab.said()


def test_the_banner_names_what_the_worktree_cannot_have(lab):
    record = {"url": lab.root.as_uri(), "dir_info": {"editable": True}}
    lab.write(
        ".venv/lib/python3.11/site-packages/p-1.dist-info/direct_url.json", json.dumps(record)
    )
    git("clone", "-q", ".", other := lab.scratch / "other")
    git("-c", "protocol.file.allow=always", "submodule", "add", "-q", other), commit_all()
    assert run(lab, "touch new").warnings == [] and changed() == ["new"]
    assert "checkout's code: p-1" in lab.said() and "Submodules are empty" in lab.said()


def test_nothing_that_the_model_wrote_runs(lab, monkeypatch):
    script = f"#!/bin/sh\ntouch {lab.scratch}/ran\ncat\n"
    for name in ("tool", "git", "hooks/pre-commit", "hooks/reference-transaction"):
        lab.write(name, script).chmod(0o700)
    lab.write("hooks/post-index-change", script).chmod(0o700), commit_all()
    settings = ("filter.a=b.clean", "filter.a=b.smudge", "filter.lfs.clean", "core.fsmonitor")
    for name, value in (*((one, "./tool") for one in settings), ("core.hooksPath", "hooks")):
        git("config", name, value)
    monkeypatch.setenv("PATH", ".", prepend=os.pathsep)
    planted = f"printf '[core]\\nfsmonitor={lab.root}/tool\\n' >> nested/.git/config"
    outcome = run(
        lab,
        "printf '* filter=a=b\\nnotes filter=lfs\\n' > .gitattributes; echo two >> notes",
        f"{GIT} init -q nested; {planted}; echo gitdir: nested/.git > .git; touch new",
    )
    assert git_state(top()).startswith("git branch") and not (lab.scratch / "ran").exists()
    assert changed() == [".gitattributes", "new", "notes"] and "nested/" in str(outcome.warnings)
    assert "filters are not run in the worktree: a=b, lfs" in lab.said()


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="it needs git-lfs")
def test_lfs_files_are_whole_in_the_worktree_and_pointers_on_the_branch(lab):
    git("lfs", "install", "--local"), git("lfs", "track", "*.bin"), lab.write("a.bin", "whole")
    commit_all()
    assert results(run(lab, "cat a.bin | tee b.bin")) == ["whole"] and changed() == ["b.bin"]
    assert "oid sha256" in git("show", "stayer/a:b.bin")


def test_files_folders_and_links_can_take_each_others_places(lab):
    swap = "mv sub real; ln -s real sub; rm notes; mkdir notes; touch 'notes/a\nb' ./-x"
    assert run(lab, swap, "rm -r notes sub; touch notes; mkdir sub; touch sub/x").warnings == []
    assert len(subjects()) == 2 and not git("status", "--porcelain", cwd=top())


def test_a_sweep_is_one_commit_and_a_failed_tasks_is_marked(lab):
    sweep = {"description": "Sweep", "foreach": list("abc"), "run": "touch {item}"}
    assert run(lab, sweep, "touch half; false", parallel=3).status == "failed"
    assert subjects() == ["Sweep", "Unfinished: touch half; false"] and len(changed()) == 4


def test_a_commit_says_that_another_task_was_at_work(lab):
    seen = "until git log -1 --format=%s | grep -q First; do sleep 0.02; done; touch b"
    first = {"description": "First", "run": "touch a"}
    run(lab, {"id": "slow", "description": "Slow", "run": seen}, first | {"after": []}, parallel=2)
    assert subjects() == ["First", "Slow"] and "still running: slow" in git("log", "stayer/a")


def test_each_cycle_has_its_commit(lab, clock):
    run(lab, "echo x >> notes", every="1h", no_wait=True)
    clock.time = Agent(resume="a").show()["wake_at"]
    lab.resume(no_wait=True)
    assert subjects() == ["echo x >> notes"] * 2


def test_a_commit_that_fails_is_a_warning_and_the_next_has_its_work(lab):
    outcome = run(lab, "touch a; git checkout -qb other", "git checkout -q stayer/a")
    assert "A commit to stayer/a failed" in outcome.warnings[0] and changed() == ["a"]
    assert "failed" in (lab.dir / "a/report.md").read_text()


@pytest.mark.parametrize("is_done", [False, True])
@pytest.mark.parametrize(
    "word", ["update-ref refs", "worktree add", "read-tree", "update-index", "update-ref -m"]
)
def test_a_kill_in_any_git_call_repeats_and_loses_nothing(lab, word, is_done):
    """Git dies with the runner, either after its work, or before it and with its locks taken."""
    locks = "mkdir -p refs/heads/stayer; touch refs/heads/stayer/a.lock; for one in worktrees/*/"
    locks += "; do touch $one/index.lock $one/HEAD.lock; done"
    dying = f'{GIT} "$@"' if is_done else f"cd {lab.root}/.git; {locks}"
    once = f"mkdir {lab.scratch}/died && {{ {dying}; kill -9 $PPID; exit; }}"
    lab.program("git", f'case "$*" in *"{word}"*) {once};; esac; exec {GIT} "$@"')
    lab.plan(*({"description": name, "run": f"echo {name} >> notes"} for name in "AB"))
    assert lab.cli(*FLAGS, "--worktree").code == -9
    assert lab.cli(*FLAGS, "--worktree").code == 0 and subjects() == ["A", "B"]
    assert git("show", "stayer/a~:notes") == "one\nA" and not git("status", "-s", cwd=top())


def test_agents_that_start_together_from_different_folders_get_a_branch_each(lab):
    lab.plan({"run": "git branch --show-current > mine"})
    flags = ("--plan", "plan.json", "--worktree", "--json", "--dir")
    started = [lab.start(*flags, str(lab.scratch / f"store-{n % 3}")) for n in range(6)]
    names = {one.finish().json["branch"]["name"] for one in started}
    assert len(names) == 6 and all(git("show", f"{name}:mine") == name for name in names)


def test_a_deleted_worktree_is_made_again_and_a_moved_one_is_named(lab):
    run(lab, "touch a", "test -e a && test -e $HOME/go")
    git("worktree", "move", top(), moved := lab.scratch / "moved")
    with pytest.raises(UsageError, match=f"is now {moved}"):
        lab.resume()
    shutil.rmtree(moved), (lab.scratch / "go").touch()
    assert lab.resume().status == "completed" and "made from stayer/a" in lab.said()


def test_undo_is_a_commit_and_a_fork_has_its_own_branch(lab, server):
    prepare(lab, server, "touch a", "touch b")
    work(lab, worktree=True)
    Agent(resume="a").undo("t2")
    assert subjects() == ["Task 1", "Task 2", "Undo t2"] and changed() == ["a"]
    assert "own branch" in lab.cli("--fork", "a", "--id", "f").err
    server.will(sh("touch c"), done(), sh("touch d"), done())
    lab.run(resume="f"), Agent(resume="a").redo("t1")
    server.will(done())
    lab.resume()
    assert changed("f") == ["a", "c"] and changed() == ["a", "d"]


def test_deleting_keeps_the_branch_and_what_no_commit_has(lab):
    lab.write("data/a", "mine")
    lab.plan({"run": "touch a"}, {"run": f"mkdir build; touch build/b; echo >> notes; {HELD}"})
    running = lab.start(*FLAGS, "--worktree")
    until(lambda: list(lab.scratch.glob(".local/share/stayer/worktrees/*/ledger")))
    Agent(resume="a").stop(), running.finish()
    worktree, ran = top(), lab.cli("--delete", "a", "--yes")
    assert "No commit has these" in ran.out and "stayer/a stays" in ran.out
    assert sorted(tree(lab.dir / "a.undone/worktree")) == ["build", "build/b", "ledger", "notes"]
    assert not worktree.exists() and len(git("worktree", "list").splitlines()) == 1
    assert changed() == ["a"] and (lab.root / "data/a").read_text() == "mine"


def test_pruning_a_copy_of_the_project_leaves_the_originals_worktree(lab):
    run(lab, "touch a")
    worktree, copy = top(), shutil.copytree(lab.root, lab.root.with_name("copy"))
    assert Agent.prune(copy / "checkpoints") and worktree.exists()
    assert Agent.prune()[0].set_aside == () and not worktree.exists() and changed() == ["a"]


def test_git_state(lab):
    lab.write("notes", ""), lab.write("a\nb", "")
    assert git_state(lab.root / "sub") == "git branch main, 2 uncommitted changes"
    assert git_state(lab.scratch) == ""
    lab.program("git", f'case "$*" in *status*) exec sleep 60;; esac; exec {GIT} "$@"')
    assert git_state(lab.root) == "git branch main"


@pytest.mark.parametrize(
    "command",
    [
        "git add -A; git -c user.name=A -c user.email=a@example.org commit -qm Mine",
        "git clean -fd",
        "git clean -fdx",
        "git add -f data; touch -h data",
    ],
)
def test_a_merge_never_replaces_the_persons_data_with_its_link(lab, server, command):
    lab.write("data/only.bin", "The only copy")
    prepare(lab, server, f"echo two > notes; {command}")
    work(lab, worktree=True)
    assert changed() == ["notes"]
    Agent(resume="a").undo()
    git("merge", "stayer/a")
    assert (lab.root / "data/only.bin").read_text() == "The only copy"


def test_an_environment_is_known_by_its_content_and_not_its_name(lab):
    run(lab, "mkdir -p src/venv tools; touch src/venv/make.py tools/pyvenv.cfg tools/python")
    assert changed() == ["src/venv/make.py"]


def test_the_lock_of_a_running_command_is_left_alone(lab):
    lab.write(".git/hooks/pre-commit", "#!/bin/sh\ntouch began; sleep 3\n").chmod(0o755)
    mine = "echo two > notes; git -c user.name=A -c user.email=a@example.org commit -qam Mine"
    other = {"run": "until [ -e began ]; do sleep 0.1; done", "after": []}
    assert run(lab, mine, other, parallel=2).status == "completed" and subjects()[0] == "Mine"


def test_a_worktree_that_git_has_forgotten_is_named_and_kept(lab):
    run(lab, "touch a", "false")
    shutil.rmtree(lab.root / ".git/worktrees")
    with pytest.raises(UsageError, match="Move that folder aside"):
        lab.resume()
    assert (top() / "a").exists()


def test_at_a_limit_the_work_so_far_is_on_the_branch(lab, server, monkeypatch):
    lab.write("data/one", ""), lab.write(".venv/pyvenv.cfg", "")
    lab.write(".venv/bin/python", "").chmod(0o700)
    monkeypatch.setenv("PATH", str(lab.root / ".venv/bin"), prepend=os.pathsep)
    server.will(write("new", "1"), write("more", "2"), done())
    assert run(lab, {"description": "Write"}, max_steps=2).reason == "budget"
    assert subjects() == ["Unfinished: Write"] and changed() == ["new"]
    assert lab.resume(max_steps=9).exit_code == 0 and subjects()[1:] == ["Write"]
    first = server.requests[0].last
    assert "0 uncommitted changes" in first and "read-only: .venv, data" in first
    assert "not active" not in first
