"""--temporal, on a real server."""

import asyncio
import base64
import json
import re
import shlex
import shutil
import signal
import time
from collections import Counter
from contextlib import closing

import internals
import pytest
from internals import RemoteInbox
from lab import HELD, TOOLS, until
from scripted import call
from services import Temporal, free_ports
from tls_front import TlsFront

from agent import Agent, Pause, UsageError, Worker

pytestmark = pytest.mark.slow

DONE, MIRROR = ("completed", "done"), "s3://lab/fleet"
SLOW = """
@tool
def slow(text: str, context: ToolContext):
    note(context, text)
    time.sleep(0.2)
    return text
"""


def payloads(histories):
    """All that Temporal holds, with what is in base64 decoded."""
    text = "".join(history.to_json() for history in histories)
    encoded = re.findall(r'"data": "([^"]*)"', text)
    assert encoded
    return text + "".join(base64.b64decode(one).decode(errors="replace") for one in encoded)


def test_agents_in_a_shared_folder_are_run_and_steered(lab, fleet, temporal):
    through = ("--temporal", temporal.address)
    plan = fleet.plan("a", [call("wait", seconds=1), call("gated", text="A")])
    assert (
        lab.cli("--queue", "--id", "a", "--plan", plan, "--tools", "tools.py", *through).code == 0
    )
    fleet.submit("b", [call("wait", seconds=3600)], temporal=temporal.address)
    fleet.submit("c", [call("wait", seconds=3600)], temporal=temporal.address)
    assert fleet.work().code == 0 and not fleet.server.requests  # they are Temporal's
    worker = fleet.worker(*through)
    fleet.until("a", "approval")
    fleet.until("c", "wait")
    assert lab.cli("--approve", "a").code == lab.cli("--stop", "c").code == 0
    for name in ("c", "b"):
        assert lab.cli("--tell", name, "Wake up").code == 0
    fleet.until("a", "done")
    fleet.until("b", "done")
    assert fleet.states()["c"] == ("interrupted", "stopped") and lab.ledger() == ["A"]
    assert worker.signal(signal.SIGTERM).finish().code == 143


def test_a_machine_with_no_copy_reaches_an_agent_that_is_running(lab, fleet, temporal, s3):
    through = ("--temporal", temporal.address, "--mirror", MIRROR)
    script = [call("gated", text="A"), call("mark_and_block", text="B"), call("safe_block")]
    fleet.submit("a", script, temporal=temporal.address, mirror=MIRROR)
    fleet.worker("--dir", lab.scratch / "worker", *through)
    fleet.until("a", "approval", mirror=MIRROR)
    elsewhere = ("--dir", lab.scratch / "elsewhere", *through)
    assert "gated" in lab.cli("--show", "a").out
    assert "may have gone on elsewhere" in lab.cli("--report", "a").err
    suggested = re.search(r"No: .* (--deny a .*)", lab.cli("--show", "a", *elsewhere).out)[1]
    deny, name, *where = shlex.split(suggested)
    assert "gated" in lab.cli("--show", "a", "--task", "a", *elsewhere).out
    assert lab.cli(deny, name, "Not today", *where).code == 0
    until(lab.ledger)
    assert "Not today" in fleet.server.requests[-1].text
    assert lab.cli("--show", "a", "--json", *elsewhere).json["status"] == "running"
    assert lab.cli("--tell", "a", "Mind the gap", *elsewhere).code == 0
    until(lambda: Agent(resume="a", dir=lab.scratch / "worker").show()["directions"])
    assert lab.cli("--stop", "a", *elsewhere).code == 0
    assert fleet.states(mirror=MIRROR) == {"a": ("interrupted", "stopped")}
    lab.release()
    queued = lab.cli("--queue", "--resume", "a")
    assert queued.code == 0 and f"--worker {' '.join(through)}" in queued.err
    fleet.until("a", "done", mirror=MIRROR)
    assert lab.ledger().count("B") == 1 and not list(lab.scratch.parent.glob("**/damaged/*"))
    assert not (lab.scratch / "elsewhere").exists()


