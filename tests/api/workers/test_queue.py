"""--queue, and which agents a worker takes."""

import asyncio
import signal
import socket
import time

import pytest
import scripted
from lab import HELD, until
from scripted import call, done, error

from agent import Agent, Memory, Model, ToolContext, UsageError, Worker
from agent.testing import ScriptedModel

DONE, QUEUED = ("completed", "done"), ("paused", "queued")
FINISH = ("mark_task_complete", {"result": "done"})


def test_a_queued_agent_is_stored_and_not_run_until_a_worker_takes_it(lab, fleet, server):
    plan = fleet.plan("a", [call("mark", text="A")])
    queued = lab.cli("--queue", "--plan", plan, "--tools", "tools.py")
    name = queued.out.strip()
    assert queued.code == 0 and fleet.states() == {name: QUEUED} and not server.requests
    assert "paused (queued)" in lab.cli("--list").out
    worked = fleet.work("--json")
    assert (worked.code, worked.json["id"], worked.json["answer"]) == (0, name, "a is done")
    assert lab.ledger() == ["A"] and not Agent(resume=name).show()["incidents"]
    again = lab.cli("--queue", "--resume", name, "--json")
    assert (again.code, again.json["status"]) == (0, "completed")


def test_whoever_queues_needs_no_model(lab, fleet, monkeypatch):
    with monkeypatch.context() as without:
        without.delenv("OPENAI_BASE_URL")
        fleet.submit("a")
    assert fleet.work().code == 0 and Agent(resume="a").show()["provider"] == "openai"


def test_a_worker_without_a_model_says_so(lab):
    lab.cli("--queue", "--goal", "Look", "--provider", "mock", "--mock-delay", "0")
    assert "No language model worked on" in lab.cli("--worker", "--no-wait").err


def test_it_takes_the_crashed_due_answered_and_told(lab, fleet):
    for name, script in {
        "due": [call("wait", seconds=1)],
        "answered": [call("gated", text="approved")],
        "told": [],
    }.items():
        fleet.agent(name, script, no_wait=True, review=0).run()
    plan = fleet.plan("crashed", [call("die")])
    assert lab.cli("--id", "crashed", "--plan", plan, "--tools", "tools.py").code == -9
    lab.release()
    fleet.scripts |= {None: [scripted.plan("More")], "task-2": []}
    worker = fleet.worker()
    fleet.until("due", "done")
    fleet.until("crashed", "done")
    assert fleet.states()["answered"] == ("paused", "approval")
    lab.cli("--approve", "answered")
    lab.cli("--tell", "told", "Do more")
    until(lambda: set(fleet.states().values()) == {DONE} and fleet.listed()["told"].tasks_done == 2)
    assert lab.ledger().count("approved") == 1
    assert "crashed: die was cut off; running it again." in worker.err
    assert worker.signal(signal.SIGTERM).finish().code == 143


def test_it_leaves_alone_the_stopped_the_failed_and_those_that_need_a_person(lab, fleet, server):
    fleet.agent("failed", [call("mark_task_failed", reason="no")]).run()
    fleet.agent("budget", [call("mark", text="x")], max_steps=1).run()
    fleet.agent("asleep", [call("wait", seconds=0.3)], no_wait=True).run()
    fleet.submit("queued")
    plan = fleet.plan("ctrl-c", [call("wait", seconds=0.3)] * 1000)
    running = lab.start("--id", "ctrl-c", "--plan", plan)
    until(lambda: server.sent_for("ctrl-c"))
    running.signal(signal.SIGINT).finish()
    Agent(resume="failed").fork(id="fork")
    for name in ("asleep", "queued"):
        assert lab.cli("--stop", name).code == 0
    for name in ("failed", "asleep", "queued", "ctrl-c"):
        Agent(resume=name).tell("Go on")
    time.sleep(0.3)
    before, asked = fleet.states(), len(server.requests)
    assert fleet.work().code == 0
    assert fleet.states() == before and len(server.requests) == asked
    assert before["queued"] == before["asleep"] == ("interrupted", "stopped")
    assert lab.cli("--queue", "--resume", "budget", "--max-steps", "9").code == 0
    Agent(resume="failed").skip("failed")
    fleet.scripts[None] = lambda seen: error(402, "no credit")
    fleet.work()
    assert fleet.states()["budget"] == DONE and fleet.states()["failed"] != before["failed"]


@pytest.mark.parametrize("reset", [lambda agent: agent.redo("*"), lambda agent: agent.undo()])
def test_an_earlier_message_does_not_start_an_agent_that_was_reset(lab, fleet, reset):
    fleet.agent("a", [call("mark", text="A"), call("gated", text="B")], history=True).run()
    (agent := Agent(resume="a")).tell("Be careful")
    reset(agent)
    before = lab.ledger()
    assert fleet.work().code == 0 and lab.ledger() == before
    agent.tell("Go on")
    fleet.work()
    assert lab.ledger() == [*before, "A"]


