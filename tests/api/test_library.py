"""`Agent` does what the command line does, and touches neither signals nor the terminal."""

import asyncio
import os
import signal
import subprocess
import sys

import internals
import pytest
from lab import ROOT, until
from scripted import Stall, call, done, plan

from agent import Agent


def test_it_prints_nothing_and_installs_no_handlers(lab, server, capfd):
    def handlers():
        return [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]

    before, during = handlers(), []
    server.will(plan("T"), call("remember_finding", key="k", value=1), done("r"))
    outcome = Agent("G", review=0, on_event=lambda _: during.append(handlers())).run()
    assert (outcome.status, outcome.reason, outcome.result) == ("completed", "done", "r")
    assert outcome.findings == {"k": 1} and outcome.report.exists()
    assert during and all(seen == before for seen in during)
    assert capfd.readouterr() == ("", "")


def test_approve_and_run_again_on_one_object(lab, server):
    server.will(plan("T"), call("run_command", command="echo A >> ledger"), done())
    agent = Agent("G", review=0)
    texts = {"question": "Run this command?\necho A >> ledger", "subject": "echo A >> ledger"}
    assert agent.run().requests == [
        {
            "number": 1,
            "kind": "call",
            **texts,
            "task_id": "task-1",
            "batch": None,
            "tool": "run_command",
            "arguments": {"command": "echo A >> ledger"},
            "sandbox_would_do": True,
        }
    ]
    agent.approve()
    assert (agent.run().status, lab.ledger()) == ("completed", ["A"])


@pytest.mark.slow
def test_tell_steers_a_run_and_is_a_further_goal_after_it(lab, server):
    agent = Agent("G", review=0)
    server.will(
        plan("T"), lambda _: agent.tell("Use kelvin") or call("get_progress"), done("300 K")
    )
    agent.run()
    before, after = server.requests[1:3]
    assert "Use kelvin" in after.last and after.items[: len(before.items)] == before.items
    assert lab.cli("--tell", agent.id, "Now in celsius").code == 0
    server.will(plan("Convert"), done("27 C"))
    assert agent.run().result == "27 C"
    assert "300 K" in server.requests[3].last and "Now in celsius" in server.requests[3].last


def test_the_awaitable_twin_can_be_stopped_or_cancelled(lab, server):
    server.rule = Stall()

    async def scenario():
        agent = Agent("G", id="a", review=0)
        running = asyncio.create_task(agent.arun())
        await asyncio.to_thread(until, lambda: len(server.requests) == 1)
        agent.stop()
        assert (await running).reason == "stopped"
        running = asyncio.create_task(agent.arun())
        await asyncio.to_thread(until, lambda: len(server.requests) == 2)
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
        assert Agent.list()[0].reason == "cancelled"
        server.will(plan("T"), done())
        return agent.run()  # as in a notebook, with a loop already running

    assert asyncio.run(scenario()).status == "completed"


def test_ctrl_c_in_a_script_saves_and_is_raised(lab, server):
    server.rule = Stall()
    program = """
        import signal
        from agent import Agent
        signal.signal(signal.SIGINT, signal.default_int_handler)  # it may be inherited as ignored
        Agent("G", id="a").run()
    """
    command = [sys.executable, lab.write("script.py", program)]
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    script = subprocess.Popen(command, env=env, stderr=subprocess.PIPE)
    until(lambda: server.requests)
    script.send_signal(signal.SIGINT)
    assert script.communicate()[1].endswith(b"KeyboardInterrupt\n")
    assert lab.state()["stop"]["status"] == "interrupted"


def test_an_observer_that_fails_harms_nothing(lab):
    assert Agent("G", mock_delay=0, on_event=lambda _: 1 / 0).run().status == "completed"


def test_a_bug_of_ours_is_70_with_its_traceback_in_the_log(lab, monkeypatch):
    monkeypatch.setattr(internals.prompts, "system_prompt", lambda *_, **__: 1 / 0)
    assert Agent("G", id="a", mock_delay=0).run().exit_code == 70
    assert "ZeroDivisionError" in (lab.dir / "a/log.jsonl").read_text()
    monkeypatch.setattr(internals.prompts, "system_prompt", lambda *_, **__: "mended")
    assert lab.resume().status == "completed"