def test_a_stop_outlasts_the_worker_that_read_it(lab, fleet, temporal):
    mirror, folder = lab.scratch / "mirror", lab.scratch / "worker"
    flags = ("--dir", folder, "--temporal", temporal.address, "--mirror", mirror)
    kills_the_worker = f"trap 'kill -9 $(cat worker.pid)' TERM; {HELD}"
    plan = lab.plan({"run": kills_the_worker})
    Agent(id="a", plan=plan, temporal=temporal.address, mirror=mirror).submit()
    worker = fleet.worker(*flags)
    lab.write("worker.pid", str(worker.pid))
    until(lab.ledger)
    stopping = lab.start("--stop", "a")
    assert worker.finish().code == -signal.SIGKILL
    lab.release()
    fleet.worker(*flags)
    until(lambda: fleet.listed(mirror=mirror)["a"].reason in ("stopped", "done"), 90)
    assert fleet.states(mirror=mirror) == {"a": ("interrupted", "stopped")}
    assert lab.ledger() == ["started"] and stopping.finish().code in (0, 75)
    assert lab.cli("--queue", "--resume", "a").code == 0
    fleet.until("a", "done", mirror=mirror)


def test_a_stop_that_no_worker_has_seen_is_not_reported_as_done(lab, fleet, temporal):
    fleet.submit("a", temporal=temporal.address, mirror=lab.scratch / "mirror")
    assert lab.cli("--resume", "a").code == lab.cli("--tell", "a", "One more thing").code == 0
    stopping = lab.cli("--stop", "a")
    assert stopping.code == 75 and "no worker has carried that out yet" in stopping.err


def test_of_two_answers_sent_at_once_one_is_refused(lab, temporal, monkeypatch):
    def deny_first(inbox, answer):
        monkeypatch.setattr(RemoteInbox, "send_answer", send_answer)
        Agent(resume="a").deny()
        return send_answer(inbox, answer)

    plan = lab.plan({"run": "echo ran >> ledger", "approval": True})
    lab.run(id="a", plan=plan, temporal=temporal.address, mirror=lab.scratch / "mirror")
    send_answer = RemoteInbox.send_answer
    monkeypatch.setattr(RemoteInbox, "send_answer", deny_first)
    with pytest.raises(UsageError, match="answered by somebody else"):
        Agent(resume="a").approve()
    assert lab.resume().status == "failed" and not lab.ledger()


def test_an_agent_is_not_deleted_while_workers_would_run_it_from_its_mirror(lab, fleet, temporal):
    fleet.submit("a", temporal=temporal.address, mirror=lab.scratch / "mirror")
    with pytest.raises(Pause, match="--stop a"):
        Agent(id="a").delete()
    assert lab.resume().status == "completed" and Agent(id="a").delete().id == "a"


@pytest.mark.parametrize("gone", ["workers", "mirror"])
def test_an_agent_can_be_deleted_once_its_workers_or_its_mirror_are_gone(lab, fleet, gone):
    mirror, down = lab.scratch / "mirror", f"127.0.0.1:{free_ports(1)[0]}"
    flags = ("--id", "a", "--plan", fleet.plan("a", []), "--temporal", down, "--mirror", mirror)
    assert lab.cli("--queue", *flags).code == lab.cli("--delete", "a", "--yes").code == 75
    shutil.rmtree(mirror) if gone == "mirror" else lab.cli("--stop", "a")
    deleted = lab.cli("--delete", "a", "--yes")
    assert (deleted.code, fleet.listed()) == (0, {})
    assert deleted.err.count("workers may run it from there") == (gone == "mirror")


def test_a_worker_leaves_an_agent_of_another_queue_alone(lab, fleet, temporal, monkeypatch):
    mirror, down = lab.scratch / "mirror", f"127.0.0.1:{free_ports(1)[0]}"
    with monkeypatch.context() as patch:
        patch.setenv("STAYER_TEMPORAL_QUEUE", f"other-{temporal.queue}")
        for name in ("old", "new"):
            with pytest.raises(Pause):
                fleet.submit(name, [call("mark", text=name)], temporal=down, mirror=mirror)
    for path in mirror.glob("old/manifests/*"):  # as format 2 wrote them
        path.write_text(json.dumps(json.loads(path.read_text()) | {"next_run": None}))
    flags = ("--temporal", temporal.address, "--mirror", mirror)
    fleet.worker("--dir", lab.scratch / "worker", *flags)

    def have_all_ended():
        ends = [history.events[-1] for history in temporal.histories()]
        field = "workflow_execution_completed_event_attributes"
        return ends and all(end.HasField(field) for end in ends)

    until(have_all_ended)
    assert not lab.ledger() and list(mirror.glob(".workers/wake/new.*"))
    monkeypatch.setenv("STAYER_TEMPORAL_QUEUE", f"other-{temporal.queue}")
    fleet.worker("--dir", lab.scratch / "other", *flags)
    until(lambda: sorted(lab.ledger()) == ["new", "old"])


