"""The rules and tools that each kind of model gets."""

import json
import os
import subprocess
from datetime import timedelta

import pytest
from scripted import Say, call, done, plan

NEW_TOOLS = {"view_image", "fetch_url", "check_command", "stop_command", "notify_user"}


def listing(parameters):
    return {"data": [{"id": "scripted", "meta": {"n_params": parameters}}]}


def test_a_large_model_gets_the_full_rules_and_all_tools(lab, server):
    server.pages["/v1/models"] = listing(8e9)
    server.will(done())
    lab.run_task()
    [seen] = server.requests
    assert "Look before you act" in seen.system and seen.tools.keys() >= NEW_TOOLS


def test_the_first_request_takes_under_2600_tokens(lab, server):
    server.will(done())
    lab.run(plan=lab.write("plan.json", '{"goal": "G", "tasks": [{"description": "T"}]}'))
    [seen] = server.requests
    assert len(seen.tools) == 25 and len(json.dumps(seen.body, separators=",:")) / 4 < 2600


@pytest.mark.parametrize(("parameters", "window"), [(3.1e9, 32_000), (None, 8000)])
def test_a_small_one_keeps_the_short_ones(lab, server, parameters, window):
    server.pages["/v1/models"] = listing(parameters)
    lab.write("notes.txt", "")
    server.will(plan("A"), done())
    lab.run("Goal", context_tokens=window, review=0)
    planning, step = server.requests
    assert "tools" not in planning.body and "hours.txt" in planning.text
    assert len(step.system) < 500 and not step.tools.keys() & NEW_TOOLS
    assert list(step.tools["run_command"]["parameters"]["properties"]) == ["command", "timeout"]


def test_a_small_one_gains_an_argument_that_a_result_advises(lab, server):
    lab.write("old.txt", "5 µm".encode("latin-1"))
    read = {"path": "old.txt", "encoding": "latin-1"}
    server.will(call("read_file", path="old.txt"), call("read_file", **read), done())
    lab.run_task(context_tokens=8000)
    before, after, last = server.requests
    assert "encoding" not in before.tools["read_file"]["parameters"]["properties"]
    assert "encoding" in after.tools["read_file"]["parameters"]["properties"]
    assert last.last == "5 µm"


def test_a_users_tool_keeps_a_name_that_a_built_in_one_has_taken_since(lab, server):
    def notify_user(text: str):
        return f"mine: {text}"

    server.will(call("notify_user", text="x"), done())
    assert lab.run_task(notify_user).exit_code == 0 and server.requests[-1].last == "mine: x"


def test_a_users_tools_keep_their_places_under_the_limit(lab, server):
    def named(number):
        def function(): ...

        function.__name__ = f"tool_{number}"
        return function

    server.will(done(), done())
    lab.run_task()
    free = 128 - len(server.requests[0].tools) + len(NEW_TOOLS)
    outcome = lab.run(id="b", plan="plan.json", tools=["tools.py", *map(named, range(free))])
    assert outcome.exit_code == 0 and len(server.requests[1].tools) == 128
    assert "Left out, at the limit of 128 tools: check_command" in lab.said()


def test_notifications_are_limited_to_ten_an_hour(lab, server, clock):
    def an_hour_later(seen):
        clock.time += timedelta(hours=1)
        return call("notify_user", message="again")

    many = sum((call("notify_user", message=f"n{number}") for number in range(11)), Say())
    server.will(many, an_hour_later, done())
    assert lab.run_task().exit_code == 0
    assert "it was not sent" in server.requests[1].last
    texts = [one["text"] for one in lab.state()["notifications"]]
    assert texts == [*(f"n{number}" for number in range(10)), "again"]


def test_the_first_message_says_where_and_when_the_work_is(lab, server, clock, monkeypatch):
    lab.write(".venv/pyvenv.cfg", "")
    python = lab.program("python", "")
    monkeypatch.setenv("PATH", str(python.parent), prepend=os.pathsep)
    subprocess.run(["git", "init", "-q", "-b", "trunk"], check=True)
    server.will(done())
    lab.run(plan=lab.plan("T"))
    assert server.requests[0].last.splitlines()[:3] == [
        "Today is 2027-01-04. Budget left: 50,000,000 tokens.",
        "",
        f"The workspace is {lab.root} (git branch trunk, 2 uncommitted changes). "
        f"`python` is {python}. The environment .venv is not active.",
    ]
