"""Budgets, loops, keys that expire, and a provider that says to come back later."""

import itertools
import signal

import pytest
from lab import until
from scripted import Say, Stall, call, done, error, plan

from agent import Agent, UsageError


def costing(say, tokens):
    return Say(say.text, say.calls, tokens=tokens)


def counting(tokens):
    numbers = itertools.count()
    return lambda _: costing(call("remember_finding", key="k", value=next(numbers)), tokens)


def test_tokens_count_over_the_agents_life_with_plans_and_cancelled_calls(lab, server):
    server.will(costing(plan("T"), (200, 100)), Stall())
    server.rule = counting((200, 100))
    running = lab.start("--id", "a", "--goal", "G", "--max-tokens", "20000")
    until(lambda: len(server.requests) == 2)
    assert "20,000 tokens (--max-tokens)" in running.signal(signal.SIGINT).finish().err
    assert lab.state()["usage"]["input_tokens"] > 1000  # the cancelled call, by estimate
    assert lab.resume(max_tokens=1000).reason == "budget" and len(server.requests) == 2
    server.will(costing(done(), None))
    assert lab.resume(max_tokens=9000, review=0).exit_code == 0
    assert lab.state()["usage"]["input_tokens"] > 2000  # so is one with no `usage`


@pytest.mark.parametrize(
    ("options", "replies"),
    [
        ({"model": "gpt-4o", "max_cost": 1.1}, 4),  # $2.50 for a million in
        ({"price": "5,15", "max_cost": 1}, 2),
        ({"price": (80, 0)}, 3),  # the default, $25
    ],
)
def test_cost_is_limited(lab, server, options, replies):
    server.rule, server.account = counting((100_000, 0)), Say("Halfway.", tokens=(100_000, 0))
    outcome = lab.run_task(**options)
    assert outcome.reason == "budget" and "--max-cost" in outcome.detail
    assert len(server.requests) == replies and outcome.answer == "Halfway."
    assert lab.state()["usage"]["cost"] <= options.get("max_cost", 25)


def test_without_a_price_tokens_are_limited_and_max_cost_is_refused(lab, server):
    with pytest.raises(UsageError, match="--price"):
        lab.run_task(max_cost=1)
    server.rule = counting((0, 15_000_000))
    assert "--max-tokens" in lab.run_task().detail and len(server.sent_for("t")) == 2
    assert "$30.00 used" in lab.resume(price="0,1", max_cost=20).detail


@pytest.mark.parametrize(
    "loop",
    [
        [call("get_progress")],
        [call("get_progress"), call("list_files")],
        [call("wait", seconds=0.001)],
        [call("get_progress"), call("wait", seconds=0)],
    ],
)
def test_a_loop_earns_a_warning_and_then_a_pause(lab, server, loop):
    replies = itertools.cycle(loop)
    server.rule = lambda _: next(replies)
    assert lab.run_task().reason == "stuck"
    calls = len(server.requests)
    assert calls <= 15 and "Warning" in server.requests[-1].text
    assert lab.resume().reason == "stuck" and len(server.requests) == calls + 1


def test_honest_polling_is_no_loop(lab, server):
    server.will(*[call("wait", seconds=0.001), call("get_progress")] * 30, done())
    assert lab.run_task().exit_code == 0 and "Warning" not in server.requests[-1].text


def test_the_key_command_runs_again_on_a_401(lab, server):
    def accepting(token, reply):
        refusal = error(401, "Expired.")
        return lambda seen: reply if seen.headers["authorization"] == f"Bearer {token}" else refusal

    command = "echo x >> runs; echo Refreshing; echo made-up-$(wc -l < runs | tr -d ' ')"
    second = accepting("made-up-2", call("read_file", path="leak"))
    server.will(accepting("made-up-1", call("mark", text="1")), second, second)
    server.rule = error(401, "Expired.")
    lab.write("leak", "made-up-2")
    outcome = lab.run_task(api_key_command=command)
    assert (outcome.exit_code, len(server.requests)) == (3, 5) and "Log in again" in outcome.detail
    assert not any(b"made-up-2" in data for data in lab.stored().values())
    server.rule = accepting("made-up-4", done())
    assert lab.resume().exit_code == 0


@pytest.mark.parametrize(
    ("command", "cause"), [("echo no >&2; exit 4", "4 (no)"), (":", "no usable")]
)
def test_a_key_command_that_fails_pauses(lab, server, command, cause):
    outcome = lab.run_task(api_key_command=command)
    assert outcome.reason == "login" and cause in outcome.detail


def test_a_long_retry_after_is_saved_visible_and_interruptible(lab, server, clock):
    server.will(error(429, "Later.", Retry_After=10800), done())
    running = lab.start(*lab.one_task())
    until(lambda: "Trying again in 10800" in running.err)
    [listed] = Agent.list()
    assert listed.status == "sleeping"
    assert running.signal(signal.SIGTERM).finish().code == 143
    clock.time = listed.updated_at
    assert lab.resume().exit_code == 0 and sum(clock.slept) == pytest.approx(10800, abs=5)
