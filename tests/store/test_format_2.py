"""What was stored in format 2 opens whole, and goes on with no effect repeated or lost.

tests/stored/make_format_2.py shows how each case was made.
"""

import shutil

import pytest
from internals import AgentPaths, read_backoff
from lab import ROOT
from scripted import Say
from stored_case import IN_EACH_FORMAT, Case, Stored

from agent import Agent, Memory, Worker

STORED = ROOT / "tests/stored/format-2/cases"
REVIEWED = ("started", "right", "No plot is needed.", "repaired", "It fits.")
CASES = IN_EACH_FORMAT | {
    "file_history": Case("", ("written", "tidied")),
    "in_review": Case("reviewed", REVIEWED, asks=("reviewed",)),
    "queued": Case("first before middle after last b"),
    "open_turn": Case("", ("first", "last")),
    "background": Case("after last", hears=(r"job-2: exit code 0\nlate\n",)),
}
slow = pytest.mark.slow


@pytest.fixture
def stored(lab, server, monkeypatch):
    monkeypatch.setenv("TZ", "UTC")  # a back-off is shown in local time
    return lambda name: Stored(STORED / name, CASES[name], lab, server, monkeypatch)


@slow
@pytest.mark.parametrize("name", CASES)
def test_it_reads_as_the_release_read_it_and_no_byte_changes(stored, name):
    old = stored(name)
    if name == "mid_sweep":  # a command ran while the release looked
        old.views["show"] |= {"commands": [], "command_output": []}
    old.assert_it_reads_as_the_release_read_it()


@pytest.mark.parametrize("name", [*IN_EACH_FORMAT, "in_review", "background"])
@pytest.mark.parametrize("source", ["checkpoint", pytest.param("journal alone", marks=slow)])
def test_it_goes_on(lab, stored, name, source):
    old = stored(name)
    (lab.dir / "a/lease").unlink(missing_ok=True)  # so as not to wait for it to expire
    for path in lab.dir.glob("*.json") if source == "journal alone" else ():
        path.unlink()
    old.finish(old.by_library)
    old.assert_nothing_is_repeated_or_lost()


@slow
def test_the_lease_that_the_release_left_is_taken_over(stored):
    old = stored("killed_in_tool")
    old.finish(old.by_command_line)
    old.assert_nothing_is_repeated_or_lost()


def test_it_goes_on_from_the_mirror_alone(lab, stored):
    old = stored("mirrored")
    shutil.rmtree(lab.dir)
    old.finish(old.by_library)
    old.assert_nothing_is_repeated_or_lost()


def test_the_file_history_gives_its_diff_and_is_undone(lab, stored):
    old = stored("file_history")
    agent = Agent(resume="a", workspace=".")
    diffs = {one["path"]: one["diff"] for one in agent.diff()}
    assert list(diffs) == ["data/big.txt", "ledger", "notes.txt", "out/new.txt"]
    assert diffs["notes.txt"].endswith("-one\n+two\n+three\n")
    assert list(agent.undo("tidy").reset) == ["tidy"]
    assert (lab.root / "data/big.txt").read_text() == "0123456789\n" * 24_000
    assert (lab.root / "notes.txt").read_text() == "two\n" and lab.ledger() == []
    assert (lab.root / "out/new.txt").read_text() == "new\n"
    assert agent.undo().left == {}
    assert (lab.root / "notes.txt").read_text() == "one\n" and not (lab.root / "out").exists()
    old.finish(old.by_library)
    old.assert_nothing_is_repeated_or_lost()
    assert (lab.root / "notes.txt").read_text() == "two\nthree\n"


@slow
def test_diff_prints_what_the_release_printed_and_undo_empties_it(lab, stored):
    old = stored("file_history")
    old.assert_it_prints(old.views["diff"], "--diff", "a")
    assert lab.cli("--undo", "a", "--yes", *old.flags).code == 0
    assert lab.cli("--diff", "a", "--json").json == []
    assert (lab.root / "notes.txt").read_text() == "one\n"


def test_a_model_reads_packed_output(lab, server, stored):
    old = stored("file_history")
    [packed] = lab.dir.glob("a/jobs/*.done")
    path = f"stayer:jobs/{packed.stem}/output.txt"
    Agent(resume="a", workspace=".").redo("tidy")
    server.will(Say(calls=[("read_file", {"path": path, "start_line": 2999})]))
    assert old.by_library()["exit_code"] == 0
    assert "3000" in server.requests[1].last and "2998\n" not in server.requests[1].last


def test_a_worker_finishes_the_queued_and_the_backed_off(lab, stored):
    old = stored("queued")
    assert {one.id: one.reason for one in Agent.list()} == {"a": "backoff", "b": "queued"}
    assert read_backoff(AgentPaths(lab.dir, "a")).errors == 1
    worker = Worker(no_wait=True, per_agent=lambda id, user: {"workspace": "."})
    assert worker.run() == 0
    assert [one.status for one in Agent.list()] == ["completed"] * 2
    old.assert_nothing_is_repeated_or_lost()


@slow
def test_so_does_the_command_line_once_it_knows_the_new_workspace(lab, stored):
    old = stored("queued")
    for name in "ab":
        assert lab.cli("--queue", "--resume", name, *old.flags).code == 0
    assert lab.cli("--worker", "--no-wait").code == 0
    assert [one.status for one in Agent.list()] == ["completed"] * 2
    old.assert_nothing_is_repeated_or_lost()


def test_an_open_turn_goes_on(lab, server, stored):
    old = stored("open_turn")
    server.will(Say("Both are marked."), Say('{"facts": []}'))
    chat = Agent(user="ada", tools=["tools.py"], workspace=".")
    chat.approve()
    assert chat.chat() == "Both are marked."
    assert lab.ledger() == [*old.ledger, "middle"]
    assert server.requests[0].results[0] == "marked before"
    said = [turn["text"] for turn in Memory(lab.dir, "ada").export()["turns"]]
    assert (said[0], said[-1], len(said)) == ("Mark both.", "Both are marked.", 3)


def test_a_users_memory_is_whole(lab, stored):
    stored("memory")
    memory = Memory(lab.dir, "ada")
    assert {one.key: one.value for one in memory.facts()} == {"queue": "prod"}
    assert memory.search("freezer code", k=1)[0].text == "The freezer's code is 4417."
    shown = str(memory.show())
    assert "Ada screens catalysts." in shown and "Sample 2 is dry." in shown
    assert "9021" not in str(memory.export())  # the release was told to forget it
