"""With no option given, a model's code runs in the sandbox, or else only with approval."""

import re

import pytest
from internals import protection
from scripted import call, done

from agent import Agent, Answer, Pause, UsageError

needs_bubblewrap = pytest.mark.slow
CONFINED = "test ! -e ~/.ssh/key"  # the sandbox hides that file
WRITE_CODE = call("write_file", path="lib.py", content="print(1)\n")
OWN = {"id": "own", "run": "echo ran >> ledger"}


@pytest.fixture(autouse=True)
def default(lab, monkeypatch):
    monkeypatch.delenv("STAYER_SANDBOX")
    (lab.scratch / ".ssh").mkdir()
    (lab.scratch / ".ssh/key").touch()


@pytest.fixture
def no_bubblewrap(lab):
    lab.program("bwrap", "echo 'No permissions to create a namespace' >&2; exit 1")


def start(lab, *tasks, flags=()):
    lab.plan(*tasks)
    return lab.cli("--id", "a", "--plan", "plan.json", *flags)


@needs_bubblewrap
def test_a_models_commands_and_the_checks_are_confined_and_a_plans_run_is_not(lab, server):
    server.will(call("run_command", command=CONFINED), done())
    tasks = ({"description": "Work", "check": CONFINED}, {"run": f"! {CONFINED}"})
    ran = start(lab, *tasks, flags=("--check", f"{CONFINED} && true"))
    assert ran.code == 0 and "Sandbox" in ran.err
    assert server.requests[1].last.startswith("exit code 0")


@needs_bubblewrap
def test_a_task_chooses_for_itself(lab):
    assert start(lab, {"run": CONFINED, "sandbox": True}, {"run": f"! {CONFINED}"}).code == 0
    lab.plan({"id": "up", "run": f"! {CONFINED}", "sandbox": False}, {"run": CONFINED})
    ran = lab.cli("--plan", "plan.json", "--sandbox")
    assert ran.code == 0 and "outside the sandbox: up" in ran.err


@needs_bubblewrap
@pytest.mark.parametrize("as_a_task", [False, True])
def test_resuming_with_the_sandbox_withdraws_the_request_that_it_makes_needless(
    lab, server, as_a_task
):
    name, key = ("add_task", "run") if as_a_task else ("run_command", "command")
    more = {"description": "Mark"} if as_a_task else {}
    server.will(call(name, **{key: f"{CONFINED} && echo ran >> ledger"}, **more), done())
    assert "With --sandbox" in start(lab, "Work", flags=["--no-sandbox"]).err
    assert lab.cli("--resume", "a", "--sandbox").code == 0 and lab.ledger() == ["ran"]


@needs_bubblewrap
@pytest.mark.parametrize("path", [".venv/lib/site-packages/hook.pth", "Makefile", "tool"])
def test_code_that_a_confined_command_wrote_is_noticed(lab, server, path):
    lab.write(".venv/pyvenv.cfg", "")
    write = f"mkdir -p $(dirname {path}); echo '#!/bin/sh' > {path}; chmod +x {path}"
    server.will(call("run_command", command=write), done())
    ran = start(lab, "Work", OWN, flags=["--no-history"])
    assert (ran.code, lab.ledger()) == (3, []) and path in ran.err


def test_without_bubblewrap_the_banner_says_why_and_commands_ask(lab, server, no_bubblewrap):
    server.will(call("run_command", command="echo ran >> ledger"))
    ran = start(lab, "Work")
    assert (ran.code, lab.ledger()) == (3, [])
    assert "There is no sandbox" in ran.err and "No permissions to create a namespace" in ran.err
    assert lab.cli("--resume", "a", "--sandbox").code == 2
    with pytest.raises(UsageError, match="cannot be enforced"):
        lab.run(plan=lab.plan({"run": "true", "sandbox": True}))


def test_a_check_asks_once_a_model_has_changed_code(lab, server, no_bubblewrap):
    server.will(WRITE_CODE, done(), WRITE_CODE, done())
    check = "echo checked >> ledger"
    ran = start(lab, {"description": "One", "check": check}, {"description": "Two", "check": check})
    assert (ran.code, lab.ledger()) == (3, []) and "lib.py" in ran.err
    lab.cli(*re.search(r"--approve a .*", ran.err)[0].split())
    assert lab.cli("--resume", "a").code == 0 and lab.ledger() == ["checked"] * 2


def test_a_model_that_writes_only_data_causes_no_pause(lab, server, no_bubblewrap):
    server.will(*[call("write_file", path="batch.json", content="[1]"), done()] * 2)
    # This is code, but not the model's. Within a clock tick of its next call, it might have been.
    build = {"run": "echo 'print(1)' > built.py; sleep 0.1"}
    assert start(lab, "Propose", build, "Propose more", OWN).code == 0 and lab.ledger() == ["ran"]


