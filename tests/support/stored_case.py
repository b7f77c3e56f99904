"""A case of tests/stored/, and what must hold when it goes on."""

import json
import os
import shutil
import time
from collections import Counter
from dataclasses import asdict, dataclass, replace

from lab import TOOLS
from scripted import Say

from agent import Agent


@dataclass
class Case:
    effects: str  # those still to come; KEY is the idempotency key that is in the ledger already
    results: tuple = ("first", "thought", "last")
    asks: tuple = ()  # a part of each question that the user must answer
    hears: tuple = ()  # what the model must be sent


GATED = Case("middle after last", asks=("gated",))
CUT_OFF = Case("after last", hears=("outcome unknown",))
IN_EACH_FORMAT = {
    "approval": replace(GATED, hears=("Use SI units",)),
    "memory": replace(GATED, hears=("queue: prod",)),
    "mid_sweep": Case(
        "c d last",
        ("4 items: 4 completed.", *(f"is {x}" for x in "abcd"), "last"),
        asks=("s:c was cut off",),
    ),
    "killed_in_tool": CUT_OFF,
    "mirrored": GATED,
}


class Stored:
    """A copy of one case in the lab, as it is found a day after the release left it."""

    def __init__(self, folder, case, lab, server, monkeypatch):
        monkeypatch.setenv("STAYER_LEASE_SECONDS", "3")  # as the stored leases have it
        monkeypatch.setenv("STAYER_STALL_SECONDS", "1e9")  # the stores only get older
        self.case, self.lab, self.server, self.asked = case, lab, server, []
        for path in lab.root.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        shutil.copytree(folder, lab.root, dirs_exist_ok=True)
        for path in lab.root.rglob("*"):
            path.chmod(0o755 if path.is_dir() else 0o644)  # git leaves modes to the umask
            os.utime(path, (time.time() - 86400,) * 2)
        lab.write("tools.py", TOOLS)
        lab.release()
        self.views, script = (self.read(name) for name in ("views.json", "script.json"))
        self.ledger = lab.ledger()
        self.where = {"workspace": "."} | ({"mirror": "mirror"} if "mirror" in folder.name else {})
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
        results = tuple(task["result"] for task in outcome["tasks"])
        assert results == self.case.results, results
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
        assert happened == expected, happened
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

    def assert_it_prints(self, view, *flags):
        printed = self.lab.cli(*flags, "--json").json
        assert known_part(printed, view) == view, (printed, view)

    def assert_it_reads_as_the_release_read_it(self):
        """And that no byte changes."""
        lab, views, before = self.lab, self.views, files(self.lab)
        self.assert_it_prints(views["list"], "--list")
        self.assert_it_prints(views["health"], "--health")
        self.assert_it_prints(views["show"], "--show", "a")
        for task, entries in views["tasks"].items():
            self.assert_it_prints(entries, "--show", "a", "--task", task)
        assert lab.cli("--show", "a").code == lab.cli("--report", "a").code == 0
        after = files(lab)
        report = after.pop(lab.dir / "a/report.html").decode()
        assert all(task["result"] in report for task in views["show"]["tasks"] if task["result"])
        assert after == before


def known_part(new, old):
    """`new` without the keys that `old` lacks: a later release may print more."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {key: known_part(new[key], old[key]) for key in old if key in new}
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return list(map(known_part, new, old))
    return new


def files(lab):
    return {path: path.read_bytes() for path in lab.root.rglob("*") if path.is_file()}
