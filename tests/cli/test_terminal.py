"""What is shown, and that text from models and tools stays text."""

import os
import re

from lab import until
from scripted import Stall, call, done, plan

HOSTILE = "[bold red]x[/] [/nope] :smile: \x1b[2J\x1b]0;title\x07\x9b31m\rover \u202e"
SHOWN = "[bold red]x[/] [/nope] :smile: \\x1b[2J\\x1b]0;title\\x07\\x9b31m"


def test_piped_output_is_plain_lines(lab, server):
    server.will(
        plan(f"Task {HOSTILE}"),
        call("remember_finding", key=HOSTILE, value="```\n<b>"),
        done(HOSTILE),
    )
    ran = lab.cli("--goal", f"Goal {HOSTILE}", "--id", "a", "--review", "0")
    listed = lab.cli("--list").out
    assert ran.err.startswith(f"Agent     a\nGoal      Goal {SHOWN}")
    assert f"Provider  openai, scripted at {server.url} (OPENAI_BASE_URL is set)" in ran.err
    assert f"[1/1] Task {SHOWN}" in ran.err and f"completed: {SHOWN}" in ran.err
    assert SHOWN in ran.out and SHOWN in listed
    report = (lab.dir / "a/report.md").read_text()
    assert not re.search("[\x1b\x07\x9b\r]", ran.out + ran.err + listed + report)
    assert "````text\n```\n<b>\n````" in report and "# Goal \\[bold red\\]" in report


def test_a_terminal_gets_a_live_line_and_ctrl_c_works_there(lab, server):
    server.will(call("mark", text=HOSTILE), call("mark_and_block", text="B"), Stall())
    terminal = lab.terminal(*lab.one_task())
    terminal.expect(r"step 2 \| [\d,]+ tokens \| \d+ s \| mark_and_block")
    assert SHOWN in terminal.before and "\x1b]0;" not in terminal.before
    until(lambda: "B" in lab.ledger())  # the line names the call before the tool starts
    terminal.sendintr()
    terminal.expect("mark_and_block has 5 s to finish")
    lab.release()
    terminal.expect("--resume a")
    terminal.read()
    assert terminal.wait() == 130
    assert lab.state()["transcript"][-1]["content"] == "marked B slowly"


def test_what_a_tool_prints_does_not_spoil_json(lab, server):
    flags = lab.one_task()
    lab.write(
        "tools.py", "from agent import tool\nprint('loading')\n@tool\ndef noisy(): print('hello')"
    )
    server.will(call("noisy"), done("r"))
    assert lab.cli(*flags, "--json").json["result"] == "r"


def test_a_closed_pipe_does_not_stop_the_run(lab):
    reader, writer = os.pipe()
    os.close(reader)
    ran = lab.cli("--goal", "G", "--id", "a", "--mock-delay", "0", stdout=writer, stderr=writer)
    os.close(writer)
    assert (ran.code, lab.state()["stop"]["status"]) == (0, "completed")


def test_help_opens_with_the_three_everyday_commands(lab):
    lines = lab.cli("--help").out.splitlines()
    assert [re.search(r"--\w+", line)[0] for line in lines[:3]] == ["--goal", "--list", "--resume"]
