"""One writer, also when the holder is suspended, on another host, or has no flock."""

import os
import signal
import socket
import time

import pytest
from lab import until
from scripted import Stall, call, done

from agent import Agent

NO_LOCKS = """
import errno, fcntl

def refuse(*args):
    raise OSError(errno.FAULT, "No locks")

fcntl.flock = fcntl.lockf = refuse
"""


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["ENOSYS", "ENOLCK"])
def test_of_eight_resumers_one_runs_even_without_flock(lab, server, monkeypatch, fault):
    server.will(call("mark", text="1"))
    lab.run_task(max_steps=1)
    site = lab.write("site/sitecustomize.py", NO_LOCKS.replace("FAULT", fault))
    monkeypatch.setenv("PYTHONPATH", str(site.parent))
    server.will(call("mark_and_block", text="2"), done())
    eight = [lab.start("--resume", "--max-steps", "9") for _ in range(8)]
    until(lambda: sum(one.poll() is None for one in eight) == 1 and len(lab.ledger()) == 2)
    [winner] = [one for one in eight if one.poll() is None]
    for loser in (one.finish() for one in eight if one is not winner):
        assert loser.code == 75 and f"process {winner.pid}" in loser.err
    assert lab.cli("--list", "--json").json[0]["status"] == "running"
    lab.release()
    assert winner.finish().code == 0 and lab.ledger() == ["1", "2"] and len(server.requests) == 3


@pytest.mark.slow
@pytest.mark.parametrize("during", ["a tool", "a model call"])
def test_a_suspended_holder_writes_and_starts_nothing_when_it_wakes(
    lab, server, monkeypatch, during
):
    def suspend(seen):
        sleeper.signal(signal.SIGSTOP)
        return call("mark", text="late")

    monkeypatch.setenv("STAYER_LEASE_SECONDS", "1")
    in_a_tool = during == "a tool"
    server.will(call("mark_and_block", text="1") + call("mark", text="2") if in_a_tool else suspend)
    sleeper = lab.start(*lab.one_task())
    until(lab.ledger if in_a_tool else lambda: server.requests)
    sleeper.signal(signal.SIGSTOP)
    server.will(done("by the second"))
    assert lab.cli("--resume").code == 0
    before, marks = lab.stored(), lab.ledger()
    lab.release()
    woken = sleeper.signal(signal.SIGCONT).finish()
    assert woken.code == 75 and "taken this agent over" in woken.err
    changed = {path.name for path, _ in lab.stored().items() ^ before.items()}
    assert changed <= {"log.jsonl"}  # any process may add to the log, under its own pid
    assert lab.ledger() == marks and len(server.requests) == 2


def leave_a_foreign_lease(lab, server):
    server.will(Stall(), done())
    running = lab.start(*lab.one_task())
    until(lambda: server.requests)
    running.signal(signal.SIGKILL).finish()
    lease = lab.dir / "a/lease"
    lease.write_text(lease.read_text().replace(socket.gethostname(), "node-17"))
    return lease


@pytest.mark.slow
def test_another_hosts_lease_is_refused_while_renewed_and_then_taken(lab, server, monkeypatch):
    monkeypatch.setenv("STAYER_LEASE_SECONDS", "2")
    lease = leave_a_foreign_lease(lab, server)
    refused = lab.start("--resume")
    until(lambda: os.utime(lease) or refused.poll() is not None)
    assert refused.finish().code == 75 and "on node-17" in refused.err
    assert lab.cli("--resume").code == 0


def test_a_lease_dated_in_the_future_by_a_wrong_clock_is_taken(lab, server, monkeypatch):
    monkeypatch.setenv("STAYER_LEASE_SECONDS", "1")
    os.utime(leave_a_foreign_lease(lab, server), (time.time() + 3600,) * 2)
    assert lab.cli("--resume").code == 0


@pytest.mark.slow
@pytest.mark.parametrize("content", [b"", bytes(60)])
def test_a_damaged_lease_is_taken(lab, server, monkeypatch, content):
    monkeypatch.setenv("STAYER_LEASE_SECONDS", "1")
    leave_a_foreign_lease(lab, server).write_bytes(content)
    assert Agent.list()[0].status == "crashed"
    assert lab.cli("--resume").code == 0


HOLDS_THE_GIL = """
import ctypes, os
from agent import tool

@tool
def compute():
    os.mkfifo("gate")
    ctypes.PyDLL(None).open(b"gate", os.O_RDONLY)
"""


@pytest.mark.slow
@pytest.mark.parametrize("clock_step", [0, 3600, -3600])
def test_a_live_local_holder_is_never_replaced(lab, server, monkeypatch, clock_step):
    monkeypatch.setenv("STAYER_LEASE_SECONDS", "0.3")
    server.will(call("compute"), done())
    flags = lab.one_task()
    lab.write("tools.py", HOLDS_THE_GIL)
    busy = lab.start(*flags)
    until((lab.root / "gate").exists)
    time.sleep(0.5)  # the lease runs out
    os.utime(lab.dir / "a/lease", (time.time() - clock_step,) * 2)
    second = lab.cli("--resume")
    assert second.code == 75 and f"process {busy.pid}" in second.err
    assert [(one.status, one.faults) for one in Agent.health()] == [("running", ())]
    (lab.root / "gate").write_text("")
    assert busy.finish().code == 0 and len(server.requests) == 2


@pytest.mark.slow
def test_a_live_local_holder_is_not_replaced_through_its_mirror(lab, server, monkeypatch):
    monkeypatch.setenv("STAYER_LEASE_SECONDS", "1")
    server.will(call("compute"), done())
    flags = *lab.one_task(), "--mirror", str(lab.scratch / "mirror")
    lab.write("tools.py", HOLDS_THE_GIL)
    busy = lab.start(*flags)
    until((lab.root / "gate").exists)
    second = lab.cli(*flags, "--dir", "other")
    assert second.code == 75 and f"is being run by process {busy.pid}" in second.err
    (lab.root / "gate").write_text("")
    assert busy.finish().code == 0


def test_a_process_that_only_has_the_holders_pid_holds_nothing(lab, server):
    server.will(Stall(), done())
    running = lab.start(*lab.one_task())
    until(lambda: server.requests)
    running.signal(signal.SIGKILL).finish()
    lease = lab.dir / "a/lease"
    lease.write_text(lease.read_text().replace(f"pid={running.pid}", f"pid={os.getpid()}"))
    assert Agent.list()[0].status == "crashed" and lab.cli("--resume").code == 0