def test_an_agent_that_the_mirror_did_not_get_is_named(lab, fleet, temporal, s3):
    flags = ("--temporal", temporal.address, "--mirror", MIRROR)
    s3.close()
    queued = lab.cli("--queue", "--plan", fleet.plan("a", []), *flags)
    [name] = fleet.listed()
    assert queued.code == 75 and f"use --queue --resume {name}." in queued.err


@pytest.mark.parametrize("is_mirrored", [False, True])
def test_an_unreachable_server_loses_nothing(lab, fleet, temporal, is_mirrored):
    mirror = ("--mirror", lab.scratch / "mirror") if is_mirrored else ()
    where = {"mirror": mirror[1]} if is_mirrored else {}
    through, down = ("--temporal", temporal.address), f"127.0.0.1:{free_ports(1)[0]}"
    plan = fleet.plan("a", [call("gated", text="A")])
    flags = ("--id", "a", "--plan", plan, "--tools", "tools.py", *mirror)
    queued = lab.cli("--queue", *flags, "--temporal", down)
    assert (queued.code, queued.out) == (75, "a\n") and "a is saved" in queued.err
    assert lab.cli("--worker", "--temporal", down).code == 75
    fleet.worker(*through, *mirror, *["--dir", lab.scratch / "worker"] * is_mirrored)
    fleet.until("a", "approval", **where)
    approved = lab.cli("--approve", "a")
    assert approved.code == 0 and "Cannot use Temporal" in approved.err
    fleet.until("a", "done", **where)
    assert lab.ledger() == ["A"]


@pytest.mark.parametrize("is_named", [False, True])
def test_an_old_copy_is_never_run_while_the_mirror_is_down(lab, fleet, temporal, is_named):
    mirror, away = lab.scratch / "mirror", lab.scratch / "away"
    fleet.submit("a", [call("mark", text="A")], temporal=temporal.address, mirror=mirror)
    assert lab.cli("--resume", "a", "--dir", lab.scratch / "other", "--mirror", mirror).code == 0
    mirror.rename(away)
    worker = fleet.worker("--temporal", temporal.address, *["--mirror", mirror] * is_named)
    until(lambda: f"mirror {mirror}" in worker.err)
    away.rename(mirror)
    fleet.until("a", "done")
    assert lab.ledger() == ["A"]


def test_a_schedule_is_stopped_between_cycles_and_by_hand(lab, fleet, temporal, monkeypatch):
    mirror = lab.scratch / "mirror"
    lab.plan({"run": "echo ran >> ledger"})
    Agent(id="a", plan="plan.json", every="1d", temporal=temporal.address, mirror=mirror).submit()
    fleet.worker(
        "--dir", lab.scratch / "worker", "--temporal", temporal.address, "--mirror", mirror
    )
    fleet.until("a", "schedule", mirror=mirror)
    monkeypatch.delenv("STAYER_TEMPORAL_QUEUE")  # the agent remembers it
    assert lab.cli("--stop", "a").code == 0 and fleet.listed(mirror=mirror)["a"].reason == "stopped"
    by_hand = lab.start("--resume", "a")
    until(lambda: "the next cycle" in by_hand.err)
    assert lab.cli("--stop", "a").code == 0 and by_hand.finish().code == 130
    assert lab.cli("--resume", "a", "--every", "3s", "--no-wait").code == 75
    until(lambda: len(lab.ledger()) >= 3)  # the worker has taken it back
    assert Agent(resume=Agent(resume="a").fork()).show()["reason"] == "forked"


def test_the_workspace_travels_and_a_command_keeps_its_agent_in_place(lab, fleet, temporal):
    mirror = lab.scratch / "mirror"
    lab.write("project/input", "from the laptop\n")
    plan = lab.plan({"run": f"sleep 8; cat input >> {lab.root}/ledger"})
    where = {"temporal": temporal.address, "mirror": mirror, "mirror_files": True}
    Agent(id="a", plan=plan, workspace="project", **where).submit()
    shutil.rmtree(lab.root / "project")
    through = ("--temporal", temporal.address, "--mirror", mirror)
    workers = [fleet.worker("--dir", lab.scratch / name, *through) for name in ("one", "two")]
    fleet.until("a", "done", mirror=mirror)
    assert lab.ledger() == ["from the laptop"]
    assert not any("sleeping (command)" in one.err for one in workers)


