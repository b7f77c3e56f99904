"""Any one file, however harmed, is repaired with a message or refused with nothing overwritten."""

import gzip
import json
import shutil
import signal

import pytest
from lab import until
from scripted import Stall, call, done

from agent import Agent, UsageError

HARMS = {
    "deleted": None,
    "emptied": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "cut in a character": lambda data: data[: data.rfind("é".encode()) + 1],
    "cut at a line": lambda data: data[: data.rfind(b"\n", 0, len(data) // 2) + 1],
    "zeroed": lambda data: bytes(len(data)),
    "zeroed in the middle": lambda data: (
        data[: len(data) // 2] + bytes(300) + data[len(data) // 2 + 300 :]
    ),
}


def next_mark(seen):
    """Marks 1 to 6 in turn. It takes no mark for granted that it has not seen the result of."""
    number = len(seen.results) + 1
    return call("mark", text=f"é{number}") if number <= 6 else done("é")


def stopped_agent(lab, server, number=signal.SIGINT):
    """Agent `a` after two runs and four marks, stopped during a model call."""
    flags = lab.one_task()
    for requests in (3, 6):
        server.will(next_mark, next_mark, Stall())
        running = lab.start(*flags)
        until(lambda: len(server.requests) == requests)  # noqa: B023
        running.signal(number if requests == 6 else signal.SIGINT).finish()
    server.rule = next_mark


def edit(lab, change):
    state = lab.state()
    change(state)
    lab.write("checkpoints/a.json", json.dumps(state))


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_each_file_harmed_in_each_way(lab, server, stop):
    stopped_agent(lab, server, stop)
    pristine = shutil.copytree(lab.root, lab.scratch / "pristine")
    files = lab.stored()
    del files[lab.dir / ".gitignore"]  # which holds no state
    assert {path.suffix for path in files} >= {".json", ".jsonl", ".gz"}
    for path, data in files.items():
        for name, harm in HARMS.items():
            if path.name == "lease" and harm:
                continue  # it has a test of its own
            shutil.rmtree(lab.dir)
            shutil.copytree(pristine, lab.root, dirs_exist_ok=True)
            path.write_bytes(harm(data)) if harm else path.unlink()
            try:
                assert_it_recovers(lab, server, path, harm and harm(data))
            except AssertionError as error:
                error.add_note(f"{path.name} {name}")
                raise


def assert_it_recovers(lab, server, path, remains):
    assert [one.id for one in Agent.list()] == ["a"]
    is_backup = path.name.startswith("a_")
    matters = path.name not in ("log.jsonl", "lease", "reserve", "summary.json") and not (
        is_backup and remains is None
    )
    if matters and path.name != "head.json":
        assert any("crashed" not in fault for fault in Agent.health()[0].faults)
    outcome = lab.resume(max_steps=5)
    assert not matters or path.name.removesuffix(".gz") in lab.said()
    if outcome.reason == "approval":
        assert "outcome unknown" in outcome.detail and len(lab.ledger()) == 4
        Agent(resume="a").deny()
        assert lab.resume().tasks[0]["status"] == "failed" and len(lab.ledger()) == 4
    else:
        assert outcome.reason == "budget"
        assert lab.resume(max_steps=99).result == "é"  # the step after the repair has survived
        assert lab.ledger() == [f"é{number}" for number in range(1, 7)]
    assert Agent.health()[0].faults == ()
    if remains and matters and path.name != "head.json":
        kept = [file.read_bytes() for file in (lab.dir / "a/damaged").iterdir()]
        assert remains in kept


def test_a_torn_last_record_is_dropped_and_said(lab, server):
    stopped_agent(lab, server, signal.SIGKILL)
    with max(lab.dir.glob("a/journal/*.jsonl")).open("ab") as segment:
        segment.write('{"seq":99,"events":[{"text":"é'.encode()[:-1])
    resumed = lab.cli("--resume")
    assert resumed.code == 0 and "torn last record" in resumed.err and len(lab.ledger()) == 6


def test_approving_after_lost_records_warns_the_model(lab, server):
    stopped_agent(lab, server, signal.SIGKILL)
    max(lab.dir.glob("a/journal/*.jsonl")).write_text("")
    assert Agent.list()[0].status == "damaged"
    paused = lab.cli("--resume", "--yes")
    assert paused.code == 3 and "outcome unknown" in paused.err
    Agent(resume="a").approve()
    server.will(done())
    assert lab.resume().status == "completed" and "outcome unknown" in server.requests[-1].last


def test_beyond_repair_is_refused_untouched_and_hides_no_other_agent(lab, server):
    stopped_agent(lab, server)
    lab.run(id="b", plan=lab.plan({"run": "true"}))
    for path in lab.stored():
        if path.relative_to(lab.dir).parts[0].startswith("a"):
            path.write_bytes(bytes(100))
    before = lab.stored()
    for flags in (["--resume", "a"], ["--id", "a", "--goal", "The goal"]):
        refused = lab.cli(*flags)
        assert refused.code == 2 and "cannot be repaired" in refused.err
    assert lab.stored() == before
    listed = lab.cli("--list", "--json").json
    assert {one["id"]: one["status"] for one in listed} == {"a": "damaged", "b": "completed"}
    health = lab.cli("--health")
    assert health.code == 1 and "a: fault" in health.out and "b: ok" in health.out


def test_the_journal_alone_is_enough(lab, server):
    stopped_agent(lab, server)
    for path in lab.dir.glob("*.json"):
        path.unlink()
    assert lab.resume().result == "é" and len(lab.ledger()) == 6
    assert "rebuilt from the journal" in lab.said()


@pytest.mark.parametrize(("stop", "code"), [(signal.SIGINT, 0), (signal.SIGKILL, 3)])
def test_a_checkpoint_copied_alone_resumes(lab, server, stop, code):
    stopped_agent(lab, server, stop)
    (lab.scratch / "copy").mkdir()
    shutil.copy(lab.dir / "a.json", lab.scratch / "copy")
    resumed = lab.cli("--resume", "--dir", lab.scratch / "copy")
    assert resumed.code == code and len(lab.ledger()) == (4 if code else 6)
    assert ("outcome unknown" in resumed.err) == bool(code)


def test_a_backup_copied_over_the_checkpoint_rolls_forward(lab, server):
    stopped_agent(lab, server)
    shutil.copy(min(lab.dir.glob("a_*.json")), lab.dir / "a.json")
    assert lab.resume().result == "é" and len(lab.ledger()) == 6


def test_a_hand_edit_is_honoured_and_journaled(lab, server):
    def change(state):
        state["goals"] = ["A better goal"]
        state["tasks"].append({"id": "new", "description": "By hand", "run": "echo hello"})

    stopped_agent(lab, server)
    edit(lab, change)
    resumed = lab.cli("--resume")
    assert resumed.code == 0 and "edited by hand" in resumed.err and "hello" in resumed.out
    assert "A better goal" in server.requests[-1].system
    for path in lab.dir.glob("*.json"):
        path.unlink()
    assert Agent.list()[0].goal == "A better goal"


def test_a_finished_task_can_be_reset_by_hand(lab):
    lab.run(id="a", plan=lab.plan({"run": "echo x >> ledger"}))
    edit(lab, lambda state: state["tasks"][0].update(status="pending"))
    assert lab.resume().status == "completed" and lab.ledger() == ["x", "x"]


@pytest.mark.parametrize(("status", "requests"), [("completed", 0), ("pending", 1)])
def test_a_request_goes_with_the_attempt_that_was_edited_away(lab, status, requests):
    lab.run(id="a", plan=lab.plan({"run": "true", "approval": True}))
    edit(lab, lambda state: state["tasks"][0].update(status=status))
    assert len(lab.resume().requests) == requests


def test_saving_with_another_editor_is_no_edit(lab, server):
    stopped_agent(lab, server, signal.SIGKILL)
    text = json.dumps(lab.state(), indent=4, sort_keys=True).replace("\n", "\r\n")
    lab.write("checkpoints/a.json", text.encode("utf-8-sig"))
    assert lab.resume().result == "é" and "edited" not in lab.said()


ORPHAN = {"id": "s:1", "description": "A member", "parent": "s"}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: state["tasks"][0].update(attempts="many"), "tasks.t.attempts"),
        (lambda state: state["tasks"][0].update(status="finished"), "tasks.t.status"),
        (lambda state: state.update(gaols=[]), "gaols: unknown field"),
        (lambda state: state.pop("findings"), "findings"),
        (lambda state: state["tasks"].append(ORPHAN), "tasks.s:1.parent: there is no task 's'"),
        (lambda state: state["transcript"].pop(1), "are parted"),
        (lambda state: state.update(format_version=99), "format_version 99"),
    ],
)
def test_a_bad_edit_or_a_newer_format_is_refused_untouched(lab, server, change, cause):
    server.rule = next_mark
    lab.run_task(max_steps=2)
    edit(lab, change)
    before = lab.stored()
    with pytest.raises(UsageError, match=cause):
        lab.resume()
    assert lab.stored() == before


