"""After --stop, only a person's resume runs the agent."""

import signal

import pytest
from lab import HELD, until

from agent import Agent, Pause, Worker
from agent.testing import ScriptedModel

TICK = {"id": "t", "run": "echo tick >> ledger"}


@pytest.mark.parametrize("then", ["show", "redo"])
def test_it_holds_against_the_line_that_made_the_agent(lab, clock, then):
    def agent():
        return Agent(id="a", plan=lab.plan(TICK), every="1h", no_wait=True)

    assert agent().run().exit_code == 75 and Agent(resume="a").stop()
    getattr(Agent(resume="a"), then)(*["t"] * (then == "redo"))
    clock.time = clock.time.replace(year=clock.time.year + 1)
    before = lab.stored(), lab.ledger()
    held = agent().run()
    assert (held.exit_code, held.reason) == (130, "stopped") and "--resume" in held.detail
    with pytest.raises(Pause, match="--resume"):
        agent().submit()
    assert (lab.stored(), lab.ledger()) == before and Worker(no_wait=True).run() == 0
    assert Agent(resume="a", no_wait=True).run().exit_code == 75 and lab.ledger() != before[1]
    assert agent().run().exit_code == 75


@pytest.mark.slow
@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_signal_alone_does_not_hold(lab, is_stopped):
    line = ("--id", "a", "--plan", lab.plan({"run": HELD}))
    running = lab.start(*line)
    until(lab.ledger)
    assert running.signal(signal.SIGTERM).finish().code == 143
    assert not is_stopped or lab.cli("--stop", "a").code == 0
    lab.release()
    assert lab.cli("--id", "a").code == (130 if is_stopped else 0)  # as systemd starts it


def test_it_outlasts_an_undo_and_a_message(lab):
    model = ScriptedModel(
        [("write_file", {"path": "x", "content": "x"}), ("wait", {"seconds": 99})]
    )
    assert lab.run("G", id="a", model=model, no_wait=True).status == "sleeping"
    agent = Agent(resume="a")
    assert agent.stop() and agent.undo().removed == ("x",) and agent.tell("More") is None
    assert lab.run(id="a", model=model).reason == "stopped"


def test_it_holds_for_an_agent_that_was_waiting_for_a_person(lab):
    assert lab.run(id="a", plan=lab.plan(TICK | {"approval": True})).reason == "approval"
    assert Agent(resume="a").stop() and Agent(resume="a").approve()
    assert lab.run(id="a").reason == "stopped" and not lab.ledger()
    assert lab.resume().exit_code == 0


@pytest.mark.slow
def test_it_holds_on_another_machine(lab):
    line = ("--id", "a", "--plan", lab.plan(TICK), "--mirror", lab.scratch / "mirror")
    assert lab.cli("--queue", *line).code == lab.cli("--stop", "a").code == 0
    assert lab.cli(*line, "--dir", lab.scratch / "other").code == 130 and not lab.ledger()


@pytest.mark.slow
@pytest.mark.parametrize("was_stopped", [False, True])
def test_one_that_is_sent_while_a_resume_starts_up_is_not_lost(lab, monkeypatch, was_stopped):
    slow_import = """
        import os, sys, time
        def wait(event, arguments):
            if event == "import" and arguments[0] == "pydantic":
                open("importing", "w").close()
                while not os.path.exists("go"):
                    time.sleep(0.02)
        sys.addaudithook(wait)
    """
    Agent(id="a", plan=lab.plan(TICK)).submit()
    assert not was_stopped or Agent(resume="a").stop()
    lab.write("slow/sitecustomize.py", slow_import)
    monkeypatch.setenv("PYTHONPATH", str(lab.root / "slow"))
    resuming = lab.start("--resume", "a")
    until((lab.root / "importing").exists)
    assert Agent(resume="a").stop()
    lab.release()
    assert resuming.finish().code == 130 and not lab.ledger()
    assert lab.cli("--resume", "a").code == 0
