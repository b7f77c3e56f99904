"""What release c7c7104 stored opens whole, and goes on with no effect repeated or lost.

tests/stored/make_format_1.py shows how each case was made.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import datetime, timedelta

import psutil
import pytest
from faulty_disk import KILL, POWER_CUT, TORN, Died, FaultyDisk, File
from lab import HELD, ROOT, TOOLS, until
from scripted import Say

from agent import Agent, Memory

RELEASE = "c7c7104"
STORED = ROOT / "tests/stored/format-1/cases"


@dataclass
class Case:
    effects: str  # those still to come; KEY is the idempotency key that is in the ledger already
    results: tuple = ("first", "thought", "last")
    asks: tuple = ()  # a part of each question that the user must answer
    hears: tuple = ()  # what the model must be sent


GATED = Case("middle after last", asks=("gated",))
CUT_OFF = Case("after last", hears=("outcome unknown",))
ONCE = Case("ran last", ("", "last"), asks=("outcome unknown",))
CASES = {
    "completed": Case(""),
    "approval": replace(GATED, hears=("Use SI units",)),
    "question": Case("after last", asks=("Which metal?",), hears=("Platinum",)),
    "sleeping": Case("after last"),
    "killed_in_tool": CUT_OFF,
    "killed_in_repeatable_tool": Case("KEY after last", hears=("safely done",)),
    "mid_sweep": Case("c d last", ("4 items: 4 completed.", *(f"is {x}" for x in "abcd"), "last")),
    "queued_on_slurm": Case("job last", ("first", "job", "last")),
    "mirrored": GATED,
    "mirrored_and_killed": CUT_OFF,
    "memory": replace(GATED, hears=("queue: prod",)),
    "edited_under_a_command": Case("new last", ("", "last")),
    "edited_under_a_model": GATED,
    "once_timed_out": ONCE,
    "once_killed": ONCE,
}
LOCAL = [name for name in CASES if name != "queued_on_slurm"]


class Stored:
    """A copy of one case in the lab, as it is found a day after the release left it."""

    def __init__(self, name, lab, server):
        self.case, self.lab, self.server, self.asked = CASES[name], lab, server, []
        for path in lab.root.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        shutil.copytree(STORED / name, lab.root, dirs_exist_ok=True)
        for path in lab.root.rglob("*"):
            os.utime(path, (time.time() - 86400,) * 2)
        lab.write("tools.py", TOOLS)
        lab.release()
        self.views, script = (self.read(name) for name in ("views.json", "script.json"))
        self.ledger = lab.ledger()
        self.where = {"workspace": "."} | ({"mirror": "mirror"} if "mirror" in name else {})
        self.flags = [f"--{flag}={value}" for flag, value in self.where.items()]
        server.requests.clear()
        server.rule = lambda seen: Say(calls=[script[seen.task][len(seen.results)]])

    def read(self, name):
        return json.loads((self.lab.root / name).read_text())

    def by_command_line(self):
        return self.lab.cli("--resume", "a", "--json", *self.flags).json

    def by_library(self):
        return asdict(self.lab.resume(**self.where))

    def answer(self, requests):
        for request in requests:
            self.asked.append(request["question"])
            agent = Agent(resume="a")
            agent.tell("Platinum") if request["kind"] == "question" else agent.approve()

    def finish(self, resume):
        for _ in range(3):
            if not (outcome := resume())["requests"]:
                break
            self.answer(outcome["requests"])
        assert outcome["status"] == "completed", outcome
        assert tuple(task["result"] for task in outcome["tasks"]) == self.case.results
        findings = self.views["show"]["findings"]
        assert outcome["findings"] == {key: one["value"] for key, one in findings.items()}
        assert [one.faults for one in Agent.health()] == [()]
        for task, entries in self.views["tasks"].items():
            now = [entry["content"] for entry in Agent(resume="a").transcript(task)]
            assert now[: len(entries)] == [entry["content"] for entry in entries]

    @property
    def effects(self):
        """Those expected, and those that there have been, since the release."""
        assert self.lab.ledger()[: len(self.ledger)] == self.ledger
        words = self.case.effects.split()
        expected = Counter(self.ledger[-1] if word == "KEY" else word for word in words)
        return expected, Counter(self.lab.ledger()[len(self.ledger) :])

    def assert_nothing_is_repeated_or_lost(self):
        expected, happened = self.effects
        assert happened == expected
        assert len(self.asked) == len(self.case.asks), self.asked
        self.assert_all_were_told()

    def assert_nothing_is_repeated_or_lost_in_silence(self):
        """A second crash may cut off one more call, which is then announced."""
        expected, happened = self.effects
        transcripts = (Agent(resume="a").transcript(task) for task in self.views["tasks"])
        said = [entry["content"] for entries in transcripts for entry in entries]
        unknown = sum(text.startswith("outcome unknown") for text in said)
        unknown -= "outcome unknown" in self.case.hears
        assert (expected - happened).total() <= unknown <= 1
        repeats = [self.ledger[-1]] if "KEY" in self.case.effects else []
        assert list((happened - expected).elements()) in ([], repeats)
        self.assert_all_were_told()

    def assert_all_were_told(self):
        assert all(part in " ".join(self.asked) for part in self.case.asks), self.asked
        for text in self.case.hears:
            assert text in self.server.requests[-1].text


@pytest.fixture
def stored(lab, server, monkeypatch):
    monkeypatch.setenv("STAYER_LEASE_SECONDS", "3")  # as the stored leases have it
    monkeypatch.setenv("STAYER_STALL_SECONDS", "1e9")  # the stores only get older
    return lambda name: Stored(name, lab, server)


def known_part(new, old):
    """`new` without the keys that `old` lacks: a later release may print more."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {key: known_part(new[key], old[key]) for key in old if key in new}
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return list(map(known_part, new, old))
    return new


