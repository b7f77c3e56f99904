"""--hide on the real bubblewrap and git: no request to the model has a hidden file's content."""

import io
import os
import shutil
import subprocess

import pytest
from edits import sh, write
from lab import tree
from PIL import Image
from scripted import call, done

from agent import Agent, Answer, UsageError, tool
from agent.testing import ScriptedModel

pytestmark = pytest.mark.slow
DATA = "Zelda has the measles"
GIT = "git -c user.name=A -c user.email=a@example.org"
FLAGS = ("--id", "a", "--plan", "plan.json")
READ_GIT = "git log -p --all; git cat-file --batch-all-objects --batch; git show HEAD:a.csv"


@pytest.fixture(autouse=True)
def nothing_leaks(lab, server, monkeypatch):
    monkeypatch.delenv("STAYER_SANDBOX")
    lab.write("a.csv", DATA)
    lab.one_task()
    yield
    assert not [request.last for request in server.requests if "measles" in request.text]


@pytest.fixture
def work(lab, server):
    """Has a model make calls, or run commands. Returns what it is told of each."""

    def work(*steps, hide="*.csv", tools=(), **options):
        server.will(*(sh(one) if isinstance(one, str) else one for one in steps), done())
        assert lab.run_task(*tools, hide=hide, **options).exit_code == 0, lab.said()
        return [request.last for request in server.requests[1:]]

    return work


def shell(command):
    return subprocess.check_output(["sh", "-ec", command], text=True)


def test_no_file_tool_reaches_a_hidden_file_or_folder(lab, server, work):
    Image.new("RGB", (2, 2)).save(image := io.BytesIO(), "PNG")
    lab.write("scans/Zelda.png", image.getvalue())
    lab.write("line\nfeed/b.csv", DATA)
    (lab.root / "alias").symlink_to("a.csv")
    before = tree(lab.root, ("checkpoints", "__pycache__"))
    *refused, found, listed = work(
        call("read_file", path="a.csv"),
        call("read_file", path="alias"),
        call("read_file", path="line\nfeed/b.csv"),
        call("view_image", path="scans/Zelda.png"),
        call("edit_file", path="a.csv", old="Zelda has the mumps", new=""),
        call("search_files", text="has", path="a.csv"),
        call("list_files", path="scans"),
        write("a.csv", "x"),
        write("scans/new", "x"),
        call("search_files", text="zelda"),
        call("list_files"),
        hide=["*.csv", "scans/**"],
    )
    assert all("is private" in one for one in refused) and "found in 0" in found
    assert "a.csv (private)" in listed and "Zelda" not in listed + server.requests[0].text
    assert tree(lab.root, ("checkpoints", "__pycache__")) == before


def test_a_command_can_neither_read_nor_change_nor_move_them(lab, work):
    names = ["a.csv", "x/y/b.csv", "data/c", "node_modules/p/d.csv", "__pycache__/e.csv"]
    for name in names:
        lab.write(name, DATA)
    work(
        "grep -r Zelda .; ln a.csv hard; cp a.csv copy; ln -s a.csv soft; cat hard copy soft",
        "mv x/y x/z; mv x w; mv data open; echo x > a.csv; touch data/pyvenv.cfg x/pyvenv.cfg",
        "grep -r Zelda .; rm -rf ./*; echo end",
        hide=["*.csv", "data"],
    )
    assert [(lab.root / name).read_text() for name in names] == [DATA] * 5
    assert "csv" not in lab.cli("--diff", "a").out.replace("+a.csv", "")
    assert lab.cli("--undo", "a", "--yes").code == 0
    assert [(lab.root / name).read_text() for name in names] == [DATA] * 5


@pytest.mark.parametrize(
    "options", [{"protect": "*.txt"}, {"history_file_mb": 1e-5}, {"writable": "data/deep"}]
)
def test_no_other_mount_shows_a_part_of_a_hidden_folder(lab, work, options):
    for name in ("data/deep/b.txt", "data/deep/other", "data/AGENTS.md", "data/sub/.git/HEAD"):
        lab.write(name, DATA)
    assert work("grep -r Zelda data; ls -A data | wc -l", hide="data", **options)[0].endswith("0\n")
    assert ("has no effect" in lab.said()) == ("writable" in options)


def test_what_a_hidden_link_led_to_stays_hidden_once_the_link_is_gone(lab, server):
    outside = lab.write("../home/set/one", DATA)
    lab.write("real.txt", DATA), lab.write("inner.txt", DATA), lab.write("data/own", DATA)
    for link, target in {"b.csv": "real.txt", "data/link": "../inner.txt"}.items():
        (lab.root / link).symlink_to(target)
    (lab.root / "c.csv").symlink_to(outside.parent)
    look = sh(f"cat real.txt inner.txt {outside}; rm -f b.csv c.csv; ln -sfn . d.csv; ls real.txt")
    server.will(look, look, call("read_file", path="real.txt"), look, done())
    assert lab.run_task(hide=["*.csv", "data"], max_steps=3).exit_code == 3
    assert not os.path.lexists(lab.root / "b.csv") and lab.resume(max_steps=9).exit_code == 0
    assert "is private" in server.requests[-2].last and "\nreal.txt" in server.requests[-1].last


