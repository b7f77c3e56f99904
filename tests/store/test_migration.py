"""What release c7c7104 stored opens whole, and goes on with no effect repeated or lost.

tests/stored/make_format_1.py shows how each case was made.
"""

import json
import shutil
import signal
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta

import psutil
import pytest
from faulty_disk import KILL, POWER_CUT, TORN, Died, FaultyDisk, File
from lab import HELD, ROOT, until
from scripted import Say
from stored_case import CUT_OFF, GATED, IN_EACH_FORMAT, Case, Stored, files

from agent import Agent, Memory

RELEASE = "c7c7104"
STORED = ROOT / "tests/stored/format-1/cases"


ONCE = Case("ran last", ("", "last"), asks=("outcome unknown",))
CASES = IN_EACH_FORMAT | {
    "completed": Case(""),
    "question": Case("after last", asks=("Which metal?",), hears=("Platinum",)),
    "sleeping": Case("after last"),
    "killed_in_repeatable_tool": Case("KEY after last", hears=("safely done",)),
    "queued_on_slurm": Case("job last", ("first", "job", "last")),
    "mirrored_and_killed": CUT_OFF,
    "edited_under_a_command": Case("new last", ("", "last"), asks=("t was cut off",)),
    "edited_under_a_model": GATED,
    "once_timed_out": ONCE,
    "once_killed": ONCE,
}
LOCAL = [name for name in CASES if name != "queued_on_slurm"]


@pytest.fixture
def stored(lab, server, monkeypatch):
    return lambda name: Stored(STORED / name, CASES[name], lab, server, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_it_reads_as_the_release_read_it_and_no_byte_changes(lab, stored, name):
    old = stored(name)
    if name in ("mid_sweep", "edited_under_a_command"):
        old.views["show"]["commands"] = []  # they ran while the release looked
    old.assert_it_reads_as_the_release_read_it()


def assert_it_is_format_3(lab):
    assert lab.state()["format_version"] == 3


@pytest.mark.parametrize("name", [name for name in LOCAL if name not in ("completed", "sleeping")])
@pytest.mark.parametrize(
    "source", ["checkpoint", pytest.param("journal alone", marks=pytest.mark.slow)]
)
def test_it_goes_on(lab, stored, name, source):
    old = stored(name)
    (lab.dir / "a/lease").unlink(missing_ok=True)  # waiting for it to expire is tested below
    for path in lab.dir.glob("*.json") if source == "journal alone" else ():
        path.unlink()
    old.finish(old.by_command_line)
    old.assert_nothing_is_repeated_or_lost()
    assert_it_is_format_3(lab)


@pytest.mark.slow
def test_the_lease_that_the_release_left_is_taken_over(stored):
    old = stored("killed_in_tool")
    old.finish(old.by_command_line)
    old.assert_nothing_is_repeated_or_lost()


def test_a_completed_agent_does_nothing_again_until_it_is_redone(lab, stored):
    old = stored("completed")
    old.finish(old.by_command_line)
    old.assert_nothing_is_repeated_or_lost()
    assert lab.cli("--redo", "a", "last", *old.flags).code == 0
    old.finish(old.by_command_line)
    assert lab.ledger() == [*old.ledger, "last"] and not old.server.requests
    assert_it_is_format_3(lab)


def test_a_completed_agent_with_a_remark_that_no_model_read_stays_complete(lab, server, stored):
    old = stored("completed")
    told = {"directions": ["Be quick"], "unheard": ["Be quick"]}
    lab.write("checkpoints/a.json", json.dumps(old.read("checkpoints/a.json") | told))
    assert old.by_library()["exit_code"] == 0 and not server.requests


def test_a_waiting_request_gets_its_subject(stored):
    [request] = stored("approval").by_library()["requests"]
    assert request["subject"] == 'gated({"text": "middle"})'


def test_a_sleeping_agent_wakes_when_it_was_going_to(lab, stored, clock):
    old = stored("sleeping")
    wake_at = datetime.fromisoformat(old.views["show"]["wake_at"])
    clock.time = wake_at - timedelta(hours=1)
    assert lab.resume(workspace=".", no_wait=True).wake_at == wake_at
    assert lab.ledger() == old.ledger
    old.finish(old.by_library)
    assert wake_at <= clock.time < wake_at + timedelta(hours=1)
    old.assert_nothing_is_repeated_or_lost()
    assert_it_is_format_3(lab)


def test_a_task_that_was_edited_after_it_began_is_stale_and_is_redone_as_edited(
    lab, server, stored
):
    old = stored("edited_under_a_model")
    old.finish(old.by_library)
    assert Agent(resume="a").show()["tasks"][1]["stale"] == "its description has changed"
    assert not any("Think harder" in seen.text for seen in server.requests)
    Agent(resume="a").redo("@stale")
    old.finish(old.by_library)
    assert "Think harder" in server.requests[-1].system
    assert lab.ledger() == ["first", *["before", "middle", "after", "last"] * 2]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["once_timed_out", "once_killed"])
