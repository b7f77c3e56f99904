"""What release efdb4d8 stores, run here from git's history, goes on in this one."""

import shutil

import pytest
from lab import HELD, until
from scripted import call, done

pytestmark = pytest.mark.slow
RELEASE = "efdb4d8"
TOKEN = "ghp_" + "a1B2c3D4e5F6" * 3


@pytest.mark.parametrize("dir", ["checkpoints", "runs/agents", "."])
def test_an_undo_in_a_copy_leaves_the_original_alone(lab, server, start_release, dir):
    notes = lab.write("notes.txt", "old\n")
    lab.one_task()
    server.will(call("write_file", path="notes.txt", content="new\n"), done())
    assert start_release("--dir", dir).wait() == 0
    copy = shutil.copytree(lab.root, lab.scratch / "copy")
    undo = ("--undo", "a", "--yes", "--dir", str(copy / dir))
    refused = lab.cli(*undo)
    assert refused.code == 2 and "in a copy" in refused.err
    assert lab.cli(*undo, "--workspace", str(copy)).code == 0
    assert (notes.read_text(), (copy / "notes.txt").read_text()) == ("new\n", "old\n")


@pytest.mark.parametrize("change", [None, "data/own.csv", "data/linked/set.csv"])
@pytest.mark.parametrize("pattern", ["data", "*.csv", "data/linked"])
def test_a_linked_subfolder_is_no_change_to_a_protected_one(lab, start_release, pattern, change):
    lab.write("data/own.csv", "1")
    (lab.scratch / "shared").mkdir()
    (lab.root / "data/linked").symlink_to(lab.scratch / "shared")
    lab.write("data/linked/set.csv", "1")
    lab.plan({"run": HELD, "check": "true"})
    old = start_release("--protect", pattern)
    until(lab.ledger)
    old.kill()
    old.wait()
    (lab.dir / "a/lease").unlink()  # so as not to wait for it to expire
    if change:
        lab.write(change, "2")
    lab.release()
    was_watched = "data/linked/set.csv" if pattern == "data/linked" else "data/own.csv"
    reason = lab.cli("--resume", "a", "--json").json["reason"]
    assert (reason == "protected") == (change == was_watched), reason


def test_a_plan_that_holds_a_token_goes_on(lab, start_release):
    lab.plan({"run": f"echo {TOKEN} >> ledger"}, {"run": f"echo 2 {TOKEN} >> ledger"})
    assert start_release("--max-jobs", "1").wait() == 3
    assert lab.cli("--resume", "a", "--max-jobs", "9").code == 0
    assert lab.ledger() == [TOKEN, f"2 {TOKEN}"] and lab.cli("--health").code == 0


def test_a_call_that_holds_a_token_goes_on(lab, server, start_release):
    lab.write("key.txt", TOKEN)
    lab.one_task()
    server.will(call("read_file", path="key.txt"), call("gated", text=TOKEN), done())
    assert start_release("--tools", "tools.py").wait() == 3
    assert lab.cli("--approve", "a").code == 0
    assert lab.cli("--resume", "a").code == 0
    assert lab.ledger() == [TOKEN] and lab.cli("--health").code == 0