@pytest.mark.slow
def test_one_that_waits_is_unloaded_and_is_not_written_to(lab, fleet):
    fleet.submit("sleeps", [call("wait", seconds=3600)])
    fleet.submit("asks", [call("gated", text="x")])
    fleet.submit("third")
    fleet.worker("--concurrency", "1")
    fleet.until("third", "done")
    until(lambda: not list(lab.dir.glob("*/lease")))
    before = lab.stored()
    time.sleep(1.5)
    assert lab.stored() == before and fleet.states()["sleeps"] == ("sleeping", "wait")
    lab.cli("--stop", "asks")
    lab.cli("--approve", "asks")
    lab.cli("--tell", "sleeps", "Wake up")
    fleet.until("sleeps", "done")
    assert fleet.states()["asks"] == ("interrupted", "stopped") and not lab.ledger()


@pytest.mark.slow
def test_a_schedule_goes_on_after_a_failed_cycle_and_ends_after_three(lab, fleet):
    lab.plan({"id": "t", "run": "echo ran >> ledger; false"})
    Agent(id="a", plan="plan.json", every="100ms").submit()
    fleet.worker()
    until(lambda: "3 cycles in a row" in fleet.listed()["a"].detail)
    time.sleep(0.5)
    assert lab.ledger() == ["ran"] * 3


@pytest.mark.slow
@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_long_command_holds_no_place(lab, fleet, is_stopped):
    lab.plan({"id": "t", "run": HELD})
    Agent(id="a", plan="plan.json").submit()
    fleet.submit("b")
    fleet.worker("--concurrency", "1")
    fleet.until("b", "done")
    if is_stopped:
        assert lab.cli("--stop", "a").code == 0
    lab.release()
    time.sleep(2)
    fleet.until("a", "stopped" if is_stopped else "done")
    assert lab.ledger() == ["started"]


def test_stop_reaches_an_agent_that_a_worker_runs(lab, fleet):
    fleet.submit("a", [call("mark_and_block", text="A")])
    worker = fleet.worker()
    until(lab.ledger)
    assert lab.cli("--stop", "a").code == 0
    fleet.submit("b")
    fleet.until("b", "done")
    assert fleet.states()["a"] == ("interrupted", "stopped") and worker.poll() is None


@pytest.mark.parametrize("signals", [1, 2])
def test_a_signal_drains_it_and_another_carries_on(lab, fleet, server, signals):
    fleet.submit("a", [call("mark_and_block", text="A"), call("mark", text="B")])
    first = fleet.worker()
    until(lab.ledger)
    first.signal(signal.SIGTERM)
    until(lambda: "has 30 s to finish" in (lab.dir / "a/log.jsonl").read_text())
    first.signal(signal.SIGTERM) if signals == 2 else lab.release()
    assert first.finish().code == 143 and fleet.states() == {"a": QUEUED}
    assert fleet.work().code == 0 and lab.ledger() == ["A", "B"]
    assert ("outcome unknown" in server.requests[-1].results[0]) == (signals == 2)


@pytest.mark.slow
def test_workers_share_a_folder_and_take_over_from_one_that_is_killed(lab, fleet):
    fleet.submit("held", [call("safe_block")])
    first = fleet.worker()
    until(lab.ledger)
    others = [fleet.worker("--concurrency", "2") for _ in range(2)]
    names = [fleet.submit(f"a{n}", [call("mark", text=f"a{n}")]) for n in range(8)]
    until(lambda: list(fleet.states().values()).count(DONE) == 8)
    first.kill()
    lab.release()
    fleet.until("held", "done")
    assert sorted(line for line in lab.ledger() if line in names) == names
    assert all(one.poll() is None for one in others)


@pytest.mark.slow
def test_health_names_what_no_worker_takes(lab, fleet, monkeypatch):
    fleet.submit("a", [call("gated", text="A")])
    assert lab.cli("--health").code == 0
    monkeypatch.setenv("STAYER_STALL_SECONDS", "0.01")
    for answer in (lambda: None, Agent(resume="a").approve):
        answer()
        checked = lab.cli("--health")
        assert checked.code == 1 and "No worker has taken it" in checked.out
        fleet.work()
        assert lab.cli("--health").code == 0


