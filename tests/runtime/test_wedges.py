"""No input leaves an agent unable to go on."""

import json
import os
import subprocess
import time
from datetime import UTC, datetime, timedelta

import pytest
from lab import MAIN
from scripted import Say, call, done, error, plan

from agent import Agent, UsageError

HOUR = timedelta(hours=1)


@pytest.mark.parametrize("timeout", ["1e999", '"inf"', '"Infinity"', "1e308", "9" * 200])
def test_an_endless_timeout_means_none(lab, server, timeout):
    arguments = f'{{"command": "echo ran", "timeout": {timeout}}}'
    server.will(Say(calls=[("run_command", arguments)]), done())
    assert lab.run_task(yes=True).exit_code == 0
    assert server.requests[-1].last == "exit code 0\nran\n"


@pytest.mark.parametrize(
    "bad",
    [
        call("run_command", command="true", timeout="nan"),
        call("run_command", command="true", timeout="-inf"),
        call("wait", seconds="inf"),
        call("wait", seconds="nan"),
        call("read_file", path="plan.json", offset=10**40),
        call("add_task", description="x", inputs=["a\0b"]),
    ],
)
def test_a_value_that_cannot_be_used_goes_back_to_the_model(lab, server, bad):
    server.will(bad, done())
    assert lab.run_task(yes=True).exit_code == 0 and server.requests[-1].last.startswith("Error")


def test_a_sweep_over_a_pipe_fails_and_does_not_hang(lab):
    os.mkfifo(lab.root / "items.json")
    outcome = lab.run(plan=lab.plan({"foreach": "items.json", "run": "true"}))
    assert outcome.exit_code == 1 and "not a regular file" in outcome.result


def long_text(number, size=6000):
    return f"start-{number} {'word ' * (size // 5 - 10)} middle-{number} {'x' * 10} end-{number}"


@pytest.mark.parametrize("how", ["answers", "directions", "all at once", "denials"])
@pytest.mark.parametrize("size", [6000, 20_000])
def test_any_amount_that_the_person_says_fits_a_small_window(lab, server, how, size):
    steps = {"answers": lambda n: call("ask_user", question=f"Which {n}?")}
    step = steps.get(how, lambda n: call("gated", text=str(n)))
    script = [*map(step, range(8)), done()]
    server.window = 8000
    server.rule = lambda seen: script.pop(0) if seen.task else Say("A summary")
    lab.run_task(context_tokens=8000)
    for number in range(8):
        agent = Agent(resume="a")
        if how == "denials":
            agent.deny(long_text(number, size))
        elif how != "all at once" or number == 0:
            for each in range(8) if how == "all at once" else [number]:
                agent.tell(long_text(each, size))
        if how in ("directions", "all at once"):
            agent.approve()
        outcome = lab.resume()
        assert outcome.reason in ("approval", "question", "done"), outcome
    assert outcome.exit_code == 0
    if how != "denials":
        sent = server.requests[-1].text
        assert "start-7" in sent and "end-7" in sent and "stayer:directions.txt" in sent
        assert (long_text(7) in sent) == (size == 6000) and "no longer fits" in lab.said()


def test_many_further_goals_fit_and_the_model_can_read_them_whole(lab, server):
    server.window = 8000
    server.will(done())
    lab.run_task(context_tokens=8000, review=0)
    for number in range(6):
        Agent(resume="a").tell(long_text(number))
        server.will(plan("More"), call("read_file", path="stayer:directions.txt"), done())
        server.rule = Say("A summary")
        assert lab.resume().exit_code == 0
    assert "word " * 500 in server.requests[-1].last and "start-0" in server.requests[-1].last


def set_back_at_the_first_nap(clock, monkeypatch):
    async def sleep_briefly(seconds):
        await clock.sleep(min(seconds, 1) if clock.slept else 0)
        clock.time -= HOUR * (len(clock.slept) == 1)

    monkeypatch.setattr(clock, "sleep_briefly", sleep_briefly)


