"""A stop, a cancellation or another task can come while a write is under way in its thread."""

import asyncio
import threading
from contextlib import suppress

import pytest
from internals import Backends, Disk
from lab import until
from scripted import Say, call, done

from agent import Agent

LONG = "long " * 50_000


class PausingDisk(Disk):
    """The first write that holds `marker` waits until the test has acted."""

    def __init__(self, marker):
        self.marker, self.reached, self.go_on = marker, threading.Event(), threading.Event()

    def write(self, descriptor, data):
        if self.marker in data and not self.reached.is_set():
            self.reached.set()
            self.go_on.wait(60)
        super().write(descriptor, data)


@pytest.fixture
def during(monkeypatch):
    def during(marker, act, **options):
        async def main():
            agent = Agent(id="a", plan="plan.json", **options)
            run = asyncio.create_task(agent.arun())
            assert await asyncio.to_thread(disk.reached.wait, 60)
            await act(agent, run)
            disk.go_on.set()
            with suppress(asyncio.CancelledError):
                return await run

        disk = PausingDisk(marker.encode())
        monkeypatch.setattr(Agent, "_backends", Backends(disk=disk))
        return asyncio.run(main())

    return during


async def cancel(agent, run):
    run.cancel()
    await asyncio.sleep(0.1)  # for it to reach the task's worker


async def stop(agent, run):
    agent.stop()


@pytest.fixture
def send():
    def send() -> str:
        """Send it."""
        send.calls += 1
        return LONG

    send.calls = 0
    return send


@pytest.mark.parametrize(
    ("marker", "act"),
    [("call_started", stop), ("call_started", cancel), (LONG, cancel)],
    ids=["stop", "cancel", "saving"],
)
def test_a_tool_runs_once_and_its_result_is_kept(lab, server, during, send, marker, act):
    lab.plan("Send")
    server.will(call("send"), done())
    during(marker, act, tools=[send])
    assert send.calls == (marker == LONG)
    assert lab.resume(tools=[send]).exit_code == 0 and send.calls == 1
    assert server.requests[-1].results[0].startswith("long long")


def test_a_long_reply_is_kept_and_counted(lab, server, during):
    lab.plan("Write")
    server.will(Say(LONG) + done())
    during(LONG, cancel)
    assert lab.resume().exit_code == 0
    assert len(server.requests) == Agent(resume="a").show()["usage"]["steps"] == 1


def test_a_command_is_not_started_after_a_stop(lab, during):
    lab.plan({"run": "echo ran >> ledger", "once": True})
    assert during("job_started", stop).reason == "stopped" and lab.ledger() == []
    assert lab.resume().exit_code == 0 and lab.ledger() == ["ran"]


def test_a_reply_that_is_still_being_saved_counts_toward_max_steps(lab, server, during):
    def reply(seen):
        if seen.task == "long":
            return Say(LONG) + call("get_progress")
        saving.wait(60)
        return call("get_progress")

    async def let_the_other_task_go_on(agent, run):
        saving.set()
        await asyncio.to_thread(until, lambda: agent.progress.steps)
        await asyncio.sleep(0.2)

    server.rule, saving = reply, threading.Event()
    lab.plan(*({"id": name, "description": name, "after": []} for name in ("long", "short")))
    outcome = during(LONG, let_the_other_task_go_on, parallel=2, max_steps=3)
    assert (outcome.reason, len(server.requests)) == ("budget", 3)  # with the account
