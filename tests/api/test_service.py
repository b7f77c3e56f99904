"""examples/service under uvicorn, killed in the middle of its tools."""

import asyncio
import json
import os
import re
import sqlite3
import subprocess
import sys
from collections import Counter, defaultdict
from contextlib import closing, suppress

import httpx2
import pytest
from lab import ROOT, until
from scripted import Say, call, done, plan
from services import free_ports


def model(seen):
    [user] = set(re.findall(r"user-\d\d", seen.text))  # so no prompt has two users' data
    if seen.system.startswith("List the lasting"):
        return Say('{"facts": []}')
    if seen.system.startswith("You plan"):
        return plan(f"Measure the sample of {user}")
    if not seen.task:
        return Say(seen.results[-1]) if seen.results else call("order", reagent=f"salt of {user}")
    steps = [call("history"), call("measure", sample=f"sample of {user}"), call("history")]
    return [*steps, done({"sample": user, "purity": None})][len(seen.results)]


class Service:
    def __init__(self, lab):
        [self.port], self.data, self.process = free_ports(1), lab.root / "data", None

    def start(self, tool_seconds):
        env = os.environ | {"LAB_DATA": str(self.data), "LAB_SECONDS": str(tool_seconds)}
        options = ["--app-dir", ROOT / "examples/service", "--port", str(self.port)]
        command = [sys.executable, "-m", "uvicorn", "app:app", "--log-level", "warning", *options]
        self.process = subprocess.Popen(command, env=env)
        until(self.answers)

    def answers(self):
        assert self.process.poll() is None
        with suppress(httpx2.TransportError):
            return httpx2.get(f"http://127.0.0.1:{self.port}/docs")

    def close(self):
        self.process.kill()
        self.process.wait()

    def actions(self):
        with suppress(sqlite3.Error), closing(sqlite3.connect(self.data / "lab.sqlite")) as db:
            return Counter(db.execute("SELECT user, action FROM actions"))
        return Counter()

    def client(self, user):
        url = f"http://127.0.0.1:{self.port}"
        return httpx2.AsyncClient(base_url=url, headers={"X-User": user}, timeout=120)


async def read(client, received):
    headers = {"Last-Event-ID": received[-1][0]} if received else {}
    async with client.stream("GET", "/jobs/first/events", headers=headers) as response:
        async for event in httpx2.EventSource(response):
            received.append((event.id, json.loads(event.data)))
    return received


@pytest.mark.parametrize("count", [4, pytest.param(50, marks=pytest.mark.slow)])
def test_a_kill_repeats_no_effect_and_leaves_no_gap(lab, server, count):
    users, streams = [f"user-{n:02}" for n in range(count)], defaultdict(list)
    approving, server.rule = users[::2], model

    async def until_the_kill(user):
        async with service.client(user) as client:
            began = await client.put("/jobs/first", json={"goal": f"Report for {user}"})
            asked = await client.post("/chat", json={"text": f"Salt for {user}"})
            request = {"number": 1, "tool": "order", "arguments": {"reagent": f"salt of {user}"}}
            assert (began.status_code, asked.json()["requests"]) == (202, [request])
            approvals = [client.post("/chat/requests/1?approve=true")] if user in approving else []
            ends = await asyncio.gather(
                read(client, streams[user]), *approvals, return_exceptions=True
            )
            assert all(isinstance(end, httpx2.TransportError) for end in ends)

    def kill_when_all_are_in_a_tool():
        try:
            until(lambda: len(service.actions()) == count + len(approving), 120)
            until(lambda: all({"started": "measure"} in dict(streams[u]).values() for u in users))
        finally:
            service.close()

    async def after_the_restart(user):
        async with service.client(user) as client:
            if user in approving:
                reply = await client.post("/chat", json={"text": f"Salt for {user}"})
                assert reply.json()["reply"].startswith("outcome unknown: order was cut off")
            else:
                reply = await client.post("/chat/requests/1?approve=true")
                assert reply.json() == {"reply": f"Ordered salt of {user}."}
            assert await read(client, streams[user]) == await read(client, [])
            outcomes = [data["outcome"] for _, data in streams[user] if "outcome" in data]
            assert outcomes == ["ok", "unknown", "ok", "ok"]
            assert (await client.get("/jobs/first")).json()["output"] == {
                "sample": user,
                "purity": None,
            }
            assert set(re.findall(r"user-\d\d", (await client.get("/me")).text)) == {user}

    async def a_stranger_and_an_erasure():
        async with service.client("user-99") as stranger, service.client(users[0]) as leaver:
            for path in ("/jobs/first", "/jobs/first/events"):
                assert (await stranger.get(path)).status_code == 400
            assert (await leaver.put("/jobs/first", json={"goal": "Another"})).status_code == 400
            far = {"Last-Event-ID": str(10**12)}
            assert (await leaver.get("/jobs/first/events", headers=far)).status_code == 400
            assert (await leaver.delete("/me")).status_code == 204

    async def together(*work):
        await asyncio.gather(*work)

    with closing(service := Service(lab)):
        service.start(tool_seconds=600)
        killing = asyncio.to_thread(kill_when_all_are_in_a_tool)
        asyncio.run(together(killing, *map(until_the_kill, users)))
        service.start(tool_seconds=0)
        asyncio.run(together(*map(after_the_restart, users)))
        assert service.actions() == {(user, a): 1 for user in users for a in ("order", "measure")}
        asyncio.run(a_stranger_and_an_erasure())
    left = [p for p in (service.data / "agents").rglob("*") if p.is_file()]
    assert left and not any(b"user-00" in bytes(path) + path.read_bytes() for path in left)
