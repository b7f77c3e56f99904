"""How a model's messages, background commands, images and looks before planning are shown."""

import json

import pytest
from lab import HELD, until
from PIL import Image
from scripted import call, done, plan

from agent import Agent

MESSAGE = "The pump <b>leaks</b> \x1b[2J\nCompleted: a"
SHOWN = "The pump <b>leaks</b> \\x1b[2J\n    Completed: a"


@pytest.mark.slow
def test_a_message_reaches_every_view_while_the_run_goes_on(lab, server, servers):
    hook = servers()
    hook.pages["/hook"] = {}
    server.will(call("mark_and_block", text="1"), call("notify_user", message=MESSAGE))
    server.will(lambda _: until(lambda: hook.posted) and done())
    running = lab.start(*lab.one_task(), "--notify", f"json://127.0.0.1:{hook.server_port}/hook")
    until(lab.ledger)
    following = lab.start("--follow", "a")
    until(lambda: "continuing" in following.files[0].read_text())
    lab.release()
    assert f"Message for the user: {SHOWN}" in running.finish().err
    assert f"Message for the user: {SHOWN}" in following.finish().out
    sent = json.loads(hook.posted[0])
    assert sent["title"] == "Stayer: a message from a" and "The pump <b>leaks" in sent["message"]
    assert SHOWN in lab.cli("--show", "a").out
    [stored] = lab.cli("--show", "a", "--json").json["notifications"]
    assert (stored["task_id"], stored["text"]) == ("t", MESSAGE)
    assert "```text\nThe pump <b>leaks</b> [2J\n" in (lab.dir / "a/report.md").read_text()
    page = Agent(resume="a").report().read_text().partition("<h2>Timeline")[0]
    assert "The pump &lt;b&gt;leaks&lt;/b&gt; \\x1b[2J" in page


def test_a_message_from_a_member_of_a_sweep_is_printed(lab, server):
    server.will(call("notify_user", message="Pt is contaminated"), done())
    lab.plan({"id": "s", "foreach": ["Pt"], "description": "Check {item}"})
    assert "Message for the user: Pt is contaminated" in lab.cli("--plan", "plan.json").err


@pytest.mark.slow
def test_a_background_command_is_shown_from_start_to_end(lab, server):
    server.will(call("run_command", command=f"expr 40 + 2; {HELD}", background=True))
    server.will(call("check_command", wait=3600), done())
    terminal = lab.terminal(*lab.one_task(), "--yes")
    terminal.expect("In the background as job-1")
    terminal.expect_exact("  | job-1: 42")
    terminal.expect("waiting for job-1: expr")
    text = lab.cli("--show", "a").out
    assert "Task t is waiting for job-1, until" in text and "Waiting until" not in text
    assert "Last lines of t, job-1 (expr" in text and "\n  | 42\n" in text
    [job] = lab.cli("--show", "a", "--json").json["background"]
    assert (job["task_id"], job["job"]) == ("t", "job-1") and job["awaited_until"]
    Agent(resume="a").tell("That is enough")
    terminal.expect("Background commands end with their task.*job-1")
    terminal.read()
    assert terminal.wait() == 0
    transcript = lab.cli("--show", "a", "--task", "t").out
    assert "In the background as job-1." in transcript and "end with their task" in transcript


def test_the_banner_names_context_files_and_the_planner_s_looks_are_shown(lab, server):
    lab.write("AGENTS.md", "Use SI units.")
    lab.write("data.csv", "mass\n41.5\n")
    for name in ("fit", "plot"):
        lab.write(f".agents/skills/{name}/SKILL.md", f"---\nname: {name}\ndescription: How\n---\n")
    server.will(call("read_file", path="data.csv"), plan("Weigh"), done())
    printed = lab.cli("--goal", "G", "--id", "a", "--review", "0").err
    assert "Context   AGENTS.md added to the instructions; 2 skills listed\n" in printed
    assert "Before planning: read_file(data.csv)\n" in printed
    assert "41.5" in Agent(resume="a").report().read_text()
    server.will(plan("Weigh"), done())
    assert "Context " not in lab.cli("--goal", "G", "--no-context-files", "--review", "0").err


def test_images_and_masking_get_a_line(lab, server):
    Image.new("RGB", (8, 8)).save(lab.root / "plot.png")
    server.will(call("view_image", path="plot.png"))
    for number in range(12):
        lab.write(f"{number}.log", f"line of log {number}\n" * 200)
        server.will(call("read_file", path=f"{number}.log"))
    server.will(done())
    printed = lab.cli(*lab.one_task(), "--context-tokens", "16000").err
    assert "view_image returned 1 image." in printed and "old results in the prompt." in printed
    transcript = lab.cli("--show", "a", "--task", "t").out
    assert "[image " in transcript and "old results in the prompt." in transcript