def test_tls_and_an_api_key_come_from_the_settings(lab, fleet, temporal):
    key = "made-up-temporal-key"
    with closing(TlsFront(temporal.port, lab.scratch / "ca.pem")) as front:
        lab.plan({"id": "t", "run": 'echo "key=$TEMPORAL_API_KEY" >> ledger'})
        flags = ("--queue", "--id", "a", "--plan", "plan.json", "--temporal", front.address)
        lab.write(".env", f"TEMPORAL_API_KEY={key}")
        assert lab.cli(*flags).code == 75 and not front.headers  # the certificate is not trusted
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TEMPORAL_TLS_SERVER_CA_CERT_PATH", str(lab.scratch / "ca.pem"))
            patch.setenv("TEMPORAL_API_KEY", key)
            assert lab.cli(*flags).code == 0
            fleet.worker("--temporal", front.address)
        fleet.until("a", "done")
        lab.close()
    assert {one.get("authorization") for one in front.headers} == {f"Bearer {key}"}
    assert lab.ledger() == ["key="] and key.encode() not in b"".join(lab.stored().values())


def test_a_missing_extra_names_its_install_command(lab, monkeypatch):
    lab.write("hide/sitecustomize.py", "import sys; sys.modules['temporalio'] = None")
    monkeypatch.setenv("PYTHONPATH", str(lab.root / "hide"))
    for flags in (["--worker"], ["--queue", "--goal", "G"]):
        ran = lab.cli(*flags, "--temporal", "127.0.0.1:1")
        assert ran.code == 2 and "pip install '.[temporal]'" in ran.err and not lab.dir.exists()


@pytest.mark.parametrize(("is_mirrored", "stays_up"), [(False, True), (True, False)])
def test_agents_outlast_a_server_that_loses_its_data(
    lab, fleet, monkeypatch, is_mirrored, stays_up
):
    where = {"mirror": lab.scratch / "mirror"} if is_mirrored else {}
    flags = ("--mirror", where["mirror"], "--dir", lab.scratch / "worker") if is_mirrored else ()
    with closing(Temporal(lab.scratch).prepare(monkeypatch)) as temporal:
        given = where | {"temporal": temporal.address}
        fleet.submit("answered", [call("gated", text="A")], **given)
        fleet.submit("asleep", [call("wait", seconds=8), call("mark", text="B")], **given)
        fleet.submit("stopped", [call("wait", seconds=3600)], **given)
        fleet.agent("not-temporals", [call("mark", text="D")], **where).submit()
        worker = fleet.worker("--temporal", temporal.address, *flags)
        fleet.until("answered", "approval", **where)
        fleet.until("asleep", "wait", **where)
        assert lab.cli("--stop", "stopped").code == 0
        worker.signal(signal.SIGSTOP) if stays_up else worker.signal(signal.SIGTERM).finish()
        fleet.submit("queued", [call("mark", text="E")], **given)
        Agent(resume="answered").approve()
        temporal.close()
        for file in lab.scratch.glob("temporal.db*"):
            file.unlink()
        if stays_up:
            worker.signal(signal.SIGCONT)
        temporal.boot()
        if not stays_up:
            fleet.worker("--temporal", temporal.address, *flags)
        for name in ("answered", "asleep", "queued"):
            fleet.until(name, "done", **where)
    assert sorted(lab.ledger()) == ["A", "B", "E"]


def test_a_schedule_gets_past_the_limit_on_history(lab, fleet, monkeypatch):
    limit = 100  # a server's own is 51,200, which benchmarks/workers.py passes
    limits = (f"limit.historyCount.error={limit}", "limit.historyCount.suggestContinueAsNew=50")
    with closing(Temporal(lab.scratch, *limits).prepare(monkeypatch)) as temporal:
        lab.plan({"id": "t", "run": "echo ran >> ledger"})
        Agent(id="a", plan="plan.json", every="50ms", temporal=temporal.address).submit()
        fleet.worker("--temporal", temporal.address)
        until(lambda: len(lab.ledger()) >= 40, 120)
        lengths = [len(history.events) for history in temporal.histories()]
    assert max(lengths) < limit < sum(lengths) / 2


