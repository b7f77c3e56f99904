"""Standard output and error that are closed, full, failing or not being read."""

import json
import os
import re
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from lab import until
from scripted import Stall, call, done

from agent import Agent

pytestmark = pytest.mark.slow


@pytest.fixture
def pipe():
    """Makes the two ends of a pipe, as files."""

    def make(*, full=False, blocking=True):
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        with suppress(BlockingIOError):
            while full:
                os.write(writer, b" " * 4096)
        os.set_blocking(writer, blocking)
        ends.extend([os.fdopen(reader, "rb"), os.fdopen(writer, "wb")])
        return ends[-2:]

    ends = []
    yield make
    for end in ends:
        end.close()


@pytest.fixture
def gone(pipe):
    reader, writer = pipe()
    reader.close()
    return writer


@pytest.fixture
def full_disk():
    if not Path("/dev/full").exists():
        pytest.skip("there is no /dev/full")
    with Path("/dev/full").open("wb") as device:
        yield device


@pytest.fixture(params=["gone", "full_disk", "closed"])
def broken(request):
    if request.param == "closed":
        return {"preexec_fn": lambda: os.closerange(0, 3)}
    return dict.fromkeys(("stdout", "stderr"), request.getfixturevalue(request.param))


@pytest.mark.parametrize("flags", [["--json"], []])
def test_broken_streams_keep_every_code_that_is_not_0(lab, server, broken, flags):
    def code(*args):
        return lab.cli(*args, *flags, **broken).code

    server.will(call("gated", text="x"), call("mark_task_failed", reason="No"), call("die"))
    assert code(*lab.one_task()) == 3
    code("--approve", "a")
    assert (code(*lab.one_task()), lab.ledger()) == (1, ["x"])
    assert code("--resume", "a") == -9
    assert (code("--health"), code("--show", "nobody"), code("--nonsense")) == (1, 2, 2)
    code("--delete", "a", "--yes")
    assert Agent.list() == []


@pytest.mark.parametrize(
    "action",
    ["--resume a", "--resume a --json", "--list", "--show --task t --json", "--fork a", "--help"],
)
def test_a_lost_result_is_an_error_unless_its_reader_left(lab, server, gone, full_disk, action):
    server.will(done())
    lab.run_task()
    lost = lab.cli(*action.split(), stdout=full_disk)
    assert lost.code == 75 and "Cannot write to standard output: No space" in lost.err
    unwanted = lab.cli(*action.split(), stdout=gone)
    assert unwanted.code == 0 and "Error" not in unwanted.err
    assert lab.cli(*action.split(), stderr=full_disk).code == 0


def test_a_chat_takes_every_turn_though_its_reader_has_left(lab, gone):
    with lab.write("turns", "one\ntwo\nthree\n").open() as turns:
        assert lab.cli("--chat", "--json", stdin=turns, stdout=gone).code == 0
    assert "three" in lab.cli("--memory", "--json").out


@pytest.mark.parametrize("flags", [["--json"], []])
def test_follow_ends_quietly_when_its_reader_leaves(lab, server, gone, flags):
    server.rule = Stall()
    running = lab.start(*lab.one_task())
    until(lambda: server.requests)
    following = lab.start("--follow", "a", *flags, stdout=gone)
    until(lambda: Agent(resume="a").tell("More") or following.poll() is not None)
    assert (following.finish().code, running.poll()) == (0, None)
    assert "Error" not in following.err


@pytest.mark.parametrize("how", ["SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2", "--stop"])
def test_a_run_stops_though_nobody_reads(lab, server, pipe, how):
    server.rule = Stall()
    running = lab.start(
        *lab.one_task(), "--json", stdout=pipe(full=True)[1], stderr=pipe(full=True)[1]
    )
    until(lambda: server.requests)
    if how == "--stop":
        assert (lab.cli("--stop", "a").code, running.finish().code) == (0, 130)
    else:
        assert running.signal(getattr(signal, how)).finish().code == 128 + getattr(signal, how)
    assert lab.state()["stop"]["status"] == "interrupted"


@pytest.mark.parametrize("action", ["run", "chat"])
def test_a_signal_ends_the_wait_to_write_a_result(lab, server, pipe, action):
    server.will(done())
    flags = lab.one_task() if action == "run" else ["--chat"]
    running = lab.start(*flags, stdout=pipe(full=True)[1])
    until(lambda: "Provider" in running.err)
    until(lambda: action == "chat" or Agent.list()[0].status == "completed")
    ran = running.signal(signal.SIGTERM).finish()
    assert ran.code in (75, 143) and "Nothing is reading it" in ran.err


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("stopped", [False, True])
def test_a_late_reader_gets_everything_in_order(lab, server, pipe, blocking, stopped):
    server.will(call("mark", text="x"), Stall() if stopped else done())
    reader, writer = pipe(full=True, blocking=blocking)
    running = lab.start(*lab.one_task(), "--json", stdout=writer, stderr=writer)
    writer.close()
    until(lambda: len(server.requests) == 2)
    if stopped:
        running.terminate()
    until(lambda: lab.state()["stop"])
    found = re.fullmatch(r" *Agent .*mark\(x\).*?\n(\{.*\})\n.*a\n", reader.read().decode(), re.S)
    assert json.loads(found[1])["exit_code"] == running.finish().code == (143 if stopped else 0)


def test_output_beyond_the_backlog_is_counted(lab, server, pipe):
    flags = lab.one_task()
    source = "@tool\nasync def flood():\n    for _ in range(12): print('~' * 10**6, end='')"
    lab.write("tools.py", f"from agent import tool\n{source}")
    server.will(call("flood"), done())
    reader, writer = pipe()
    running = lab.start(*flags, stderr=writer)
    writer.close()
    until(lambda: len(server.requests) == 2)
    text = reader.read().decode()
    left_out = int(re.search(r"\[([\d,]+) bytes left out", text)[1].replace(",", ""))
    assert text.count("~") >= 8 * 10**6 and text.count("~") + left_out >= 12 * 10**6
    assert running.finish().code == 0
