"""A mirror in a real S3 server, behind a link that is slow or stalls."""

import signal
from contextlib import closing

import internals
import pytest
from lab import HELD, until
from proxy import Proxy

from agent import Agent

pytestmark = pytest.mark.slow

MIRROR = "s3://lab/agents"
SIZE = 2_000_000
LOUD = {"id": "loud", "run": f"yes | head -c {SIZE}"}
OVER_THE_DEFAULT = SIZE / 35  # bytes a second: obstore's default ends a request after 30 s


@pytest.fixture
def link(s3, monkeypatch):
    with closing(Proxy(s3.ports["s3.port"])) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy


@pytest.fixture
def mirrored(lab, link):
    assert lab.run(id="a", plan=lab.plan(LOUD), mirror=MIRROR).exit_code == 0
    link.moved = 0


def output_sizes(folder):
    return [path.stat().st_size for path in folder.glob("a/jobs/*/output.txt")]


def is_moving_the_output(link):
    return link.moved > SIZE / 8


def leftovers(folder):
    return [*folder.glob("a/**/.restore-*"), *folder.glob("a/**/*.tmp"), *folder.glob("a/journal")]


def test_a_slow_download_goes_on_to_its_end(lab, link, mirrored):
    link.rate = OVER_THE_DEFAULT
    ran = lab.cli("--dir", "elsewhere", "--resume", "a", "--mirror", MIRROR)
    assert ran.code == 0 and output_sizes(lab.root / "elsewhere") == [SIZE], ran.err


def test_a_slow_upload_keeps_the_lease_and_is_waited_for(lab, link, monkeypatch):
    monkeypatch.setattr(internals.mirror, "FLUSH_SECONDS", 15)
    link.rate = OVER_THE_DEFAULT
    assert lab.run(id="a", plan=lab.plan(LOUD), mirror=MIRROR).exit_code == 0
    assert "Warning" not in lab.said() and "Still uploading" in lab.said()
    link.rate = None
    assert Agent(resume="a", dir="elsewhere", mirror=MIRROR).run().exit_code == 0
    assert output_sizes(lab.root / "elsewhere") == [SIZE]


def test_a_second_machine_is_kept_out_during_a_slow_upload(lab, link, monkeypatch):
    monkeypatch.setenv("STAYER_LEASE_SECONDS", "9")
    link.rate = SIZE / 100
    lab.plan({"run": "while [ ! -e begin ]; do sleep 0.02; done"}, LOUD, {"run": HELD})
    lab.start("--id", "a", "--plan", "plan.json", "--mirror", MIRROR)
    until(lambda: Agent.list("nowhere", MIRROR))
    lab.write("begin", "")
    until(lambda: is_moving_the_output(link))
    second = lab.cli("--dir", "elsewhere", "--resume", "a", "--mirror", MIRROR)
    assert second.code == 75 and "is being run by" in second.err


def test_a_stalled_download_is_an_outage_and_leaves_nothing(lab, link, mirrored, monkeypatch):
    monkeypatch.setattr(internals.bucket, "STALL_SECONDS", 3)
    link.rewrite = lambda exchange: len(exchange.body) == SIZE and link.flowing.clear()
    outcome = Agent(resume="a", dir="elsewhere", mirror=MIRROR).run()
    assert (outcome.exit_code, outcome.reason) == (75, "mirror")
    assert leftovers(lab.root / "elsewhere") == []


def test_a_link_that_stalls_in_a_large_upload_is_noticed(lab, link, monkeypatch):
    def stall_and_recover(event):
        lab.events.append(event)
        if "is not being updated" in lab.said():
            link.rate, link.rewrite = None, lambda exchange: None
            link.flowing.set()
        if "has caught up" in lab.said():
            lab.release()

    monkeypatch.setattr(internals.bucket, "STALL_SECONDS", 3)
    monkeypatch.setattr(internals.mirror, "HEARTBEAT_SECONDS", 1)
    link.rate = SIZE / 30
    link.rewrite = lambda exchange: is_moving_the_output(link) and link.flowing.clear()
    plan = lab.plan(LOUD, {"run": HELD, "timeout": 60})
    assert Agent(plan=plan, mirror=MIRROR, on_event=stall_and_recover).run().exit_code == 0


def test_a_signal_is_not_held_up_by_a_download(lab, link, mirrored):
    link.rate = OVER_THE_DEFAULT * 2
    running = lab.start("--dir", "elsewhere", "--resume", "a", "--mirror", MIRROR)
    until(lambda: is_moving_the_output(link))
    assert running.signal(signal.SIGTERM).finish().code == 143
    assert link.moved < SIZE and leftovers(lab.root / "elsewhere") == []


def test_a_signal_is_not_held_up_by_an_upload(lab, link):
    link.rate = OVER_THE_DEFAULT
    running = lab.start("--plan", lab.plan(LOUD, {"run": HELD}), "--mirror", MIRROR)
    until(lambda: is_moving_the_output(link))
    assert running.signal(signal.SIGTERM).finish().code == 143
    assert link.moved < SIZE and "is behind" in running.err