def files(lab):
    return {path: path.read_bytes() for path in lab.root.rglob("*") if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_it_reads_as_the_release_read_it_and_no_byte_changes(lab, stored, name):
    views, before = stored(name).views, files(lab)
    if name in ("mid_sweep", "edited_under_a_command"):
        views["show"]["commands"] = []  # they ran while the release looked
    for view, flags in {
        "list": ["--list"],
        "health": ["--health"],
        "show": ["--show", "a"],
    }.items():
        assert known_part(lab.cli(*flags, "--json").json, views[view]) == views[view]
    for task, entries in views["tasks"].items():
        assert known_part(lab.cli("--show", "a", "--task", task, "--json").json, entries) == entries
    assert lab.cli("--show", "a").code == lab.cli("--report", "a").code == 0
    after = files(lab)
    report = after.pop(lab.dir / "a/report.html").decode()
    assert all(task["result"] in report for task in views["show"]["tasks"] if task["result"])
    assert after == before


def assert_it_is_format_2(lab):
    assert lab.state()["format_version"] == 2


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
    assert_it_is_format_2(lab)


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
    assert_it_is_format_2(lab)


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
    assert_it_is_format_2(lab)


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


@pytest.mark.parametrize("name", ["once_timed_out", "once_killed"])
def test_a_once_command_that_ended_early_is_skipped_if_denied(lab, stored, name):
    old = stored(name)
    asked = old.by_command_line()
    assert asked["reason"] == "approval" and "outcome unknown" in asked["detail"]
    assert lab.ledger() == ["ran"] and lab.cli("--deny", "a").code == 0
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
        assert_it_is_format_2(lab)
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
    assert json.loads((lab.dir / "users/ada/memory.json").read_text())["format_version"] == 2


@pytest.mark.slow
def test_a_queued_job_that_slurm_no_longer_knows_runs_once(lab, stored, slurm):
    old = stored("queued_on_slurm")
    old.finish(old.by_command_line)
    old.assert_nothing_is_repeated_or_lost()
    assert len(slurm.jobs()) == 1
    assert_it_is_format_2(lab)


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
            assert_it_is_format_2(lab)
        return disk.operations

    struck = {"write"} if how == TORN else {"write", "sync", "rename"}
    for n, operation in enumerate(resume_with()):
        try:
            if operation in struck:
                resume_with((how, n))
        except AssertionError as error:
            error.add_note(f"with the fault {how} at operation {n}, a {operation}")
            raise


@pytest.fixture(scope="session")
def release_main(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.check_output(["git", "archive", RELEASE, "agent", "main.py"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder / "main.py"


@pytest.fixture
def start_release(lab, release_main):
    def start(*flags):
        command = [sys.executable, release_main, "--id", "a", "--plan", "plan.json", *flags]
        lab.processes.append(subprocess.Popen(command, stdin=subprocess.DEVNULL))
        return lab.processes[-1]

    return start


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
    assert_it_is_format_2(lab)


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
    assert_it_is_format_2(lab)