def test_a_worker_gives_each_agent_what_cannot_be_stored(lab, servers):
    async def whose(context: ToolContext) -> str:
        """Name the database."""
        seen.append((context.deps, asyncio.get_running_loop()))
        return "ok"

    async def per_agent(id, user):
        return {"deps": f"{id} of {user}", "model": Model("m", base_url=own.url, api_key=user * 4)}

    async def serve():
        for user in ("zoe", "bob"):
            await Agent(id=f"{user}-job", plan="plan.json", user=user, tools=[whose]).asubmit()
        worker = Worker(tools=[whose], per_agent=per_agent, on_outcome=ended.put_nowait)
        working = asyncio.create_task(worker.arun())
        outcomes = [await ended.get() for _ in range(2)]
        working.cancel()
        await asyncio.wait([working])
        return outcomes, asyncio.get_running_loop()

    own, seen, ended = servers(), [], asyncio.Queue()
    own.rule = lambda request: done() if request.results else call("whose")
    lab.plan({"id": "t", "description": "Do it"})
    outcomes, loop = asyncio.run(serve())
    assert [one.status for one in outcomes] == ["completed"] * 2
    assert set(seen) == {("zoe-job of zoe", loop), ("bob-job of bob", loop)}
    keys = {
        one.headers.get("authorization") or one.headers["Authorization"] for one in own.requests
    }
    assert keys == {f"Bearer {user * 4}" for user in ("zoe", "bob")}
    Memory(user="zoe").forget(agents=True)
    assert not any(b"zoe" in data for data in lab.stored().values())


def test_an_agent_with_functions_is_not_run_without_them(lab):
    def double(number: int) -> int:
        """Double it."""
        return 2 * number

    Agent("G", id="a", tools=[double]).submit()
    assert "Worker(tools=...)" in lab.cli("--worker", "--no-wait").err
    lab.cli("--queue", "--resume", "a")
    model = ScriptedModel([("double", {"number": 2}), FINISH])
    assert Worker(tools=[double], model=model, no_wait=True).run() == 0
    assert Agent.list()[0].status == "completed"
    Agent(id="b", plan=lab.plan({"run": "true"}), every="1d").submit()
    Worker(tools=[double], no_wait=True).run()
    Agent(resume="b", every="off").submit()
    assert lab.cli("--worker", "--no-wait").code == 0  # that worker's tools were not b's own


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--worker --yes", "--yes does not go with --worker"),
        ("--worker --no-history", "--no-history does not go with --worker"),
        ("--worker --concurrency 0", "from 1 to 1000"),
        ("--worker --mirror m", "needs --temporal"),
        ("--worker --dir plain/file", "Cannot write"),
        ("--worker --temporal http://x", "HOST:PORT"),
        ("--list --queue", "--queue does not go with --list: it goes with --goal"),
        ("--goal G --queue --no-wait", "does not go with --no-wait"),
        ("--goal G --concurrency 2", "goes with --worker"),
        ("--goal G --temporal 127.0.0.1:1", "needs --queue"),
        ("--goal G --queue --tools plain", "declares no tools"),
        ("--resume --queue", "There is no agent"),
    ],
)
def test_bad_usage_is_refused(lab, flags, said):
    lab.write("plain", "")
    ran = lab.cli(*flags.split())
    assert ran.code == 2 and said in ran.err and not Agent.list()


def test_bad_keywords_are_refused():
    for keywords in (
        {"tools": ["tools.py"]},
        {"per_agent": {}},
        {"model": 3},
        {"concurrency": 1.5},
    ):
        with pytest.raises(UsageError, match=next(iter(keywords))):
            Worker(**keywords)


def test_a_changed_check_script_is_named_while_the_agent_still_runs(lab, fleet):
    lab.write("check.sh", "false")
    edit = {"id": "edit", "run": "echo true > check.sh", "check": "sh check.sh"}
    Agent(id="a", plan=lab.plan(edit, {"run": HELD})).submit()
    worker = fleet.worker()
    until(lambda: "a: Warning: check.sh was changed during task edit" in worker.err)
    assert fleet.listed()["a"].status == "running"


def test_queue_says_that_the_worker_needs_the_url_for_notifications(lab, server):
    url = server.url.replace("http", "json", 1)
    queued = lab.cli("--queue", "--plan", lab.plan({"run": "true"}), "--notify", url)
    assert queued.code == 0 and "Give it to the worker" in queued.err


def test_a_signal_ends_queue_with_its_own_exit_code(lab, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "made-up-id")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up-secret-key")
        queueing = lab.start("--queue", "--goal", "Look", "--mirror", "s3://lab/fleet")
        silent.settimeout(30)
        with silent.accept()[0]:
            assert queueing.signal(signal.SIGTERM).finish().code == 143
    assert "It was not queued" in queueing.err and not Agent.list()