def test_100_agents_outlast_a_lost_worker_and_a_restart(lab, fleet, s3, monkeypatch):
    def script(name):
        first, second, third = (f"{name}-private-{n}" for n in range(3))
        sleep = call("wait", seconds=2)
        return [
            call("slow", text=first),
            sleep,
            call("gated", text=second),
            call("slow", text=third),
        ]

    def worker(name):
        folder = ("--dir", lab.scratch / name, "--concurrency", "5")
        return fleet.worker(*folder, "--temporal", temporal.address, "--mirror", MIRROR)

    def freeze_in_a_call(process, folder):
        """Whether it is now frozen in a tool, so that its loss must leave an agent in doubt."""
        process.send_signal(signal.SIGSTOP)
        ends = (path.read_text().splitlines()[-1:] for path in folder.glob("*/journal/*.jsonl"))
        if not (is_in_a_call := any('"call_started"' in line for end in ends for line in end)):
            process.send_signal(signal.SIGCONT)
        return is_in_a_call

    def answer_approvals():
        """Whether every agent has ended, or asks about what the lost worker may have done."""
        listed = fleet.listed(mirror=MIRROR).values()
        asking = (one for one in listed if one.reason == "approval" and "gated" in one.detail)
        for name in [one.id for one in asking if one.id not in approved][:10]:
            Agent(resume=name).approve()
            approved.add(name)
        time.sleep(1)
        return all(one.reason == "done" or "outcome unknown" in one.detail for one in listed)

    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up-model-key")
    monkeypatch.setenv("STAYER_LEASE_SECONDS", "10")
    lab.write("tools.py", TOOLS + SLOW)
    names, approved = [f"a{n}" for n in range(100)], set()
    with closing(Temporal(lab.scratch).prepare(monkeypatch)) as temporal:
        for name in names:
            fleet.submit(name, script(name), temporal=temporal.address, mirror=MIRROR)
        lost, kept = worker("lost"), worker("kept")
        until(lambda: len(lab.ledger()) >= 30, 200)
        until(lambda: freeze_in_a_call(lost, lab.scratch / "lost"), 200)
        lost.kill()
        lost.wait()
        shutil.rmtree(lab.scratch / "lost")
        added = worker("added")
        until(lambda: answer_approvals() or len(approved) >= 20, 300)
        temporal.close()
        answer_approvals()
        until(lambda: "The worker keeps trying" in kept.err)
        assert len(approved) < 95
        temporal.boot()
        until(answer_approvals, 600)
        held = payloads(temporal.histories())
    ended = Counter(fleet.states(mirror=MIRROR).values())
    print(ended)
    assert ended.keys() == {DONE, ("paused", "approval")} and ended[DONE] >= 95
    assert max(Counter(lab.ledger()).values()) == 1 and kept.poll() is added.poll() is None
    for name in (name for name, state in fleet.states(mirror=MIRROR).items() if state == DONE):
        assert {f"{name}-private-{n}" for n in range(3)} <= set(lab.ledger())
    assert '"id":"a7"' in held
    private = ("private", "The goal", "is done", "gated", "sk-made-up", "made-up-secret-key")
    assert [text for text in private if text in held] == []


def test_an_unexpected_error_in_watching_the_server_ends_the_worker(lab, temporal, monkeypatch):
    """Or it would go on without ever handing Temporal the agents that it has missed."""
    monkeypatch.setattr(internals.temporal_worker, "scan", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        asyncio.run(asyncio.wait_for(Worker(temporal=temporal.address).arun(), 60))


def test_heartbeats_are_as_rare_as_the_takeover_time_allows(lab, fleet, temporal):
    fleet.submit("a", [call("mark_and_block", text="A")], temporal=temporal.address)
    fleet.worker("--temporal", temporal.address)
    until(lab.ledger)
    beats = set()

    async def watch(client):
        [run] = [one async for one in client.list_workflows(f"TaskQueue = '{temporal.queue}'")]
        while len(beats - {0}) < 2:
            described = await client.get_workflow_handle(run.id).describe()
            [activity] = described.raw_description.pending_activities
            assert activity.attempt == 1
            beats.add(activity.last_heartbeat_time.ToSeconds())
            await asyncio.sleep(0.5)

    temporal.ask(watch)
    first, second = sorted(beats - {0})
    assert second - first >= 15
