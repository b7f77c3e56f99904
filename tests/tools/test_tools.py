"""The file tools, users' own tools, and what a command needs before it runs."""

import asyncio
import os
import re
import stat
from dataclasses import dataclass
from typing import Literal

import pytest
from pydantic import Field
from scripted import Say, call, done

from agent import Agent, ToolContext, UsageError, tool


@pytest.fixture
def results(lab, server):
    """Make each call in a reply of its own, and give the results."""

    def run(*calls, tools=(), **options):
        server.will(*calls, done())
        assert lab.run_task(*tools, **options).status == "completed"
        return server.requests[-1].results

    return run


def test_write_edit_read_list_and_search(lab, results):
    lab.write("dos.sh", b"\xef\xbb\xbfone\r\ntwo\r\n").chmod(0o755)
    lab.write(".venv/lib.txt", "needle")
    lab.write("blob.bin", b"\0\1\2needle")
    got = results(
        call("write_file", path="sub/a.txt", content="A Needle\nhay hay\n"),
        call("edit_file", path="sub/a.txt", old="hay", new="x"),
        call("edit_file", path="dos.sh", old="one\ntwo", new="1\n2"),
        call("read_file", path="dos.sh"),
        call("read_file", path="a.txt"),
        call("list_files"),
        call("search_files", text="NEEDLE"),
    )
    assert "stands 2 times" in got[1]
    assert got[3] == "1\r\n2\r\n"
    assert "does not exist" in got[4] and "sub/a.txt" in got[4]
    assert got[5].startswith("5 files.\n") and got[5].endswith("\nsub/a.txt (17 bytes)")
    assert got[6].startswith("found in 1 of 4 files.\nsub/a.txt: 1 matching line\n  line 1: A Ne")
    assert stat.S_IMODE((lab.root / "dos.sh").stat().st_mode) == 0o755


def test_a_long_file_is_read_in_parts_that_join_up(lab, server):
    text = "".join(f"é{n}語\n" for n in range(3000))
    lab.write("long.txt", text)

    def read_on(seen):
        offset = re.search(r"offset=(\d+)\)\]$", seen.last)
        return call("read_file", path="long.txt", offset=int(offset[1])) if offset else done()

    server.will(call("read_file", path="long.txt"))
    server.rule = read_on
    lab.run_task()
    parts = server.requests[-1].results
    assert len(parts) > 1
    assert "".join(re.sub(r"\n\[[\d,]+ more bytes.*\]$", "", part) for part in parts) == text


def test_the_file_tools_stay_in_bounds(lab, results):
    outside = lab.root.parent / "outside.txt"
    outside.write_text("private words")
    lab.write(".env", "NOTE=private words")
    lab.write(".git/config", "")
    (lab.root / "link").symlink_to(outside)
    (lab.root / "up").symlink_to(lab.root.parent)
    (lab.root / "alias").symlink_to(".env")
    os.mkfifo(lab.root / "pipe")
    unreadable = ["../outside.txt", str(outside), "link", "up/outside.txt", ".env", "alias", "pipe"]
    unreadable += ["checkpoints/a.json", "stayer:../a.json", "stayer:journal/000001.jsonl", "a\0b"]
    unwritable = ["link", "up/new", ".env", ".git/config", "plan.json", "tools.py", "checkpoints/x"]
    *refused, found = results(
        *(call("read_file", path=path) for path in unreadable),
        *(call("write_file", path=path, content="") for path in unwritable),
        call("search_files", text="private words"),
    )
    assert [result[:6] for result in refused] == ["Error:"] * 18
    assert found.startswith("found in 0 of")
    assert outside.read_text() == "private words"


def test_agents_may_be_kept_in_the_workspace_itself(lab, results):
    lab.write("data.json", "[1]")
    paths = ("data.json", "a.json", "a_0001.json", "a/log.jsonl")
    data, *private = results(*(call("read_file", path=path) for path in paths), dir=".")
    assert data == "[1]" and all("private" in result for result in private)


@dataclass
class Point:
    title: str
    x: float = 0


def test_own_tools_sync_and_async(lab, server, results):
    @tool(repeatable=True)
    def move(point: Point, how: Literal["up", "down"] = "up", schema: int = 1):
        """Move a point."""
        return {"to": point, "how": how}

    @tool
    async def who(context: ToolContext):
        await asyncio.sleep(0)
        return f"{context.user} in {context.workspace}"

    got = results(
        call("move", point={"title": "p", "x": "2"}), call("who"), tools=[move, who], user="ann"
    )
    assert got == ['{"to": {"title": "p", "x": 2.0}, "how": "up"}', f"ann in {lab.root}"]
    offered = server.requests[0].tools
    assert offered["move"]["description"] == "Move a point."
    assert offered["move"]["parameters"]["required"] == ["point"]
    assert list(offered["move"]["parameters"]["properties"]["point"]["properties"]) == [
        "title",
        "x",
    ]
    assert offered["who"]["parameters"]["properties"] == {}
    assert move(Point("still a function"))["how"] == "up"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def f(:", "SyntaxError.*line 2"),
        ("import nothing_here", "line 2: ModuleNotFoundError"),
        ("def f(): pass", "declares no tools"),
        ("@tool\ndef f(*paths): pass", "cannot be given by name"),
        ("class C: pass\n@tool\ndef f(c: C): pass", "Cannot use f as a tool"),
        ("@tool\ndef read_file(): pass", "Two tools are named read_file"),
    ],
)
def test_a_bad_tools_file_is_named_before_anything_runs(lab, source, cause):
    with pytest.raises(UsageError, match=cause):
        lab.run("G", tools=lab.write("mine.py", f"from agent import tool\n{source}"))
    assert not lab.dir.exists()


