"""A call that is cut off runs again only if it is safe to, and that is always said."""

import signal

import pytest
from lab import until
from scripted import Stall, call, done

from agent import Agent


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stop_in_the_second_of_three_calls(lab, server, number):
    server.will(call("mark", text="1") + call("mark_and_block", text="2") + call("mark", text="3"))
    running = lab.start(*lab.one_task())
    until(lambda: lab.ledger() == ["1", "2"])
    stopped = running.signal(number).finish()
    killed = number == signal.SIGKILL
    assert stopped.code == (-9 if killed else 128 + number)
    assert killed or "mark_and_block was cut off: outcome unknown" in stopped.err
    assert Agent.list()[0].status == ("crashed" if killed else "interrupted")

    server.will(done())
    resumed = lab.cli("--resume")
    assert resumed.code == 0 and "outcome unknown" in resumed.err
    assert lab.ledger() == ["1", "2", "3"]
    first, second, third = server.requests[-1].results
    assert (first, third) == ("marked 1", "marked 3") and second.startswith("outcome unknown")


def test_a_tool_that_ends_within_its_grace_is_recorded(lab, server):
    server.will(call("mark_and_block", text="1") + call("mark", text="2"), done())
    running = lab.start(*lab.one_task())
    until(lab.ledger)
    running.signal(signal.SIGINT)
    until(lambda: "mark_and_block has 5 s to finish" in running.err)
    lab.release()
    assert running.finish().code == 130 and lab.ledger() == ["1"]
    assert lab.resume().status == "completed"
    assert server.requests[-1].results == ["marked 1 slowly", "marked 2"]


def test_a_repeatable_tool_runs_again_announced_and_with_the_same_key(lab, server):
    server.will(call("safe_block"), call("safe_block"), done())
    running = lab.start(*lab.one_task())
    until(lab.ledger)
    running.signal(signal.SIGKILL).finish()
    lab.release()
    resumed = lab.cli("--resume")
    assert resumed.code == 0 and "safe_block was cut off; running it again" in resumed.err
    cut_off, again, next_call = lab.ledger()
    assert cut_off == again != next_call


def test_a_step_that_keeps_killing_the_process_is_held_and_named(lab, server):
    server.will(call("die"), done())
    flags = lab.one_task()
    assert [lab.cli(*flags).code for _ in range(3)] == [-9] * 3
    held = lab.cli("--resume")
    assert held.code == 3 and "died 3 times" in held.err and "die({})" in held.err
    assert lab.resume().exit_code == 3 and lab.ledger() == ["dying"] * 3
    lab.release()
    Agent(resume="a").approve()
    assert lab.resume().status == "completed" and server.requests[-1].results == ["survived"]


@pytest.mark.slow
def test_clean_stops_do_not_count_as_crashes(lab, server):
    def interrupt(seen):
        agent.interrupt()
        return Stall()

    lab.one_task()
    for number in range(20):
        server.will(call("mark", text=str(number)), interrupt)
        agent = Agent(id="a", plan="plan.json", tools="tools.py")
        assert agent.run().status == "interrupted"
    server.will(done())
    assert lab.resume().status == "completed" and len(lab.ledger()) == 20


def test_crashes_with_progress_between_them_are_not_held(lab, server):
    server.will(call("die"), call("die"), done())
    flags = lab.one_task()
    lab.write(
        "tools.py",
        (lab.root / "tools.py")
        .read_text()
        .replace(
            'not (context.workspace / "go").exists():\n        os.kill',
            'len((context.workspace / "ledger").read_text().split()) % 3:\n        os.kill',
        ),
    )
    assert [lab.cli(*flags).code for _ in range(5)] == [-9, -9, -9, -9, 0]


def test_an_append_that_was_cut_off_is_not_repeated(lab, server):
    flags, tools = lab.one_task(), (lab.root / "tools.py").read_text()
    dying = """
from agent.common.fs import Disk
def rewrite_and_die(disk, path, data, rewrite=Disk.rewrite):
    rewrite(disk, path, data)
    if path.name == "ledger":
        os.kill(os.getpid(), 9)
Disk.rewrite = rewrite_and_die
"""
    lab.write("tools.py", tools + dying), lab.write("ledger", "old\n")
    server.will(call("write_file", path="ledger", content="new", append=True), done())
    assert lab.cli(*flags).code == -9 and lab.cli("--resume").code == 0
    assert lab.ledger() == ["old", "new"] and "outcome unknown" in server.requests[-1].last