@pytest.mark.parametrize("first", [call("wait", seconds=30), error(429, "Later.", Retry_After=30)])
def test_a_wait_keeps_its_length_when_the_clock_is_set_back(lab, server, clock, monkeypatch, first):
    server.will(first, done())
    assert lab.run_task(no_wait=True).status == "sleeping"
    set_back_at_the_first_nap(clock, monkeypatch)
    assert lab.resume().exit_code == 0 and 25 <= sum(clock.slept) <= 31
    assert "The clock was set back by 60 min" in lab.said()


def test_a_wait_is_no_longer_than_it_was_if_the_clock_goes_back_between_runs(lab, server, clock):
    server.will(call("wait", seconds=3), done())
    lab.run_task(no_wait=True)
    clock.time -= HOUR
    assert lab.resume(no_wait=True).wake_at == clock.time + timedelta(seconds=3)


@pytest.mark.parametrize(
    ("every", "back", "at_most"),
    [("1m", HOUR, HOUR / 60), ("@hourly", 9000 * HOUR, HOUR), ("1d", HOUR, 25 * HOUR)],
)
def test_a_schedule_follows_a_clock_that_is_corrected(lab, clock, every, back, at_most):
    lab.run(id="a", plan=lab.plan({"run": "echo x >> ledger"}), every=every, no_wait=True)
    clock.time -= back
    assert at_most / 2 < lab.resume(no_wait=True).wake_at - clock.time <= at_most
    assert lab.ledger() == ["x"]


@pytest.fixture
def new_york(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EST5EDT,M3.2.0,M11.1.0")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("every", "start", "gaps"),
    [
        ("*/15 * * * *", (11, 7, 4, 45), [15] * 11),
        ("@hourly", (11, 7, 4, 0), [60] * 4),
        ("30 1 * * *", (11, 6, 5, 30), [24 * 60, 25 * 60]),
        ("*/15 * * * *", (3, 14, 6, 30), [15] * 7),
        ("30 2 * * *", (3, 13, 7, 30), [24 * 60, 23 * 60]),
    ],
)
def test_cron_across_daylight_saving(lab, clock, new_york, every, start, gaps):
    clock.time, found = datetime(2027, *start, tzinfo=UTC), []
    for _ in gaps:
        due = lab.run(id="a", plan=lab.plan({"run": "true"}), every=every, no_wait=True).wake_at
        found.append((due - clock.time) / timedelta(minutes=1))
        clock.time = due
    assert found == gaps


@pytest.mark.parametrize("flag", ["instructions", "plan", "mcp"])
def test_a_file_without_an_end_is_refused(lab, flag):
    with pytest.raises(UsageError, match="/dev/zero is over the limit"):
        lab.run("G", **{flag: "/dev/zero"})


@pytest.mark.slow
def test_a_dotenv_without_an_end_is_refused(lab):
    (lab.root / ".env").symlink_to("/dev/zero")
    assert ".env is over the limit" in lab.cli("--list").err


@pytest.mark.slow
def test_a_plan_and_instructions_come_from_pipes_and_are_not_reread(lab, server):
    server.will(call("ask_user", question="Which?"), done())
    lab.write("plan.yaml", "- Think")
    line = '"$@" --id a --json --plan <(cat plan.yaml) --instructions <(echo Be brief)'
    ran = subprocess.run(["bash", "-c", line, "-", *MAIN], capture_output=True, text=True)
    assert json.loads(ran.stdout)["reason"] == "question", ran.stderr
    Agent(resume="a").tell("That")
    line = '"$@" --resume a 63< <(echo wrong) 62< <(echo wrong)'
    ran = subprocess.run(["bash", "-c", line, "-", *MAIN], capture_output=True, text=True)
    assert ran.returncode == 0 and "/dev/fd/63 was a pipe" in ran.stderr
    assert "Be brief" in server.requests[-1].system
