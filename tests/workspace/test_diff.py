"""What is recorded, whose work it is, and how it is shown."""

import shutil
import signal
import subprocess

import pytest
from edits import FLAGS, changes, prepare, sh, work, write
from lab import HELD, tree, until
from scripted import call, done

from agent import Agent


def test_each_change_has_its_task(lab, server):
    lab.write("old", "1\n2\n"), lab.write("gone", "x\n")
    edit = call("edit_file", path="old", old="2", new="3")
    prepare(lab, server, write("sub/new", "n\n") + edit, "rm gone; touch brief; rm brief")
    work(lab)
    first = [("old", "modified", "t1"), ("sub/new", "added", "t1")]
    assert changes(lab) == [("gone", "deleted", "t2"), *first]
    assert changes(lab, "--task", "t1") == first
    assert "--- a/old\n+++ b/old\n@@ -1,2 +1,2 @@\n 1\n-2\n+3\n" in lab.cli("--diff").out
    assert lab.cli("--diff", "a", "--task", "t9").code == 2


def test_git_applies_the_diff(lab, server):
    for name, text in {
        "crlf": b"a\r\nb\r\n",
        "bare": b"a",
        "two words": b"a\n",
        "run": b"",
    }.items():
        lab.write(name, text)
    edits = r"printf 'a\r\nc\r\n' > crlf; echo b >> bare; echo é > 'two words'; chmod +x run"
    prepare(lab, server, f"{edits}; ln -s bare link; touch empty; echo x > $'new\\nline'")
    copy = shutil.copytree(lab.root, lab.scratch / "copy")
    work(lab)
    (printing := lab.start("--diff")).finish()
    subprocess.run(["git", "apply", printing.files[0]], cwd=copy, check=True)
    assert tree(copy) == tree(lab.root)


def test_a_persons_changes_are_not_the_agents(lab, server):
    prepare(lab, server, sh("touch one") + call("ask_user", question="Ready?"), "touch two")
    assert work(lab).reason == "question"
    lab.write("theirs", "")
    Agent(resume="a").tell("Yes")
    lab.resume()
    assert changes(lab) == [("one", "added", "t1"), ("two", "added", "t2")]


def test_nor_are_those_made_while_it_sleeps_or_only_uses_file_tools(lab, server):
    def meddle(_):
        lab.write("theirs", "")
        return done()

    server.will(write("own", ""), meddle)
    lab.run_task()
    assert changes(lab) == [("own", "added", "t")]


def test_it_shows_the_work_of_a_running_or_killed_agent(lab, server):
    prepare(lab, server, HELD)
    running = lab.start(*FLAGS)
    until(lab.ledger)
    assert changes(lab) == [("ledger", "added", "t1")]
    running.signal(signal.SIGKILL).finish()
    stored = lab.stored()
    assert "+started" in lab.cli("--diff").out and lab.stored() == stored


def test_tasks_that_ran_together_share_a_change(lab, server):
    meet = "touch {}; until [ -e a ] && [ -e b ]; do sleep 0.02; done; touch both"
    lab.plan(*({"id": name, "description": name, "after": []} for name in "ab"))
    server.rule = lambda seen: done() if seen.results else sh(meet.format(seen.task[-1]))
    work(lab, parallel=2)
    [both] = (one for one in Agent(resume="a").diff() if one["path"] == "both")
    assert both["shared"] and sorted(both["task_ids"]) == ["a", "b"]
    assert "# Several tasks were at work" in lab.cli("--diff", "a", "--task", "a").out


def test_commands_and_sweeps_that_a_model_adds_are_recorded(lab, server):
    one = call("add_task", description="One", run="touch one")
    prepare(
        lab, server, one + call("add_task", description="S", run="touch {item}", foreach=[1, 2])
    )
    single, sweep, member = (task["id"] for task in work(lab).tasks[1:4])
    assert changes(lab) == [("1", "added", sweep), ("2", "added", sweep), ("one", "added", single)]
    assert f"give --task {sweep}" in lab.cli("--diff", "a", "--task", member).err


def test_secrets_and_git_are_left_out(lab, server):
    secret = "made-up-0123456789"
    (
        lab.write(".env", f"LAB_TOKEN={secret}\nPLAIN=plain-value\n"),
        lab.write(".git/HEAD", "git-value"),
    )
    lab.write("config", f"token: {secret}\n")
    later = "printf 'made-up-%s' 9876543210"
    making = f"echo LATER_TOKEN=$({later}) >> .env; echo y >> config; echo y >> .git/HEAD"
    prepare(lab, server, f"{later} > early", making)
    work(lab)
    ran = lab.cli("--fork", "a", "--workspace", lab.scratch / "f", "--with-files")
    assert set(tree(lab.scratch / "f")) == {"plan.json"} and "config, early (it holds" in ran.err
    shown = lab.cli("--diff", "a").out + (lab.dir / "a/report.md").read_text()
    assert "-value" not in shown and secret not in shown and "made-up-98" not in shown