def test_what_the_command_runs_is_code_whatever_its_name(lab, server, no_bubblewrap):
    server.will(call("write_file", path="steps.txt", content="echo ran >> ledger"), done())
    assert start(lab, "Propose", {"run": "sh steps.txt"}).code == 3 and lab.ledger() == []


@pytest.mark.parametrize("way", ["--yes", "--no-sandbox", "key", "variable"])
@pytest.mark.parametrize("when", ["start", "resume"])
def test_each_way_to_waive_that_approval(lab, server, no_bubblewrap, monkeypatch, way, when):
    server.will(WRITE_CODE, done())
    if when == "resume":
        assert start(lab, "Work", OWN).code == 3
    if way == "variable":
        monkeypatch.setenv("STAYER_SANDBOX", "off")
    own = OWN | {"sandbox": False} if way == "key" else OWN
    assert start(lab, "Work", own, flags=[way] * way.startswith("--")).code == 0
    assert lab.ledger() == ["ran"]


def test_a_sweep_of_own_commands_asks_once(lab, server, no_bubblewrap):
    server.will(WRITE_CODE, done())
    ran = start(lab, "Work", OWN | {"foreach": [1, 2, 3]}, flags=("--parallel", "2"))
    [line] = re.findall(r"--approve a .*", ran.err)
    assert (ran.code, lab.ledger()) == (3, []) and lab.cli(*line.split()).code == 0
    assert lab.cli("--resume", "a").code == 0 and lab.ledger() == ["ran"] * 3


@pytest.mark.parametrize(("name", "ran"), [("data.csv", 8), ("lib.py", 0)])
def test_a_sweep_shares_searches_while_a_models_command_runs(
    lab, server, no_bubblewrap, monkeypatch, name, ran
):
    searches, search = [], protection.changed_files
    monkeypatch.setattr(protection, "changed_files", lambda *a: searches.append(a) or search(*a))
    wait = "timeout 20 sh -c 'until test -e {}; do sleep 0.02; done'"
    lab.program(
        "work", f"{wait.format('gate')}; touch {name}; {wait.format('ledger') if ran else ''}"
    )
    server.will(call("run_command", command="work"), done())
    gate = {"id": "gate", "run": f"touch gate; {wait.format(name)}", "after": [], "sandbox": False}
    sweep = OWN | {"foreach": list(range(8)), "after": ["gate"]}
    result = start(lab, "Work", gate, sweep, flags=("--parallel", "9", "--allow", "work"))
    assert (result.code, lab.ledger()) == (0 if ran else 3, ["ran"] * ran) and len(searches) < 8


def test_a_callback_is_asked_only_when_the_command_is_due(lab, server, no_bubblewrap):
    server.will(WRITE_CODE, done())
    asked = []

    def approve(request):
        asked.append((request["kind"], (lab.root / "lib.py").exists()))
        return Answer(approved=True)

    assert lab.run(plan=lab.plan("Work", OWN), on_request=approve).exit_code == 0
    assert asked == [("own_command", True)]


@pytest.mark.slow
@pytest.mark.parametrize("answer", ["y", "n"])
def test_at_a_terminal_that_is_asked_at_the_start(lab, server, answer):
    server.will(WRITE_CODE, done())
    lab.plan("Work", OWN)
    terminal = lab.terminal("--id", "a", "--plan", "plan.json")
    terminal.expect(r"\[y\]es")
    assert server.requests == []
    terminal.sendline(answer)
    if answer == "n":
        terminal.expect("lib.py. Your own command")
        terminal.expect(r"\[y\]es")
        terminal.sendline("y")
    terminal.expect("Completed")
    assert lab.ledger() == ["ran"]


def test_an_agent_keeps_its_choice_of_no_sandbox(lab, server):
    server.will(call("run_command", command="true"))
    assert start(lab, "Work", flags=["--no-sandbox"]).code == 3
    assert lab.cli("--resume", "a").code == 3


def test_a_chats_command_needs_approval_since_it_cannot_be_undone(lab, server):
    server.will(call("run_command", command="echo gone > notes.txt"))
    with pytest.raises(Pause, match="Run this command"):
        Agent(builtins=["run_command"]).chat("Tidy up")
    assert not (lab.root / "notes.txt").exists()


@pytest.mark.slow
def test_queueing_at_a_terminal_asks_too(lab, server):
    server.will(WRITE_CODE, done())
    lab.plan("Work", OWN)
    terminal = lab.terminal("--queue", "--id", "a", "--plan", "plan.json")
    terminal.expect(r"\[y\]es")
    terminal.sendline("y")
    terminal.expect("Queued")
    terminal.wait()
    assert lab.cli("--worker", "--no-wait").code == 0 and lab.ledger() == ["ran"]
