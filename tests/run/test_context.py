"""A long task stays within the model's window, and loses neither its goal nor its past."""

import itertools
from datetime import timedelta

import pytest
from scripted import Say, call, done, error

from agent import tool


@tool(repeatable=True)
def fetch(n: int):
    return f"record {n}: " + f"sample{n}x " * 100


def is_summary(seen):
    return "tools" not in seen.body


def works(server, steps, *, summary=None, widest=1, then=(), tokens=lambda seen: ()):
    """The model fetches, in turns of 1 to `widest` calls, and then ends the task."""
    numbers, widths = itertools.count(), itertools.cycle(range(1, widest + 1))
    turns = [[("fetch", {"n": next(numbers)}) for _ in range(next(widths))] for _ in range(steps)]
    turns += [say.calls for say in (*then, done())]
    server.rule = lambda seen: (
        summary or Say("stuff happened")
        if is_summary(seen)
        else Say(calls=turns.pop(0), tokens=tokens(seen))
    )


def test_compaction_keeps_the_goal_and_the_past_can_be_searched(lab, server):
    lab.write("rules.txt", "Never touch the furnace.")
    works(server, 45, then=[call("search_history", text="the sample3x")])
    server.window = 5000
    assert lab.run_task(fetch, context_tokens=5000, instructions="rules.txt").exit_code == 0
    steps = [seen for seen in server.requests if not is_summary(seen)]
    assert len(server.requests) - len(steps) >= 5
    assert len({seen.system for seen in steps}) == 1
    for kept in ("The goal", "Never touch the furnace.", "Do it"):
        assert kept in steps[-1].system
    assert "stuff happened" in steps[-2].text and "sample3x" not in steps[-2].text
    assert "record 3:" in steps[-1].last and "record 4:" not in steps[-1].last


@pytest.mark.parametrize("window", range(4000, 9000, 1100))
def test_a_cut_never_parts_a_call_from_its_result(lab, server, api, window):
    works(server, 12, widest=5)  # the server refuses an unpaired one
    assert lab.run_task(fetch, context_tokens=window, api=api).exit_code == 0
    assert any(map(is_summary, server.requests))


@pytest.mark.parametrize("summary", [Say(""), Say("Half a", cut_off=True), error(400, "No.")])
def test_a_bad_summary_is_not_adopted(lab, server, summary):
    works(server, 12, summary=summary)
    assert lab.run_task(fetch, context_tokens=5000).exit_code == 0
    last = server.requests[-1].text
    assert "Half a" not in last and "record 1:" in last and "unusable" in lab.said()


def test_overflows_shrink_the_request_and_then_pause(lab, server):
    works(server, 40)
    lab.run_task(fetch, max_steps=35)
    working, server.rule = server.rule, error(400, "Too long.", "context_length_exceeded")
    server.requests.clear()
    assert lab.resume(max_steps=99).exit_code == 3
    sizes = [len(seen.raw) for seen in server.requests if not is_summary(seen)]
    assert 1 < len(sizes) <= 5 and sizes == sorted(set(sizes), reverse=True)
    server.rule, server.window = working, 4000
    assert lab.resume().exit_code == 0


def test_a_server_that_drops_messages_silently_is_found_out(lab, server):
    works(server, 50, tokens=lambda seen: (min(len(seen.raw) // 4, 4096), 10))
    lab.run_task(fetch, max_steps=30)
    assert "silently drops" in lab.said()
    server.requests.clear()
    assert lab.resume(max_steps=99).exit_code == 0
    assert max(len(seen.raw) for seen in server.requests) // 4 <= 4096


def test_ollama_tells_its_window_and_that_the_model_is_small(lab, servers, monkeypatch):
    server = servers()
    monkeypatch.setenv("OLLAMA_HOST", server.root)
    monkeypatch.setenv("OLLAMA_MODEL", "tiny")
    loaded = {"name": "tiny:latest", "context_length": 8192, "details": {"parameter_size": "1.7B"}}
    server.pages = {"/api/ps": {"models": [loaded]}, "/api/generate": {}}
    server.will(Say('{"call": {"name": "mark_task_complete", "arguments": {"result": "r"}}}'))
    assert lab.run_task().result == "r"
    [seen] = server.requests
    assert seen.body["max_tokens"] == 2048 and "tools" not in seen.body


def test_after_a_gap_it_is_told_how_long_it_was_away(lab, server, clock):
    server.will(call("mark", text="1"), done())
    lab.run_task(max_steps=1)
    clock.time += timedelta(days=40)
    lab.resume(max_steps=2)
    assert "40 days ago" in server.requests[-1].last and "2027-02-13" in server.requests[-1].last


def test_a_request_over_the_tokens_per_minute_is_shrunk_and_not_waited_out(lab, server):
    works(server, 30)
    working = server.rule
    refusal = error(
        429, "Request too large for m on tokens per min (TPM): Limit 5000, Requested 9."
    )
    server.rule = lambda seen: refusal if len(seen.raw) / 4 > 5000 else working(seen)
    assert lab.run_task(fetch).exit_code == 0 and any(map(is_summary, server.requests))
    assert sum(len(seen.raw) / 4 > 5000 for seen in server.requests) == 1


def test_a_server_that_was_loading_is_asked_for_its_window_again(lab, server):
    def loaded(_):
        server.pages["/v1/models"] = {"data": [{"id": "scripted", "max_model_len": 8192}]}
        return call("get_progress")

    server.pages["/v1/models"] = error(503, "Loading model")
    server.will(loaded, done())
    lab.run_task()
    assert [seen.body.get("max_tokens") for seen in server.requests] == [None, 2048]
