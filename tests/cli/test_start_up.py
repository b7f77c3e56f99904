"""What forking the command line would hide, and that a fork is otherwise like a true start."""

import json
import os
import signal
import subprocess

import pytest
from lab import until
from scripted import done

SLOW_TO_IMPORT = {"apprise", "genai_prices", "httpx2", "jinja2", "mcp", "obstore", "openai", "psij"}
MOCK_RUN = ("--goal", "G", "--id", "a", "--mock-delay", "0")

# Sends SIGTERM as the first slow library is imported.
SIGNAL_ON_IMPORT = """
import os, sys

def hook(event, args):
    if event == "import" and args[0] in ("pydantic", "rich") and not os.path.exists("sent"):
        open("sent", "w").close()
        os.kill(os.getpid(), 15)

sys.addaudithook(hook)
"""

PROBE = """
import atexit, json, os, signal, sys, tempfile, threading, time

def note(text):
    with open("ledger", "a") as ledger:
        print(text, file=ledger)

streams = (sys.__stdin__, sys.__stdout__, sys.__stderr__)
note(json.dumps({
    "streams": [[repr(one), one.line_buffering, one.seekable(), one.errors] for one in streams],
    "leads": os.getsid(0) == os.getpgid(0) == os.getpid(),
    "parent": os.getppid(),
    "environment": dict(os.environ),
    "argv": sys.argv,
    "path": sys.path,
    "main": sys.modules["__main__"].__file__,
    "temporary": tempfile.gettempdir(),
    "zone": time.tzname,
    "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
}))
atexit.register(note, "atexit")
outlast = lambda: (threading.main_thread().join(), note("joined"))
threading.Thread(target=outlast, daemon=False).start()
"""


def imported(lab, *args):
    ran = lab.cli(*args, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert ran.code == 0, ran.err[-1000:]
    lines = [line for line in ran.err.splitlines() if line.startswith("import time:")]
    modules = (line.rpartition("|")[2].strip() for line in lines)
    names = {".".join(module.split(".")[:depth]) for module in modules for depth in (1, 2)}
    assert "agent" in names
    return names


def test_help_imports_no_library(lab):
    assert not imported(lab, "--help") & {*SLOW_TO_IMPORT, "asyncio", "pydantic", "rich"}


def test_an_action_imports_no_slow_library_that_it_does_not_use(lab):
    assert imported(lab, *MOCK_RUN) & {*SLOW_TO_IMPORT, "agent.runtime"} == {"agent.runtime"}
    for action in (["--list"], ["--show", "a"], ["--follow", "a"], ["--health"]):
        assert not imported(lab, *action) & {*SLOW_TO_IMPORT, "agent.runtime"}, action


@pytest.mark.slow
def test_a_run_on_a_server_imports_all_that_it_needs(lab, server, api):
    server.will(done())
    assert imported(lab, *lab.one_task(), "--api", api) & SLOW_TO_IMPORT == {"httpx2", "openai"}


@pytest.mark.slow
def test_the_other_actions_import_all_that_they_need(lab):
    lab.plan({"id": "t", "run": "true"})
    assert lab.cli("--id", "a", "--plan", "plan.json", true_start=True).code == 0
    for action in (
        ["--follow", "a"],
        ["--report", "a"],
        ["--fork", "a", "--id", "b"],
        ["--redo", "a", "t"],
        ["--resume", "a", "--dry-run"],
        ["--stop", "a"],
        ["--prune", "--dry-run"],
        ["--forget", "--dry-run"],
        ["--resume", "a"],
        ["--chat"],
        ["--memory"],
        ["--delete", "b", "--yes"],
    ):
        ran = lab.cli(*action, true_start=True)
        assert ran.code == 0, (action, ran.err)


def test_a_signal_during_the_imports_is_a_clean_stop(lab, monkeypatch):
    site = lab.write("site/sitecustomize.py", SIGNAL_ON_IMPORT)
    monkeypatch.setenv("PYTHONPATH", str(site.parent))
    assert lab.cli(*MOCK_RUN).code == 128 + signal.SIGTERM


def test_a_fork_is_like_a_true_start(lab, monkeypatch):
    monkeypatch.setenv("TZ", "JST-9")
    monkeypatch.setenv("TMPDIR", str(lab.scratch))
    lab.write("probe.py", PROBE + "from agent import tool\n@tool\ndef nothing(): ...")
    lab.plan({"run": "true"})
    for true_start in (False, True):
        options = {"true_start": true_start, "stdin": subprocess.PIPE}
        with lab.start("--plan", "plan.json", "--tools", "probe.py", **options) as running:
            assert running.finish().code == 0 and not (true_start and running.server)
    forked, *forked_end, true, joined, at_exit = lab.ledger()
    assert json.loads(forked) == json.loads(true)
    assert forked_end == [joined, at_exit] == ["joined", "atexit"]


def test_a_fork_is_killed_like_any_child(lab):
    running = lab.start("--chat", stdin=subprocess.PIPE)
    assert running.poll() is None
    running.kill()
    assert until(running.poll) == -signal.SIGKILL
