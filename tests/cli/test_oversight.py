"""Seeing an agent, answering it, and branching it."""

import json
import shutil
import signal

import pexpect
import pytest
from lab import HELD, TOOLS, until
from scripted import Say, call, done, plan

from agent import Agent, UsageError


def test_show_says_what_it_did_cost_and_needs(lab, server):
    found = call("remember_finding", key="best", value="Pt \x1b[31m")
    server.will(found + call("mark_and_block", text="A"), call("gated", text="B"))
    running = lab.start(*lab.one_task(), "--price", "1000,0")
    until(lab.ledger)
    assert Agent(resume="a").show()["status"] == "running"
    running.signal(signal.SIGKILL).finish()
    lab.resume()
    shown = lab.cli("--show").out
    for part in ("The goal", "paused (approval)", "2 steps", "$", r"best: Pt \x1b[31m", "t: Do it"):
        assert part in shown
    for part in ("process died", "outcome unknown", "--approve a", "--resume a"):
        assert part in shown
    Agent(resume="a").approve()
    data = lab.cli("--show", "a", "--json").json
    assert data["requests"] == [] and data["findings"]["best"]["task_id"] == "t"


def test_a_transcript_is_whole_after_compaction(lab, server):
    steps = iter([*(call("mark", text=f"{n} " + "x" * 900) for n in range(12)), done("Over")])
    server.rule = lambda seen: next(steps) if "tools" in seen.body else Say("In brief")
    lab.run_task(context_tokens=5000)
    assert "marked 0 " not in json.dumps(lab.state())
    entries = lab.cli("--show", "--task", "t", "--json").json
    results = [entry["content"].split()[1] for entry in entries[:-2] if entry["role"] == "tool"]
    assert results == list(map(str, range(12))) and entries[-1]["content"] == "Completed: Over"
    assert "marked 0 " in lab.cli("--show", "--task", "t").out
    with pytest.raises(UsageError, match="no task"):
        Agent(resume="a").transcript("absent")


def test_follow_tails_a_run_to_its_end(lab):
    lab.plan({"id": "held", "run": HELD}, {"id": "next", "run": "echo Later"})
    lab.start("--plan", "plan.json")
    until(lab.ledger)
    followers = [lab.start("--follow"), lab.start("--follow", "--json")]
    events = Agent(resume=True).follow()
    until(lambda: "command is running" in followers[0].files[0].read_text() and followers[1].err)
    lab.release()
    assert [event.type for event in events][-1] == "stopped"
    text, lines = (follower.finish() for follower in followers)
    assert text.code == 0 and "completed: Later" in text.out
    assert json.loads(lines.out.splitlines()[-1])["stop"]["status"] == "completed"


def test_a_question_waits_for_tell(lab, server):
    server.will(call("ask_user", question="Which solvent?") + call("ask_user", question="Why?"))
    server.will(done())
    ran = lab.cli(*lab.one_task(), "--yes")
    assert ran.code == 3 and "Which solvent?" in ran.err and "--tell a" in ran.err
    assert Agent(resume="a").tell("Ethanol") == "Which solvent?"
    assert lab.resume().reason == "question"
    Agent(resume="a").deny("Decide yourself")
    assert lab.resume().exit_code == 0
    answered, declined = server.requests[-1].results
    assert "Ethanol" in answered and "Decide yourself" in declined
    assert "Ethanol" in server.requests[-1].text


def test_a_question_is_answered_at_the_terminal(lab, server):
    server.will(call("ask_user", question="Which solvent?"), done())
    terminal = lab.terminal(*lab.one_task())
    terminal.expect("Your answer")
    terminal.sendline("no idea, try water")
    terminal.expect(pexpect.EOF)
    assert server.requests[-1].last == "The person answered: no idea, try water"


def test_what_is_told_during_the_last_call_is_heard(lab, server):
    server.will(lambda _: Agent(resume="a").tell("In kelvin") or done("20 C"), done("293 K"))
    assert lab.run_task().result == "293 K" and "In kelvin" in server.requests[-1].last


def test_a_fork_is_self_contained_with_new_keys(lab, server):
    def second_task(name):
        return call("remember_finding", key="later", value=name) + call("safe_block"), done(name)

    lab.release()
    lab.write("tools.py", TOOLS)
    long = call("run_command", command="seq 9000")
    server.will(plan("One", "Two"), long, lambda seen: done(seen.last[5000:7000]))
    server.will(*second_task("first"))
    lab.run("G", id="a", tools="tools.py", yes=True, review=0)
    before = lab.stored()
    assert lab.cli("--fork", "a", "--at", "task-2", "--dry-run").code == 0
    assert lab.stored() == before
    ran = lab.cli("--fork", "a", "--at", "task-2", "--id", "b")
    assert ran.out == "b\n" and "not rewound" in ran.err
    assert all(lab.stored()[path] == data for path, data in before.items())
    Agent(resume="a").delete()

    fork = lab.state("b")
    assert [task["status"] for task in fork["tasks"]] == ["completed", "pending"]
    assert fork["findings"] == {} and not (lab.dir / "b/jobs").exists()
    assert [one.faults for one in Agent.health()] == [()]
    assert "seq 9000" in str(list(Agent(resume="b").transcript("task-1")))
    reference = fork["tasks"][0]["result"].split('path="')[1].split('"')[0]
    server.will(call("read_file", path=reference, offset=30000), *second_task("second"))
    assert lab.run(resume="b", model="other").findings == {"later": "second"}
    assert "\n7000\n" in server.requests[-1].results[0] and len(set(lab.ledger())) == 2


def test_a_fork_has_no_approvals_and_needs_a_task_that_has_started(lab, server):
    lab.write("tools.py", TOOLS)
    server.will(plan("One", "Two"), call("gated", text="x"))
    lab.run("G", id="a", tools="tools.py")
    agent = Agent(resume="a")
    for refused, cause in (
        ({"at": "task-2"}, "not come"),
        ({"at": "x"}, "no task"),
        ({"id": "a"}, "taken"),
    ):
        with pytest.raises(UsageError, match=cause):
            agent.fork(**refused)
    agent.tell("Never touch prod")
    fork = Agent(resume=agent.fork()).show()
    assert fork["directions"] == ["Never touch prod"]
    assert fork["requests"] == [] and fork["tasks"][0]["status"] == "pending"
    shutil.rmtree(lab.dir / "a")
    with pytest.raises(UsageError, match="lost"):
        agent.fork("task-1")


def test_what_was_half_typed_answers_no_other_request(lab, server):
    server.will(call("gated", text="A") + call("gated", text="B"), done())
    terminal = lab.terminal(*lab.one_task())
    terminal.expect(r"\[y\]es")
    terminal.send("y")
    terminal.expect("y")
    Agent(resume="a").approve(1)
    terminal.expect(r'(?s)"B".*\[y\]es')
    terminal.sendline("")
    terminal.expect(r"\[y\]es")
    assert lab.ledger() == ["A"]
    terminal.sendline("y but no more")
    terminal.expect(pexpect.EOF)
    assert "but no more" in server.requests[-1].last