def test_a_once_command_that_ended_early_is_not_repeated_if_denied(lab, stored, name):
    old = stored(name)
    asked = old.by_command_line()
    assert asked["reason"] == "approval" and "outcome unknown" in asked["detail"]
    assert lab.ledger() == ["ran"] and lab.cli("--deny", "a").code == 0
    denied, last = old.by_command_line()["tasks"]
    assert (denied["status"], last["status"]) == ("failed", "pending") and lab.ledger() == ["ran"]
    assert lab.cli("--skip", "a", denied["id"]).code == 0
    assert [task["status"] for task in old.by_command_line()["tasks"]] == ["skipped", "completed"]
    assert lab.ledger() == ["ran", "last"]


@pytest.mark.parametrize(
    "name", ["mirrored", pytest.param("mirrored_and_killed", marks=pytest.mark.slow)]
)
def test_it_goes_on_from_the_mirror_alone_which_then_has_the_whole(lab, stored, name):
    old = stored(name)
    if name == "mirrored_and_killed":
        old.case = replace(old.case, asks=("record",))
    shutil.rmtree(lab.dir)
    before = files(lab)
    [listed] = lab.cli("--list", "--mirror", "mirror", "--json").json
    assert (listed["id"], listed["tasks_done"]) == ("a", 1) and files(lab) == before
    for _ in range(2):
        old.finish(old.by_command_line)
        old.assert_nothing_is_repeated_or_lost()
        assert_it_is_format_3(lab)
        shutil.rmtree(lab.dir)


def test_a_users_memory_is_whole_and_grows(lab, server, stored):
    stored("memory")
    before = files(lab)
    shown = lab.cli("--memory", "--user", "ada").out
    assert all(text in shown for text in ("prod", "Ada screens catalysts.", "Sample 2 is dry."))
    assert "9021" not in shown and files(lab) == before  # the release was told to forget it
    server.will(Say("Noted."), Say('{"facts": [{"key": "metal", "value": "platinum"}]}'))
    assert lab.piped("My metal is platinum.", "--chat", "--user", "ada").code == 0
    assert "queue: prod" in server.requests[0].system
    memory = Memory(lab.dir, "ada")
    assert {one.key: one.value for one in memory.facts()} == {"queue": "prod", "metal": "platinum"}
    assert memory.search("freezer code", k=1)[0].text == "The freezer's code is 4417."
    assert json.loads((lab.dir / "users/ada/memory.json").read_text())["format_version"] == 3


@pytest.mark.slow
def test_a_queued_job_that_slurm_no_longer_knows_runs_once(lab, stored, slurm):
    old = stored("queued_on_slurm")
    old.finish(old.by_command_line)
    old.assert_nothing_is_repeated_or_lost()
    assert len(slurm.jobs()) == 1
    assert_it_is_format_3(lab)