def test_a_command_gives_its_output_and_exit_code(lab, results):
    command = call("run_command", command="pwd; echo oops >&2; cat; exit 3")
    assert results(command, yes=True) == [f"exit code 3\n{lab.root}\noops\n"]


@pytest.mark.parametrize("command", ["echo", "echo a b", "echo 'a; $(b) | c' \"d e\""])
def test_allow_lets_a_simple_command_through(results, command):
    assert results(call("run_command", command=command), allow="echo *")[0].startswith(
        "exit code 0"
    )


@pytest.mark.parametrize(
    "rest",
    [
        "a; touch x",
        "a && touch x",
        "a | tee x",
        "$(touch x)",
        "`touch x`",
        "a > x",
        "a\ntouch x",
        '"$(touch x)"',
        "a & touch x",
        "\\'; touch x; echo \\'",
        "#'\ntouch x\n#'",
    ],
)
def test_allow_never_matches_a_chain_pipe_or_substitution(lab, server, rest):
    server.will(call("run_command", command=f"echo {rest}"))
    assert lab.run_task(allow=["echo *"]).reason == "approval"
    assert not (lab.root / "x").exists()


def test_without_a_terminal_it_pauses_and_each_answer_reaches_its_own_call(lab, server):
    server.will(call("run_command", command="echo A >> ledger") + call("gated", text="B"))
    paused = lab.cli(*lab.one_task())
    assert paused.code == 3
    assert "echo A >> ledger" in paused.err and "--approve a --request 2" in paused.err
    with pytest.raises(UsageError, match="--request"):
        Agent(resume="a").approve()
    assert lab.resume(yes=True).reason == "approval"
    assert lab.cli("--deny", "a", "not today", "--request", "1").code == 0
    assert lab.cli("--approve", "a").code == 0
    assert lab.ledger() == []
    server.will(call("gated", text="B"))
    assert lab.resume(yes=False).reason == "approval"
    assert lab.ledger() == ["B"]
    assert "not today" in server.requests[1].results[0]


def test_a_command_that_the_model_adds_as_a_task_needs_approval(lab, server):
    server.will(call("add_task", description="Later", run="echo A >> ledger") + done())
    assert "echo A >> ledger" in lab.run_task().detail
    assert lab.ledger() == []
    Agent(resume="a").approve()
    assert (lab.resume().status, lab.ledger()) == ("completed", ["A"])


@pytest.mark.slow
def test_on_a_terminal_it_asks_yes_no_or_always(lab, server):
    commands = ["touch one", "touch two", "mkdir three", "mkdir four", "touch five"]
    server.will(*(call("run_command", command=command) for command in commands), Say("x") + done())
    terminal = lab.terminal(*lab.one_task())
    for command, answer in [
        ("touch one", "y"),
        ("touch two", "no, too risky"),
        ("mkdir three", "a"),
    ]:
        terminal.expect(rf"(?s)Run this command\?.*?{command}.*?\[a\]lways")
        terminal.sendline(answer)
    terminal.expect(r"(?s)Run this command\?.*?touch five.*?\[a\]lways")
    Agent(resume="a").approve()  # from another terminal
    terminal.expect("Completed")
    terminal.read()
    assert terminal.wait() == 0
    made = {"one", "two", "three", "four", "five"} & {path.name for path in lab.root.iterdir()}
    assert made == {"one", "three", "four", "five"}
    assert "too risky" in server.requests[2].last


def test_a_file_with_mixed_line_endings_can_be_edited(lab, results):
    path = lab.write("mixed.txt", b"one\ntwo\nthree\r\n")
    results(call("edit_file", path="mixed.txt", old="one\ntwo", new="1\n2"))
    assert path.read_bytes() == b"1\n2\nthree\r\n"


def test_field_defaults_and_an_optional_context(lab, server):
    def look_up(
        name: str = Field(description="Of a metal"),
        most: int = Field(3),
        context: ToolContext | None = None,
    ):
        return f"{name} {most} {context.user}"

    server.will(call("look_up", name="Pt"), done())
    lab.run_task(look_up, user="ann")
    assert server.requests[1].results == ["Pt 3 ann"]
    schema = server.requests[0].tools["look_up"]["parameters"]
    assert schema["required"] == ["name"] and schema["properties"].keys() == {"name", "most"}
    assert schema["properties"]["name"]["description"] == "Of a metal"


def test_agents_in_the_usual_folder_are_private_to_one_that_is_kept_elsewhere(lab, server):
    lab.run(id="other", plan=lab.plan({"run": "true"}))
    Agent(user="ann", provider="mock").chat("My name is Ann.")
    lab.write("checkpoints/epoch-3.json", "weights")
    paths = ("other.json", "other/log.jsonl", "users/ann/history.jsonl", "epoch-3.json")
    server.will(*(call("read_file", path=f"checkpoints/{path}") for path in paths), done())
    lab.run_task(dir=lab.scratch / "elsewhere")
    *refused, allowed = server.requests[-1].results
    assert all("is private" in result for result in refused) and allowed == "weights"