def test_an_edit_that_the_journal_has_moved_past_is_refused(lab, server):
    stopped_agent(lab, server, signal.SIGKILL)
    edit(lab, lambda state: state.update(goals=["Another"]))
    refused = lab.cli("--resume")
    assert refused.code == 2 and "moved past it" in refused.err
    shutil.copy(max(lab.dir.glob("a_*.json")), lab.dir / "a.json")
    assert lab.resume().result == "é" and len(lab.ledger()) == 6


def test_a_journal_of_a_newer_format_is_refused_untouched(lab, server):
    server.rule = next_mark
    lab.run_task(max_steps=2)
    lab.write("checkpoints/a/journal/000002.jsonl.gz", gzip.compress(b'{"format_version":99}\n'))
    before = lab.stored()
    with pytest.raises(UsageError, match="format_version 99"):
        lab.resume()
    assert lab.stored() == before


@pytest.mark.parametrize("name", ["exit.json", "owner.json", "output.txt"])
@pytest.mark.parametrize("harm", ["deleted", "zeroed"])
def test_a_harmed_job_record_never_repeats_a_command_silently(lab, name, harm):
    command = "echo x >> ledger; kill -9 $(cat runner); echo out"
    running = lab.start("--id", "a", "--plan", lab.plan({"run": command, "once": True}))
    lab.write("runner", str(running.pid))
    running.finish()
    path = until(lambda: list(lab.dir.glob("a/jobs/*/exit.json")))[0].with_name(name)
    path.unlink() if harm == "deleted" else path.write_bytes(HARMS[harm](path.read_bytes()))
    outcome = lab.resume()
    assert lab.ledger() == ["x"]
    if name == "exit.json":
        assert "outcome unknown" in outcome.detail
    elif name == "owner.json":
        assert outcome.result == "out"
    else:
        assert "missing or damaged" in outcome.result
