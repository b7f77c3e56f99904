"""The last lines of running commands, in the live display, --follow and --show."""

import json
import re

import pytest
from lab import HELD, until

from agent import Agent

HOSTILE = r"\033[31mred\033[0m [bold]x[/] \033]0;title\007\302\23331m\342\200\256 \377"
SHOWN = "red [bold]x[/] \\x9b31m\\u202e \ufffd"
AWAIT_MORE = "while [ ! -e more ]; do sleep 0.02; done"


def last_lines():
    return [one["last_lines"] for one in Agent(resume="a").command_output()]


def start(lab, *tasks, flags=()):
    lab.plan(*tasks)
    running = lab.start("--id", "a", "--plan", "plan.json", *flags)
    until(lab.ledger)
    return running


def test_show_gives_the_last_lines_as_text(lab, monkeypatch):
    monkeypatch.setenv("LAB_TOKEN", "made-up-lab-token")
    command = f"seq 5000; echo $LAB_TOKEN; printf '{HOSTILE}\\n10%%\\r55%%'; {HELD}"
    running = start(lab, {"id": "sim", "run": command})
    lines = [*map(str, range(4994, 5001)), "[redacted]", SHOWN, "55%"]
    until(lambda: last_lines() == [lines])
    [output] = lab.cli("--show", "a", "--json").json["command_output"]
    assert output == {
        "task_id": "sim",
        "job": "job-1",
        "command": command,
        "background": False,
        "last_lines": lines,
    }
    text = lab.cli("--show", "a").out
    assert "Last lines of sim (seq 5000;" in text and not re.search("[\x1b\x07\x9b\r]", text)
    assert re.findall(r"^  \| (.*)", text, re.MULTILINE) == lines
    running.kill()  # the command outlives the run
    running.wait()
    assert last_lines() == [lines]
    lab.release()
    until(lambda: last_lines() == [])


def test_show_says_when_it_leaves_commands_out(lab):
    sweep = {"id": "s", "foreach": list(range(7)), "run": f"echo part {{item}}; {HELD}"}
    start(lab, sweep, flags=("--parallel", "7"))
    until(lambda: len(last_lines()) == 7)
    text = lab.cli("--show", "a").out
    assert text.count("  | part") == 5 and "shown for 5 of the 7 commands" in text


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_follow_prints_each_line_once(lab, flags):
    command = f"seq 2; echo ready >> ledger; {AWAIT_MORE}; echo 3; printf '{HOSTILE}\\n'; {HELD}"
    start(lab, {"id": "sim", "run": command})
    until(last_lines)
    following = lab.start("--follow", "a", *flags)
    printed = following.files[bool(flags)].read_text
    until(lambda: "| 2" in printed())
    lab.write("more", "")
    until(lambda: f"| {SHOWN}" in printed())
    lab.release()
    ran = following.finish()
    assert re.findall(r"^  \| (.*)", printed(), re.MULTILINE) == ["1", "2", "3", SHOWN]
    assert not flags or all(json.loads(line)["type"] for line in ran.out.splitlines())


@pytest.mark.slow
def test_the_live_display_gives_the_last_lines(lab):
    lab.plan({"run": f"seq 100 200; printf '{HOSTILE}\\n'; {AWAIT_MORE}; expr 300 + 1; {HELD}"})
    terminal = lab.terminal("--id", "a", "--plan", "plan.json")
    terminal.expect_exact(f"  | {SHOWN}")
    assert "  | 200" in terminal.before and "\x1b]0;" not in terminal.before
    lab.write("more", "")
    terminal.expect_exact("  | 301")
    lab.release()
    terminal.read()
    assert terminal.wait() == 0
