"""`Model`: a server, a key, settings and fallbacks for each agent."""

import asyncio
import json
from datetime import timedelta

import pytest
from scripted import Say, call, done, error, plan

from agent import Agent, Memory, Model, UsageError
from agent.testing import ScriptedModel

DOWN = error(503, "down")


def keys(server):
    return {seen.headers["authorization"].removeprefix("Bearer ") for seen in server.requests}


def names(server):
    return [seen.body["model"] for seen in server.requests]


def test_two_agents_have_two_servers_and_two_keys(lab, servers, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "of-the-environment")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Secret: of-the-environment")
    own = {"key-of-the-first": servers(), "key-of-the-second": servers(), None: servers()}

    def agent(key, its):
        its.will(plan("T"), call("leak") + call("run_command", command="env"), done())

        def leak():
            return f"It is {key}"

        model = Model("m", base_url=its.url, api_key=key, settings={"seed": 7})
        assert "key-of" not in repr(model)
        return Agent("G", model=model, tools=[leak], yes=True, review=0).arun()

    async def all_of_them():
        return await asyncio.gather(*(agent(*one) for one in own.items()))

    assert [outcome.exit_code for outcome in asyncio.run(all_of_them())] == [0, 0, 0]
    for key, its in own.items():
        assert keys(its) == {key or "none"}
        assert all(seen.body["seed"] == 7 and "key-of" not in seen.text for seen in its.requests)
        assert "of-the-environment" not in str([seen.headers for seen in its.requests])
    assert not server.requests and not any(b"key-of" in data for data in lab.stored().values())


@pytest.mark.slow
def test_a_resume_keeps_the_server_and_needs_its_key_again(lab, servers, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "of-the-environment")
    model = Model("m", base_url=(own := servers()).url, api_key="the-own-key")
    own.will(call("mark", text="A"), done())
    lab.run_task(model=model, max_steps=1)
    ran = lab.cli("--resume", "a", "--max-steps", "5")
    assert ran.code == 2 and f"{own.url}, and has no key" in ran.err
    assert lab.resume(model=model, max_steps=5).exit_code == 0 and not server.requests


def test_no_key_is_taken_for_another_or_sent_to_a_guessed_server(lab, server, servers, monkeypatch):
    own = servers()
    server.rule = own.rule = call("get_progress")
    lab.run_task(model=Model("m", base_url=own.url, api_key="the-own-key"), max_steps=1)
    with pytest.raises(UsageError, match="base_url"):
        lab.resume(model=Model("m", api_key="which-servers-key"), max_steps=2)
    monkeypatch.setenv("OPENAI_BASE_URL", own.url)
    monkeypatch.setenv("OPENAI_API_KEY", "the-operators-key")
    with pytest.raises(UsageError, match="Pass the Model again"):
        lab.resume(max_steps=2)
    monkeypatch.setenv("OPENAI_API_KEY", "the-own-key")
    lab.resume(max_steps=2)
    assert keys(own) == {"the-own-key"} and len(own.requests) == 2
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    lab.resume(provider="openai", max_steps=3)
    assert len(server.requests) == 1


def test_the_chats_of_one_object_remember_an_outage(server, clock):
    server.rule = lambda seen: DOWN if seen.body["model"] == "big" else Say("Hello.")
    agent = Agent(model=Model("big", fallback="small"))
    agent.chat("One?")
    server.requests.clear()
    assert agent.chat("Two?") == "Hello." and names(server) == ["small"]


def test_settings_from_the_command_line_are_remembered(lab, server, api):
    server.will(call("mark", text="A"), done())
    flags = ("--model-settings", '{"temperature": 0.5}', "--max-steps", "1", "--api", api)
    lab.cli(*lab.one_task(), *flags)
    assert lab.cli("--resume", "a", "--max-steps", "2").code == 0
    assert [seen.body["temperature"] for seen in server.requests] == [0.5, 0.5]


def test_a_fallback_takes_over_and_the_first_is_tried_again(lab, servers, clock):
    def pass_time():
        clock.time += timedelta(minutes=2)
        first.rule = done("from the first")

    first, second = servers(), servers()
    first.rule = DOWN
    second.will(call("mark", text="A"), call("pass_time"))
    fallback = Model("small", base_url=second.url, api_key="second-key", settings={"seed": 2})
    model = Model("big", base_url=first.url, api_key="first-key", fallback=fallback)
    assert lab.run_task(pass_time, model=model).answer == "from the first"
    assert "Falling back to small" in lab.said() and "big answers again" in lab.said()
    assert (keys(first), keys(second)) == ({"first-key"}, {"second-key"})
    assert second.requests[0].body["seed"] == 2 and "seed" not in first.requests[0].body
    assert not [seen for seen in first.requests if len(seen.results) == 1]


def test_one_failure_or_a_refusal_is_no_outage(lab, server, clock):
    server.will(DOWN, call("mark", text="A"), error(401, "no"))
    assert lab.run_task(model=Model("big", fallback="small")).reason == "login"
    assert set(names(server)) == {"big"}


