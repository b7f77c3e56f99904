"""A file tool changes a file unasked only if its old content can be restored."""

import pytest
from edits import prepare, sh, work, write
from scripted import Say, call, done

from agent import Agent, Pause

SECRET = "made-up-0123456789"
EDIT = call("edit_file", path="file", old="old", new="new")


def run(lab, **options):
    return lab.run(id="a", plan="plan.json", **options)


@pytest.mark.parametrize(
    ("text", "change", "options", "cause"),
    [
        ("old" + "x" * 2000, write("file", "new"), {"history_file_mb": 0.001}, "--history-file-mb"),
        ("old" + "x" * 9000, EDIT, {"history_mb": 0.01}, "past half of --history-mb"),
        (f"old {SECRET}", EDIT, {}, "it holds a secret"),
    ],
    ids=["large", "budget", "secret"],
)
def test_it_asks_and_the_request_outlasts_a_restart(lab, server, text, change, options, cause):
    file = lab.write("file", text)
    lab.write(".env", f"LAB_TOKEN={SECRET}\n")
    prepare(lab, server, change)
    [request] = run(lab, **options).requests
    assert f"{cause}). Change it?" in request["question"] and request["kind"] == "call"
    assert lab.resume().requests == [request] and file.read_text() == text
    Agent(resume="a").approve()
    assert lab.resume().exit_code == 0 and file.read_text().startswith("new")


def test_a_denial_leaves_the_file_and_reaches_the_model(lab, server):
    file = lab.write("file", "old" * 1000)
    prepare(lab, server, write("file", "new"))
    run(lab, history_file_mb=0.001)
    lab.cli("--deny", "a")
    assert lab.resume().exit_code == 0 and file.read_text() == "old" * 1000
    assert "The person denied this call" in lab.journal()


def test_nobody_is_asked_about_a_call_that_would_fail(lab, server):
    lab.write("file", "other" * 1000)
    prepare(lab, server, EDIT)
    assert run(lab, history_file_mb=0.001).exit_code == 0 and "`old` is not in" in lab.journal()


@pytest.mark.parametrize("options", [{"yes": True}, {"history": False}])
def test_yes_and_no_history_loosen_it(lab, server, options):
    file = lab.write("file", "old" * 1000)
    prepare(lab, server, write("file", "new"))
    assert run(lab, history_file_mb=0.001, **options).exit_code == 0 and file.read_text() == "new"
    assert ("cannot be restored" in lab.said()) == ("yes" in options)


def test_a_file_among_installed_packages_is_stored_first(lab, server):
    lab.write("env/pyvenv.cfg", "")
    names = ("env/lib/a.py", "node_modules/b/index.js")
    files = [lab.write(name, "old") for name in names]
    prepare(lab, server, *(write(name, "new") for name in names), write("env/new/c.py", ""))
    assert run(lab).exit_code == 0 and Agent(resume="a").undo().restored == names
    assert [file.read_text() for file in files] == ["old", "old"]
    assert not (lab.root / "env/new/c.py").exists()


def test_it_asks_if_the_stored_copy_is_damaged(lab, server):
    def damage(_):
        [pack] = lab.dir.glob("a/history/*")
        pack.write_bytes(b"x" + pack.read_bytes()[1:])
        return EDIT

    lab.write("file", "old")
    prepare(lab, server, damage)
    assert "its stored copy was damaged" in run(lab).detail


def test_a_chat_asks_before_it_changes_a_file_and_not_before_it_makes_one(lab, server):
    file = lab.write("file", "old")
    server.will(write("made", "new"), EDIT, Say("Done"))
    agent = Agent(user="ann", builtins=["write_file", "edit_file"])
    with pytest.raises(Pause, match="a chat keeps no file history"):
        agent.chat("Edit it")
    assert file.read_text() == "old" and (lab.root / "made").exists()


def test_the_drafts_of_one_task_do_not_push_out_what_came_before(lab, server):
    file = lab.write("file", "old")
    prepare(lab, server, "touch first")
    lab.plan(*({"id": name, "description": "Work"} for name in ("t1", "t2", "t3")))
    for _ in range(2):
        server.will(*(sh(f"head -c 1{n}000 /dev/urandom > file") for n in range(8)), done())
    work(lab, history_mb=0.1)
    assert Agent(resume="a").undo("t3").restored == ("file",) and file.stat().st_size == 17_000
    assert Agent(resume="a").undo().removed == ("first",) and file.read_text() == "old"