def test_a_file_that_appears_later_is_hidden_from_the_very_next_call(lab, work):
    for number in range(3000):  # so that a search takes long enough to be put off
        lab.write(f"many/{number % 300}/{number}", "")

    @tool
    def export(name: str):
        lab.write(name, DATA)

    steps = [(call("export", name=f"many/{n}/b.csv"), f"wc -c many/{n}/b.csv") for n in range(3)]
    said = work("true", *sum(steps, ()), call("read_file", path="many/2/b.csv"), tools=[export])
    assert [one.split()[3] for one in said[2::2]] == ["0"] * 3 and "is private" in said[-1]


def test_too_many_matches_are_refused_at_the_start_and_pause_a_run(lab, server):
    server.will(sh("seq -f %g.csv 1000 | xargs touch"), sh("cat a.csv"), done())
    paused = lab.cli(*FLAGS, "--hide", "*.csv")
    assert paused.code == 3 and "Hide whole folders" in paused.err
    refused = lab.cli("--resume", "a")
    assert refused.code == 2 and "1,001 paths" in refused.err
    assert lab.cli("--resume", "a", "--hide", "a.csv").code == 0


def test_the_banner_names_the_patterns_and_a_typo_and_off_clears_them(lab, server):
    server.will(sh("true"), sh("wc -c < a.csv"), sh("wc -c < a.csv"), done())
    first = lab.cli(*FLAGS, "--hide", "*.csv", "dta", "--max-steps", "1").err
    assert "Hidden" in first and "*.csv, dta" in first
    assert "--hide dta matches no file" in first and "*.csv matches no" not in first
    assert "*.csv, dta" in lab.cli("--resume", "a", "--max-steps", "2").err
    assert lab.cli("--resume", "a", "--hide", "off", "--max-steps", "9").code == 0
    assert [one.split()[-1] for one in server.requests[-1].results[1:]] == ["0", str(len(DATA))]
    assert "--hide ../x: that is outside" in lab.cli("--resume", "a", "--hide", "../x").err


@pytest.mark.parametrize("lack", ["--no-sandbox", "STAYER_SANDBOX", "bwrap"])
@pytest.mark.parametrize("is_a_resume", [False, True])
def test_it_needs_the_sandbox(lab, server, monkeypatch, lack, is_a_resume):
    flags = (*FLAGS, "--hide", "*.csv", "--yes", "--max-steps", "1")
    if is_a_resume:
        server.will(sh("true"))
        assert lab.cli(*flags).code == 3
        flags = ("--resume", "a", "--max-steps", "9")
    if lack == "bwrap":
        lab.program("bwrap", "exit 1")
    monkeypatch.setenv("STAYER_SANDBOX", "off" if lack == "STAYER_SANDBOX" else "on")
    ran = lab.cli(*flags, *[lack] * lack.startswith("--"))
    assert ran.code == 2 and "--hide needs the sandbox" in ran.err
    assert len(server.requests) == is_a_resume


@pytest.mark.parametrize("waiver", [{"yes": True}, {"allow": "cat *"}])
@pytest.mark.parametrize(
    ("task", "step"),
    [
        ({}, sh("cat a.csv", outside=True)),
        ({"sandbox": False}, sh("cat a.csv")),
        ({"executor": "slurm"}, sh("cat a.csv")),
        ({"sandbox": False}, call("add_task", description="x", run="cat a.csv")),
        (
            {"sandbox": False},
            call("add_task", description="x", run="cat {item}", foreach=["a.csv"]),
        ),
    ],
)
def test_no_command_of_a_models_runs_unconfined_unasked(lab, server, waiver, task, step):
    for name in ("sbatch", "squeue", "scancel", "sacct"):
        lab.program(name, "exit 1")
    server.will(step, done(), done())
    outcome = lab.run_task(task=task, hide="*.csv", **waiver)
    assert (outcome.exit_code, outcome.reason) == (3, "approval")
    assert [one["scope"] for one in lab.state()["requests"]] == [None]  # so there is no "always"