class UsedDisk(FaultyDisk):
    """One that already has the release's files, all synced."""

    def __init__(self, folder, *faults):
        super().__init__(*faults)
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            if path.name not in ("head.json", "log.jsonl"):  # these are written in place
                self._names[path] = self._durable_names[path] = File(*[path.read_bytes()] * 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "how"),
    [(name, KILL) for name in LOCAL]
    + [(name, how) for name in ("approval", "killed_in_tool") for how in (TORN, POWER_CUT)],
)
def test_a_first_resume_that_dies_at_any_write_loses_nothing(
    lab, stored, request, monkeypatch, name, how
):
    clock = request.getfixturevalue("clock") if name == "sleeping" else None
    healthy = Agent._backends

    def resume_with(*faults):
        """Returns the operations of the first resume."""
        old = stored(name)
        (lab.dir / "a/lease").unlink(missing_ok=True)
        if clock:
            clock.time = datetime.fromisoformat(old.views["show"]["wake_at"]) - timedelta(minutes=1)
        old.answer(old.views["show"]["requests"])
        disk = UsedDisk(lab.dir, *faults)
        monkeypatch.setattr(Agent, "_backends", replace(healthy, disk=disk))
        with suppress(Died):
            Agent(resume="a", **old.where).run()
        assert disk.struck or all(n >= len(disk.operations) for _, n in faults)
        disk.restart()
        monkeypatch.setattr(Agent, "_backends", healthy)
        old.finish(old.by_library)
        old.assert_nothing_is_repeated_or_lost_in_silence()
        if name != "completed":
            assert_it_is_format_3(lab)
        return disk.operations

    struck = {"write"} if how == TORN else {"write", "sync", "rename"}
    for n, operation in enumerate(resume_with()):
        try:
            if operation in struck:
                resume_with((how, n))
        except AssertionError as error:
            error.add_note(f"with the fault {how} at operation {n}, a {operation}")
            raise


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_commands_that_the_release_left_running_are_collected(lab, start_release, number):
    run = (
        "echo {item} >> ledger; until [ -e go ] || [ {item} = a ]; do sleep 0.02; done; echo {item}"
    )
    lab.plan({"id": "s", "foreach": list("abcd"), "run": run, "once": True})
    old = start_release("--parallel", "2")
    until(lambda: len(lab.ledger()) == 3)
    old.send_signal(number)
    old.wait()
    assert lab.state()["format_version"] == 1
    assert len(lab.cli("--show", "a", "--json").json["commands"]) == 2
    new = lab.start("--resume", "a", "--json")
    until(lambda: "Re-attached" in new.err)
    lab.release()
    members = new.finish().json["tasks"][1:]
    assert [(one["result"], one["attempts"]) for one in members] == [(x, 1) for x in "abcd"]
    assert sorted(lab.ledger()) == list("abcd") and lab.cli("--health").code == 0
    assert_it_is_format_3(lab)


@pytest.mark.slow
def test_a_command_that_the_release_left_running_is_ended_by_stop(lab, start_release):
    lab.plan({"run": f"echo $$ > pid; {HELD}"})
    old = start_release()
    until(lab.ledger)
    old.kill()
    old.wait()
    assert lab.cli("--stop", "a").code == 0
    until(lambda: not psutil.pid_exists(int((lab.root / "pid").read_text())))
    assert lab.cli("--show", "a", "--json").json["commands"] == []


@pytest.mark.slow
@pytest.mark.parametrize("supervisor", ["the release's", "ours"])
@pytest.mark.parametrize("starts", ["before the resume", "after it"])
def test_a_job_that_the_release_queued_is_collected(
    lab, slurm, start_release, release_main, supervisor, starts, request
):
    blocker = slurm("sbatch", "--parsable", "-c8", "-o/dev/null", "--wrap=sleep 600")
    lab.plan({"run": "echo ran >> ledger; echo in $SLURM_JOB_ID", "once": True})
    old = start_release("--executor", "slurm", "--no-wait")
    assert old.wait() == 75 and lab.state()["format_version"] == 1
    [queued] = set(slurm.jobs()) - {blocker}
    if supervisor == "ours":  # an upgrade in place replaces the script that the job names
        jobs = release_main.parent / "agent/jobs"
        kept = jobs.rename(jobs.with_name("kept"))
        jobs.symlink_to(ROOT / "agent/jobs")
        request.addfinalizer(lambda: (jobs.unlink(), kept.rename(jobs)))
    assert lab.cli("--show", "a", "--json").json["job_ids"] == [queued]
    if starts == "before the resume":
        slurm("scancel", blocker)
        until(lambda: not slurm.jobs("pending,running,completing"))
    new = lab.start("--resume", "a", "--json")
    until(lambda: "Re-attached" in new.err or new.poll() is not None)
    slurm("scancel", blocker)
    assert new.finish().json["result"] == f"in {queued}"
    assert lab.ledger() == ["ran"] and slurm.jobs() == [blocker, queued]
    assert lab.cli("--health").code == 0
    assert_it_is_format_3(lab)
