"""Ninety days on a virtual clock: cycles, outages, expired tokens, compactions and crashes."""

import json
import re
from collections import Counter
from datetime import timedelta

import pytest
from faulty_disk import POWER_CUT, Died, FaultyDisk
from internals import Backends
from scripted import Say, call, done, error

from agent import Agent, tool

pytestmark = pytest.mark.slow

DAYS = 90


def reading(day):
    return day * 37 % 101


class Model:
    """It knows only what a request shows it, so a step that is lost gives a wrong finding."""

    def __init__(self, clock, token):
        self.clock, self.began, self.token, self.met = clock, clock.time, token, Counter()

    @property
    def day(self):
        return (self.clock.time - self.began).days

    def __call__(self, seen):
        hours = (self.clock.time - self.began).seconds / 3600
        self.token.write_text(token := f"made-up-token-{self.day // 2}")
        if seen.headers["authorization"] != f"Bearer {token}":
            return self.meet("expiry", error(401, "Expired."))
        if self.day % 30 == 7 and hours < 2:
            return self.meet("outage", error(503, "Maintenance."))
        shown = json.dumps(seen.items[1:])
        if "tools" not in seen.body:
            return self.meet("summary", Say(" ".join(re.findall(r"read=\d+|page\d", shown))))
        if not (value := re.search(r"read=(\d+)", shown)):
            return call("measure")
        for page in range(4 if self.day % 10 == 0 else 0):
            if f"page{page}" not in shown:
                return call("manual", page=page)
        before = re.search(r"- total: (\d+)", shown)
        total = int(before[1] if before else 0) + int(value[1])
        if f"- day: {self.day}\\n" in shown:  # stored before a crash or a compaction
            return done()
        stores = (("total", total), ("day", self.day))
        calls = [("remember_finding", {"key": key, "value": value}) for key, value in stores]
        return Say(calls=calls) + call("wait", seconds=60) + done()

    def meet(self, kind, reply):
        self.met[kind] += 1
        return reply


def test_ninety_days(lab, server, clock, monkeypatch):
    server.rule = model = Model(clock, lab.write("token", "made-up-token-0"))
    disk = FaultyDisk(*[(POWER_CUT, 150 + 13 * n) for n in range(12)])
    monkeypatch.setattr(Agent, "_backends", Backends(disk, clock))

    @tool(repeatable=True)
    def measure():
        return f"read={reading(model.day)}"

    @tool(repeatable=True)
    def manual(page: int):
        return f"page{page} " + "words " * 450

    def watch(event):
        if event.type == "cycle_ended" and model.day == DAYS - 1:
            agent.interrupt()

    lab.plan("Add today's reading to the total")
    options = {"every": "1d", "api_key_command": "cat token", "context_tokens": 4500}
    stops = Counter()
    while not stops["SIGINT"]:
        disk.restart()
        agent = Agent(id="a", plan="plan.json", tools=[measure, manual], on_event=watch, **options)
        try:
            stops[agent.run().reason] += 1
        except Died:
            stops["crash"] += 1
        assert stops.total() < 30, stops
        clock.time += timedelta(minutes=5)

    assert stops.pop("provider") in (2, 3)  # a crash may cut the first outage in two short ones
    assert stops == {"crash": 12, "SIGINT": 1}
    assert model.met["expiry"] >= 30 and model.met["summary"] >= 9
    state = lab.state()
    assert state["findings"]["total"]["value"] == sum(map(reading, range(DAYS)))
    assert state["cycle"]["number"] == DAYS and len(json.dumps(state)) < 12_000
    assert [one.faults for one in Agent.health()] == [()]