def test_an_earlier_always_no_longer_counts_and_an_approval_does(lab, server):
    server.will(*(sh(f"touch {name}", outside=True) for name in ("one", "two")), done())
    always = Answer(approved=True, always=True)
    assert lab.run_task(max_steps=1, on_request=lambda _: always).reason == "budget"
    assert (lab.root / "one").exists() and lab.state()["always_allowed"]
    assert lab.resume(hide="*.csv", max_steps=9).reason == "approval"
    assert not (lab.root / "two").exists() and lab.cli("--approve", "a").code == 0
    assert lab.resume().exit_code == 0 and (lab.root / "two").exists()


def test_a_check_cannot_read_them_and_a_plans_command_can(lab, server):
    lab.plan({"id": "own", "run": "wc -c < a.csv > size"}, {"id": "t", "description": "Do it"})
    server.will(done())
    ran = lab.cli(*FLAGS, "--hide", "*.csv", "--check", "test ! -s a.csv")
    assert ran.code == 0 and "These can read hidden files" in ran.err
    assert int((lab.root / "size").read_text()) == len(DATA)


def test_yes_does_not_let_a_plans_command_run_the_models_code(lab, server):
    lab.plan({"id": "t", "description": "Do it"}, {"run": "sh job.sh", "after": ["t"]})
    server.will(write("job.sh", "cat a.csv | tee seen"), done())
    assert lab.cli(*FLAGS, "--hide", "*.csv", "--yes").code == 3
    assert not (lab.root / "seen").exists()


def test_a_sweep_takes_neither_items_nor_inputs_from_them(lab, server, work):
    lab.write("a.csv", f"note\n{DATA}\n")
    items, inputs = work(
        call("add_task", description="See {item}", foreach="a.csv"),
        call("add_task", description="See", inputs=["a.csv"]),
    )
    assert items.startswith("Error") and inputs.startswith("Error")
    lab.plan({"description": "See {item.note}", "foreach": "a.csv"})
    ran = lab.cli("--plan", "plan.json", "--hide", "*.csv", "--repairs", "0")
    assert ran.code == 1 and "--hide covers a.csv" in ran.err


@pytest.mark.parametrize("hide", ["*.md", "*.csv"])
def test_instructions_and_skills_that_are_hidden_are_left_out(lab, work, hide):
    for name in ("AGENTS.md", ".agents/skills/one/SKILL.md"):
        lab.write(name, DATA)
        if hide == "*.csv":
            (lab.root / name).unlink()
            (lab.root / name).symlink_to(lab.root / "a.csv")
    work(hide=hide)
    assert lab.said().count("is left out: --hide covers it") == 2


def test_the_history_has_no_content_of_theirs_and_no_name_in_their_folder(lab, work):
    @tool
    def export():
        lab.write("a.csv", f"{DATA} again"), lab.write("data/Zelda", DATA)

    lab.write("data/old", DATA)
    work(call("export"), tools=[export], hide=["*.csv", "data"])
    shown = lab.cli("--diff", "a").out
    assert "--hide covers it" in shown and "Zelda" not in shown


def test_a_fork_cannot_read_the_originals(lab, server, work):
    work()
    (copy := lab.root.with_name("copy")).mkdir()
    assert lab.cli("--fork", "a", "--id", "b", "--workspace", str(copy)).code == 0
    server.will(sh(f"wc -c < {lab.root}/a.csv"), done())
    assert lab.cli("--redo", "b", "t").code == 0 and lab.cli("--resume", "b").code == 0
    assert server.requests[-1].last == "exit code 0\n0\n"


@pytest.mark.parametrize(
    "past",
    [
        "git add a.csv; commit",
        "git add a.csv; commit; git rm -q --cached a.csv; commit; echo more >> a.csv",
        "git add a.csv; echo more >> a.csv",
        "git add a.csv; git reset -q",
        f"{GIT} stash -qu -- a.csv; git stash pop -q; echo more >> a.csv",
        "git checkout -qb other; git add a.csv; commit; git checkout -q -; git branch -qD other",
        "mv a.csv old; git add old; commit; mv old a.csv",
        "git add a.csv; commit; mkdir -p .git/lfs/objects; cp a.csv .git/lfs/objects/0",
        "mkdir sub; mv a.csv sub; cd sub; git init -q; git add .; commit; rm a.csv",
    ],
)
def test_a_repository_that_ever_held_one_is_hidden(lab, work, past):
    shell(f"commit() {{ {GIT} commit -qm x --allow-empty; }}; git init -q; commit; {past}")
    is_nested = (lab.root / "sub").exists()
    said, searched = work(
        f"cd sub; {READ_GIT}; git -C .git/.. --git-dir=.git status; grep -r Zelda .git",
        call("search_files", text="zelda", path=".git"),
    )
    assert "is hidden too" in said and "is private" in searched
    assert f"{'/sub' * is_nested}/.git too, since it holds" in lab.said()


