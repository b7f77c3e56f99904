"""The signals that schedulers send, in the orders that they send them, at the worst moments."""

import os
import signal

import pytest
from lab import until
from scripted import Stall, call, done

pytestmark = pytest.mark.slow

SIGNALS = {
    "TERM": [signal.SIGTERM],
    "USR1": [signal.SIGUSR1],
    "USR2": [signal.SIGUSR2],
    "HUP": [signal.SIGHUP],
    "CONT and TERM, twice": [signal.SIGCONT, signal.SIGTERM] * 2,
}
# Holds the runner between writing its first checkpoint and putting that in place.
SLOW_SAVE = """
import os, time
replace = os.replace

def held(draft, path):
    if str(path).endswith("a.json") and not os.path.exists("saving"):
        open("saving", "w").close()
        while not os.path.exists("go"):
            time.sleep(0.02)
    replace(draft, path)

os.replace = held
"""


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("during", ["a request", "a tool", "a save"])
@pytest.mark.parametrize("name", SIGNALS)
def test_it_stops_cleanly_and_the_same_command_carries_on(lab, server, name, during, send):
    server.will(*[Stall()] * (during == "a request"), call("mark_and_block", text="1"), done())
    site = lab.write("site/sitecustomize.py", SLOW_SAVE).parent
    env = os.environ | {"PYTHONPATH": str(site)} if during == "a save" else None
    running = lab.start(*lab.one_task(), env=env)
    moments = {"a request": lambda: server.requests, "a tool": lab.ledger}
    until(moments.get(during, (lab.root / "saving").exists))
    for number in SIGNALS[name]:
        send(running.pid, number)
    if during == "a tool":
        until(lambda: "Stopping" in running.err)
    lab.release()
    assert running.finish().code == 128 + number
    assert lab.state()["stop"]["status"] == "interrupted"
    resumed = lab.cli(*lab.one_task())
    assert resumed.code == 0 and lab.ledger() == ["1"] and "outcome unknown" not in resumed.err
