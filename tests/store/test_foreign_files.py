"""`--dir` may hold the user's files. Stayer never moves, overwrites or deletes one."""

import json

import pytest

from agent import Agent, UsageError

TRUE = {"run": "true"}


def files(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize(
    "name",
    [
        "results/data.csv",
        "results/report.md",
        "results/log.jsonl",
        "results/outputs/plot.txt",
        "results/journal/monday.txt",
        "results/journal/2024.jsonl",
        "results/.hidden",
        "results/lease.pdf",
        "results/reserve",
        "results/scheduler/slurm/submit.sh",
        "results_2024.json",
        "results",
    ],
)
def test_a_new_agent_does_not_adopt_what_is_there(lab, name):
    lab.write(f"project/{name}", "mine\n")
    with pytest.raises(UsageError, match="is not Stayer's"):
        lab.run(id="results", dir="project", plan=lab.plan(TRUE))
    with pytest.raises(UsageError, match="no agent"):
        Agent(resume="results", dir="project").delete()
    assert Agent.prune("project") == [] and files(lab.root / "project") == {name: b"mine\n"}


@pytest.mark.parametrize("action", [["--prune"], ["--delete", "a"]])
def test_deleting_keeps_and_names_what_the_user_has_added(lab, action):
    lab.run(id="a", plan=lab.plan({"run": "echo out"}))
    added = ["a/data.csv", "a/outputs/plot.png", "a/journal/notes.txt", "a/lease.pdf"]
    added.append("a/mine/report.md")
    for name in added:
        lab.write(f"checkpoints/{name}", "mine")
    lab.write("checkpoints/a_2024.json", (lab.dir / "a.json").read_bytes())
    deleted = lab.cli(*action, "--yes")
    assert deleted.code == 0 and "a/data.csv" in deleted.out and "a_2024.json" in deleted.out
    assert sorted(files(lab.dir)) == sorted([*added, "a_2024.json"])
    assert Agent.list() == []


@pytest.mark.parametrize("number", ["0007", "10007"])
def test_deleting_removes_a_backup_that_was_left_half_written(lab, number):
    lab.run(id="a", plan=lab.plan(TRUE))
    lab.write(f"checkpoints/.a_{number}.json.0123abcd.tmp", "{")
    Agent(resume="a").delete()
    assert files(lab.dir) == {}


def test_an_agent_is_deleted_whole_and_a_folder_that_was_there_stays(lab):
    (lab.dir / "b").mkdir(0o755, parents=True)
    for name in "ab":
        lab.run(id=name, plan=lab.plan({"run": "echo out"}))
        Agent(resume=name).report()
        Agent(resume=name).tell("More")
        min(lab.dir.glob(f"{name}_*.json")).write_text("garbled")
        assert Agent(resume=name).delete().kept == ()
    assert list(lab.dir.rglob("*")) == [lab.dir / "b"]


@pytest.mark.parametrize("content", ['{"total": 7}', "[1, 2]", '{"a": 1}\n{"a": 2}\n', ""])
def test_files_named_like_backups_outlast_rotation_resuming_and_pruning(lab, content):
    lab.write("content", content)
    names = ["sales_2024.json", "sales_0004.json"]
    lab.plan({"run": "".join(f"cp content {name}; " for name in names)}, *[TRUE] * 5)
    flags = {"id": "sales", "dir": ".", "plan": "plan.json", "keep": 2}
    assert lab.run(**flags, max_jobs=4).reason == "budget"
    assert [one.faults for one in Agent.health(".")] == [()]
    assert lab.run(**flags, max_jobs=9).exit_code == 0
    assert json.loads((lab.root / "sales.json").read_text())["checkpoint"]["number"] < 20
    assert len(list(lab.root.glob("sales_*.json"))) == 4
    [removed] = Agent.prune(".")
    assert sorted(path.name for path in removed.kept) == sorted(names)
    assert {p.name: p.read_text() for p in lab.root.glob("sales*")} == dict.fromkeys(names, content)


def test_a_backup_that_a_command_has_written_over_is_not_rotated_out(lab):
    lab.plan({"run": "echo '[1]' > frame_0001.json"}, *[TRUE] * 3)
    assert lab.run(id="frame", dir=".", plan="plan.json", keep=2).exit_code == 0
    lab.write("frame.json", "[2]")
    Agent(resume="frame", dir=".").delete()
    kept = {path.name: path.read_text() for path in lab.root.glob("frame*")}
    assert kept == {"frame_0001.json": "[1]\n", "frame.json": "[2]"}


def test_an_empty_private_file_is_no_backup(lab):
    lab.run(id="sales", plan=lab.plan(TRUE))
    (lab.dir / "sales_2025.json").touch(0o600)
    Agent.prune()
    assert files(lab.dir) == {"sales_2025.json": b""}


def test_a_users_own_files_are_not_taken_for_a_memory(lab):
    mine = {"users/al/history.jsonl": b'{"order":1}\n', "users/al/memory.json": b'{"mine":1}'}
    for name, data in mine.items():
        lab.write(f"checkpoints/{name}", data)
    assert lab.cli("--user", "al", "--forget", "--yes").code == 2
    assert lab.piped("Hello\n", "--user", "al", "--chat").code == 2
    assert files(lab.dir) == mine