def test_the_reports_show_the_diffs_as_text(lab, server):
    hostile = "</pre><script>alert(1)</script>\n```\n# Title\n\x1b[2J\n"
    prepare(
        lab, server, write("<b>.txt", hostile) + sh("seq 100000 > long; head -c9 /dev/zero > z")
    )
    report = work(lab).report.read_text()
    assert "````diff\n# Not in the patch. Control" in report and "Cut short; --diff a has" in report
    page = Agent(resume="a").report().read_text()
    assert "+&lt;/pre&gt;&lt;script&gt;" in page and "<script" not in page and "<b>.txt" not in page
    printed = lab.cli("--diff").out
    assert "Binary files" in printed and "+100000" in printed
    assert "\x1b" not in report + page + printed


def test_with_no_history_it_says_why(lab, server):
    prepare(lab, server, "touch one")
    assert "History   off" in lab.cli(*FLAGS, "--no-history").err
    lab.plan({"run": "touch two"})
    lab.run(id="b", plan="plan.json")
    for name, cause in (("a", "--no-history"), ("b", "a plan's own commands")):
        for action in ("--diff", "--undo"):
            ran = lab.cli(action, name)
            assert ran.code == 2 and cause in ran.err
    assert not list(lab.dir.glob("*/history"))


def test_agents_that_are_kept_in_the_workspace_itself_are_left_out(lab, server):
    prepare(lab, server, "touch one", "touch two")
    assert work(lab, dir=".", protect="*.json").exit_code == 0
    assert [one["path"] for one in Agent(resume="a", dir=".").diff()] == ["one", "two"]


@pytest.mark.slow
@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: b"x" + data[1:]])
def test_damage_is_named_and_nothing_wrong_is_restored(lab, server, damage):
    lab.write("a", "old")
    prepare(lab, server, "echo new > a")
    work(lab)
    pack = min(lab.dir.glob("a/history/*"))
    pack.write_bytes(damage(pack.read_bytes()))
    assert pack.name in lab.cli("--health").out
    ran = lab.cli("--undo", "a", "--yes")
    assert pack.name in ran.out + ran.err and (lab.root / "a").read_text() == "new\n"
    server.will(done())
    assert lab.cli("--redo", "a", "t1").code == 0 == lab.cli("--resume").code


def test_the_credentials_in_a_home_folder_are_left_out(lab, server, monkeypatch):
    monkeypatch.setenv("HOME", str(lab.root))
    monkeypatch.setenv("XDG_STATE_HOME", str(lab.scratch))
    lab.write(".ssh/id_ed25519", "key"), lab.write(".netrc", "key"), lab.write(".sshrc", "")
    prepare(lab, server, "true")
    work(lab)
    Agent(resume="a").fork(workspace=lab.scratch / "f", with_files=True)
    assert set(tree(lab.scratch / "f")) == {"plan.json", ".ssh", ".sshrc"}


def test_a_damaged_block_does_not_stop_the_search_for_a_new_secret(lab, server):
    prepare(lab, server, "true", "true")
    work(lab, max_steps=2)
    pack = min(lab.dir.glob("a/history/*"))
    pack.write_bytes(b"x" + pack.read_bytes()[1:])
    assert lab.resume(max_steps=9, api_key_command="printf made-up-%s key").exit_code == 0


def test_what_a_patch_cannot_hold_is_in_comments_and_the_rest_applies(lab, server):
    for name in ("a", "latin", "gone", "relinked"):
        lab.write(name, b"\0" if name in ("gone", "relinked") else "a\n")
    making = [
        r"printf 'caf\xe9\n' > latin; printf '1%%\r2%%\n' > log; printf '\e[2J' > screen",
        "head -c 5000001 /dev/zero | tr '\\0' x > big; rm gone; ln -sf a relinked",
        r"mkdir -p node_modules/x __pycache__; printf '\0' > __pycache__/m.pyc",
        "printf 'ghp_%s\\n' aB3dE6gH9jK2mN5pQ8sT1vW4yZ7bC0eF3hJ6 > token",
    ]
    exact = "echo é >> a; touch empty; echo z > z"
    prepare(lab, server, "; ".join((*making, exact)))
    copy, expected = (shutil.copytree(lab.root, lab.scratch / name) for name in ("copy", "same"))
    subprocess.run(exact, shell=True, cwd=expected, check=True)
    work(lab)
    ran = (printing := lab.start("--diff")).finish()
    subprocess.run(["git", "apply", printing.files[0]], cwd=copy, check=True)
    assert tree(copy) == tree(expected)
    left = "__pycache__/m.pyc, big, gone, latin, log, node_modules, relinked, screen, token"
    assert f"`git apply` skips: {left}." in ran.err
    assert "# +1%\\r2%\n" in ran.out and "\x1b" not in ran.out and "aB3dE6" not in ran.out


def test_what_needs_a_deletion_that_the_patch_lacks_is_in_comments_too(lab, server):
    for name, content in {"data": b"\0", "old/blob": b"\0", "text": b"t\n", "z": b"z\n"}.items():
        lab.write(name, content)
    exact = "echo more >> z; rm text; mkdir text; echo t > text/t"
    prepare(lab, server, f"rm -r data old; mkdir data; echo t > data/t; ln -s z old; {exact}")
    copy, expected = (shutil.copytree(lab.root, lab.scratch / name) for name in ("copy", "same"))
    subprocess.run(exact, shell=True, cwd=expected, check=True)
    work(lab)
    ran = (printing := lab.start("--diff")).finish()
    subprocess.run(["git", "apply", printing.files[0]], cwd=copy, check=True)
    assert tree(copy) == tree(expected) and "skips: data, data/t, old, old/blob." in ran.err