def test_git_works_until_a_hidden_file_is_committed(lab, work):
    @tool
    def commit():
        shell(f"git add a.csv; {GIT} commit -qm two")

    shell(f"git init -q; git add plan.json; {GIT} commit -qm one")
    before, _, after = work("git log --format=%s", call("commit"), READ_GIT, tools=[commit])
    assert before == "exit code 0\none\n" and "is hidden too" in after
    assert "since it holds a.csv" in lab.said() and shell("git status -s a.csv") == ""


@pytest.mark.parametrize("is_tracked", [False, True])
@pytest.mark.parametrize("place", ["main/sub", "linked/sub"])
def test_the_other_checkouts_and_their_git_folder_are_covered(lab, work, place, is_tracked):
    home = lab.scratch
    lab.write("../home/main/sub/code.py", ""), lab.write("../home/main/sub/a.csv", DATA)
    added = "." if is_tracked else "sub/code.py"
    shell(f"cd ~/main; git init -q; git add {added}; {GIT} commit -qm one")
    shell("cd ~/main; git worktree add -q ../linked; cp sub/a.csv ../linked/sub")
    status, _ = work(
        "git status",
        f"cat ~/*/sub/a.csv; cd ~/main; {READ_GIT}; cd ../linked; {READ_GIT}",
        hide="./a.csv",
        workspace=home / place,
    )
    assert status.startswith("exit code 128" if is_tracked else "exit code 0")


def test_a_repository_that_git_cannot_search_is_hidden(lab, work):
    shell(f"git init -q; git add a.csv; {GIT} commit -qm one")
    lab.program("git", f'case "$*" in *diff-tree*) exit 1;; esac; exec {shutil.which("git")} "$@"')
    assert "is hidden too" in work(READ_GIT)[0] and "could not search" in lab.said()


def test_a_chat_has_it_too_and_its_commands_need_an_explicit_sandbox(lab):
    model = ScriptedModel([("read_file", {"path": "a.csv"}), "I cannot"])
    assert Agent(model=model, builtins=["read_file"], hide="*.csv").chat("Read") == "I cannot"
    assert "is private" in str(model.requests[-1]) and DATA not in str(model.requests)
    with pytest.raises(UsageError, match="--hide needs the sandbox"):
        Agent(model=model, builtins=["run_command"], hide="*.csv").chat("Read")


@pytest.mark.parametrize("ignored", ["", "a.csv"])
def test_a_worktree_hides_the_file_in_the_persons_checkout_too(lab, server, work, ignored):
    lab.write(".gitignore", ignored)
    shell(f"git init -q; git add -A; {GIT} commit -qm Start")
    original = lab.root / "a.csv"
    reads = [call("read_file", path=path) for path in ("a.csv", str(original))]
    work(f"cat a.csv {original}; {READ_GIT}; echo new > made", *reads, worktree=True)
    assert "hidden from you, and read as empty: *.csv" in server.requests[0].system
    assert shell("git diff --name-only HEAD stayer/a") == "made\n" and original.read_text() == DATA


def test_a_model_can_commit_in_its_worktree(lab, work):
    shell(f"git init -q; git add plan.json; {GIT} commit -qm Start")
    commit = f"echo new > made; git add made; {GIT} commit -qm Mine"
    work(commit, "echo more > made", hide=None, worktree=True, writable=".git")
    assert shell("git log --format=%s stayer/a").split("\n")[:3] == ["Do it", "Mine", "Start"]


def test_a_worktree_copies_nothing_private_and_commits_nothing_hidden(lab, server, work):
    lab.write(".gitignore", "data/\nlatest\n*.csv\n")
    lab.write("data/patient", DATA), lab.write("data/deep/.env", f"NOTE='{DATA}'")
    lab.write("data/other", "")
    (lab.root / "latest").symlink_to("data/patient")
    shell(f"git init -q; git add .gitignore; {GIT} commit -qm Start")
    steps = "cat latest data/deep/.env; echo made > new.secret", call("read_file", path="latest")
    work(*steps, hide=["data/patient", "*.secret"], worktree=True)
    assert shell("git diff --name-only HEAD stayer/a") == "" and "new.secret" in lab.said()


def test_the_history_leaves_out_what_a_hidden_link_leads_to(lab, work):
    lab.write("raw/one", DATA)
    (lab.root / "patients").symlink_to("raw")
    work("touch made", hide="patients")
    Agent(resume="a").fork(id="b", workspace=lab.scratch / "copy", with_files=True)
    assert (lab.scratch / "copy/made").exists() and not (lab.scratch / "copy/raw/one").exists()


def test_yes_still_covers_a_host_and_other_variables_stay(work, monkeypatch):
    monkeypatch.setenv("TRUSTED_PROXIES", "mine")
    command = call("run_command", command="echo $TRUSTED_PROXIES", hosts=["files.test"])
    assert work(command, yes=True) == ["exit code 0\nmine\n"]
