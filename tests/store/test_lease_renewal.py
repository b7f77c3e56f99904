"""Leases renewed by the shared thread, against filelock's own, which earlier releases hold."""

import asyncio
import threading

import pytest
from filelock import SoftFileLease, Timeout
from internals import Lease
from lab import until
from scripted import Stall, done

from agent import Agent


@pytest.mark.slow
def test_filelock_cannot_take_a_lease_that_is_being_renewed(lab, server, monkeypatch):
    monkeypatch.setenv("STAYER_LEASE_SECONDS", "1")
    server.will(Stall())
    running = lab.start(*lab.one_task())
    until(lambda: server.requests)
    contender = SoftFileLease(lab.dir / "a/lease", lease_duration=1)
    with pytest.raises(Timeout):
        contender.acquire(timeout=2)
    assert contender.owner.pid == running.pid
    assert (lab.dir / "a/lease").stat().st_mode & 0o777 == 0o600
    running.signal(9).finish()
    with contender.acquire(timeout=60):
        assert lab.cli("--resume").code == 75


def test_a_short_lease_is_renewed_beside_a_long_one(lab, server, monkeypatch):
    server.rule = Stall()
    lab.one_task()

    async def main():
        agents, runs = [], []
        for name, seconds in (("long", "3600"), ("short", "0.3")):
            monkeypatch.setenv("STAYER_LEASE_SECONDS", seconds)
            agents.append(Agent(id=name, plan="plan.json"))
            runs.append(asyncio.create_task(agents[-1].arun()))
            await asyncio.to_thread(until, lambda: len(server.requests) == len(runs))
        lease = lab.dir / "short/lease"
        first = lease.stat().st_mtime_ns
        await asyncio.to_thread(until, lambda: lease.stat().st_mtime_ns > first)
        for agent in agents:
            agent.interrupt()
        await asyncio.gather(*runs)

    asyncio.run(main())


def test_a_run_cancelled_while_it_takes_the_lease_leaves_none(lab, server, monkeypatch):
    taking, go_on, take = threading.Event(), threading.Event(), Lease.try_to_take

    def slowly(lease):
        taking.set()
        assert go_on.wait(60)  # which only the loop sets
        return take(lease)

    monkeypatch.setattr(Lease, "try_to_take", slowly)
    server.rule = done()
    lab.one_task()

    async def main():
        run = asyncio.create_task(Agent(id="a", plan="plan.json").arun())
        await asyncio.to_thread(taking.wait)
        run.cancel()
        asyncio.get_running_loop().call_later(0.05, go_on.set)
        await asyncio.gather(run, return_exceptions=True)

    asyncio.run(main())
    assert not (lab.dir / "a/lease").exists() and lab.run_task().status == "completed"