def test_a_long_retry_after_goes_to_the_fallback_at_its_own_price(lab, server):
    server.rule = lambda seen: (
        error(429, "slow", retry_after=3600)
        if seen.body["model"] == "gpt-4o"
        else Say(calls=done().calls, tokens=(1_000_000, 0))
    )
    ran = lab.cli(*lab.one_task(), "--model", "gpt-4o", "--fallback-model", "gpt-4o-mini")
    assert ran.code == 0 and names(server) == ["gpt-4o", "gpt-4o-mini"]
    assert lab.state()["usage"]["cost"] == pytest.approx(0.15)


def test_with_both_down_it_pauses_and_a_fallback_without_its_key_is_named(
    lab, server, servers, clock
):
    server.rule = (other := servers()).rule = DOWN
    fallback = Model("small", base_url=other.url, api_key="second-key")
    assert lab.run_task(fallback_model=fallback).reason == "provider"
    assert len(other.requests) > 5 and lab.said().count("Falling back") == 1
    server.rule = done()
    assert lab.resume().exit_code == 0 and "small is left out" in lab.said()


def test_the_summary_model_extracts_and_summarises(lab, server):
    for number in range(12):
        Memory(user="ann").add(f"Turn {number}.")
    server.will(Say("Fine."), Say('{"facts": []}'), Say("They talked."))
    ran = lab.piped("The oven is blue.\n", "--chat", "--user", "ann", "--summary-model", "cheap")
    assert ran.code == 0 and names(server) == ["scripted", "cheap", "cheap"]


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: Model(""), "name"),
        (lambda: Model("m", provider="opnai"), "provider"),
        (lambda: Model("m", base_url="localhost:80"), "base_url"),
        (lambda: Model("m", base_url="http://me:secret@host"), "base_url"),
        (lambda: Model("m", api_key="two words"), "api_key"),
        (lambda: Model("m", api_key=""), "api_key"),
        (lambda: Model("m", settings=[1]), "settings"),
        (lambda: Model("m", settings={"messages": []}), "messages"),
        (lambda: Model("m", settings={"a": object()}), "settings"),
        (lambda: Model("m", settings={"extra_body": {}}), "extra_body"),
        (lambda: Agent("G", user=5).run(), "user"),
        (lambda: Agent(id=5), "id"),
        (lambda: Agent(dir=5), "dir"),
        (lambda: Memory().search("a", k="3"), "k"),
        (lambda: Model("m", fallback=3), "fallback"),
        (lambda: Model("m", fallback=ScriptedModel([])), "fallback"),
        (lambda: Model("m", provider="mock", api_key="k"), "api_key"),
        (lambda: ScriptedModel(["a", ("tool",)]), "Reply 2"),
        (lambda: Agent(model=3), "model"),
        (lambda: Agent(model_settings="{temperature: 0}"), "--model-settings"),
        (lambda: Agent(model=Model("m", provider="first"), provider="ollama"), "provider"),
        (lambda: Agent(model=Model("m", fallback="a"), fallback_model="b"), "fallback_model"),
        (lambda: Agent(model=ScriptedModel([]), provider="openai"), "provider"),
        (lambda: Agent("G", model=Model("m", api_key="k"), api_key_command="x").run(), "api_key"),
        (lambda: Agent("G", provider="anthropic").run(), "ANTHROPIC_API_KEY"),
        (lambda: Agent("G", provider="anthropic", api="chat").run(), "--api"),
        (lambda: Agent("G", builtins=["read_fil"]).run(), "builtins.*read_file"),
        (lambda: Agent("G", system=3).run(), "system"),
        (lambda: Agent("G", tools=[3]), "tools"),
        (lambda: Agent("G", on_event="print"), "on_event"),
        (lambda: Agent("G").events(after="3"), "after"),
    ],
)
def test_a_wrong_option_is_named(lab, make, named):
    with pytest.raises(UsageError, match=named):
        make()
    assert not lab.stored()


def test_the_mock_says_what_it_has_no_use_for(lab):
    lab.run("G", mock_delay=0, fallback_model="x", model_settings={"seed": 1})
    assert "--fallback-model has no effect" in lab.said() and "--model-settings" in lab.said()


def test_a_script_may_hold_a_plan_and_says_when_it_runs_out(lab):
    tasks = json.dumps({"tasks": [{"description": "One"}, {"description": "Two"}]})
    model = ScriptedModel([tasks, [("list_files", {}), ("mark_task_complete", {"result": "1"})]])
    outcome = lab.run("G", id="a", model=model)
    assert (outcome.reason, outcome.result) == ("model", "1") and "all 2 of its" in outcome.detail
    assert "Your task: One" in model.requests[1]["messages"][-1]["content"]
    with pytest.raises(UsageError, match="ScriptedModel"):
        lab.resume()
