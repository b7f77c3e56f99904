"""Which model is chosen, what goes on the wire, and what happens when it does not answer."""

import json
import socket

import pytest
from internals import config_file, ollama_url
from scripted import Raw, Say, Stall, call, done, error

from agent import Agent, UsageError

OPENAI_KEY, FIRST_KEY = "sk-made-up-openai", "made-up-first-token"


def started(lab):
    return next(event for event in lab.events if event.type == "run_started")


def banner_only(lab, **options):
    """What a run would connect to, stopped before it does."""
    agent = Agent("G", on_event=lab.events.append, **options)
    agent.interrupt()
    agent.run()
    return started(lab).connection


def test_defaults_of_the_hosted_services(lab, monkeypatch):
    monkeypatch.setenv("FIRST_API_KEY", FIRST_KEY)
    first = banner_only(lab)
    assert (first.api, first.model) == ("chat", "openai/gpt-oss-120b")
    assert first.base_url.endswith("/resource_server/sophia/vllm/v1")
    lab.events.clear()
    monkeypatch.setenv("OPENAI_API_KEY", OPENAI_KEY)
    openai = banner_only(lab)
    assert (openai.provider, openai.api, openai.model) == ("openai", "responses", "gpt-6-luna")
    assert started(lab).why == "OPENAI_API_KEY is set"


@pytest.mark.parametrize(
    ("provider", "sent"), [("openai", OPENAI_KEY), ("first", FIRST_KEY), ("ollama", "none")]
)
def test_a_key_goes_to_its_own_provider_alone(lab, server, monkeypatch, provider, sent):
    settings = {
        "OPENAI_API_KEY": OPENAI_KEY,
        "OPENAI_ADMIN_KEY": "sk-made-up-admin",
        "OPENAI_ORG_ID": "org-openai",
        "OPENAI_PROJECT_ID": "project-openai",
        "OPENAI_CUSTOM_HEADERS": "X-Mine: for-openai",
        "FIRST_API_KEY": FIRST_KEY,
        "FIRST_API_BASE": server.url,
        "OLLAMA_MODEL": "small",
        "OLLAMA_HOST": server.root.removeprefix("http://"),
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    server.will(done())
    assert lab.run_task(provider=provider).status == "completed"
    [seen] = server.requests
    assert (seen.path, seen.headers["authorization"]) == ("/v1/chat/completions", f"Bearer {sent}")
    assert ("openai" in str(seen.headers).lower()) == (provider == "openai")


def test_an_agent_keeps_its_provider_and_never_falls_back_to_mock(lab, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", OPENAI_KEY)
    server.will(call("mark", text="A"))
    lab.run_task(max_steps=1)
    before = lab.stored()
    monkeypatch.delenv("OPENAI_BASE_URL")  # the key now belongs to OpenAI itself
    with pytest.raises(UsageError, match="OPENAI_API_KEY and OPENAI_BASE_URL"):
        lab.resume()
    monkeypatch.delenv("OPENAI_API_KEY")
    monkeypatch.setenv("OLLAMA_MODEL", "other")
    ran = lab.cli("--resume")
    assert ran.code == 2 and "OPENAI_API_KEY" in ran.err
    assert lab.stored() == before


def test_an_agent_started_on_mock_says_how_to_switch(lab, server):
    lab.run("G", id="a", provider="mock", mock_delay=0, max_steps=1)
    assert "--provider" in lab.cli("--resume", "--max-steps", "2").err.splitlines()[-1]
    assert server.requests == []
    server.rule = done()
    assert lab.resume(provider="openai", max_steps=99, review=0).status == "completed"
    assert "Changed provider: mock -> openai" in lab.said()


def test_mock_refuses_a_plan_with_tasks_for_a_model(lab):
    with pytest.raises(UsageError, match="needs a language model"):
        lab.run(plan=lab.plan({"run": "touch ran"}, "Think hard"))
    assert not lab.dir.exists() and not (lab.root / "ran").exists()


def test_settings_come_from_flags_environment_and_two_env_files(lab, monkeypatch):
    config_file().parent.mkdir(parents=True)
    config_file().write_text("OLLAMA_MODEL=config\n")
    assert banner_only(lab).model == "config"
    for source, arrange in {
        "local": lambda: lab.write(
            ".env", b'\xef\xbb\xbfexport OLLAMA_MODEL = "local" # mine\r\nOPENAI_API_KEY=\r\n'
        ),
        "environment": lambda: monkeypatch.setenv("OLLAMA_MODEL", "environment"),
    }.items():
        arrange()
        lab.events.clear()
        assert banner_only(lab).model == source
    lab.events.clear()
    assert banner_only(lab, model="flag").model == "flag"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("OLLAMA_MODEL=m".encode("utf-16"), "not UTF-8"),
        (b'A=1\n\nOPENAI_API_KEY="unclosed\n', "line 3"),
        (b"OPENAI_API_KEY: sk-made-up", "line 1"),
        ("OPENAI_API_KEY=“sk-made-up”".encode(), "OPENAI_API_KEY"),
        (b"OPENAI_BASE_URL=localhost:8000", "http://"),
    ],
)
def test_a_bad_env_file_is_named(lab, content, cause):
    lab.write(".env", content)
    with pytest.raises(UsageError, match=cause):
        banner_only(lab, trust=True)


@pytest.mark.parametrize(
    ("host", "url"),
    [
        ("box", "http://box:11434/v1"),
        ("http://box", "http://box:80/v1"),
        ("https://box/llm/", "https://box:443/llm/v1"),
        (":9", "http://127.0.0.1:9/v1"),
        ("0.0.0.0", "http://127.0.0.1:11434/v1"),
        ("[::]:9", "http://[::1]:9/v1"),
        ("::1", "http://[::1]:11434/v1"),
        ("http://box:9/v1", "http://box:9/v1"),
    ],
)
def test_ollama_host_is_read_as_ollama_reads_it(host, url):
    assert ollama_url(host) == url


def test_reasoning_goes_back_only_to_the_model_that_made_it(lab, server, servers, api, monkeypatch):
    server.reasoning = "required"
    server.will(*(Say(reasoning=f"thought {n}") + call("mark", text=n) for n in "AB"))
    lab.run_task(api=api, max_steps=1)
    lab.resume(max_steps=2)
    assert "thought A" in server.requests[1].text
    assert server.requests[1].body.get("store") is (False if api == "responses" else None)

    other = servers()
    other.reasoning = "rejected"
    other.will(done())
    monkeypatch.setenv("OPENAI_BASE_URL", other.url)
    assert lab.resume(max_steps=3).status == "completed"
    assert other.requests[0].results == ["marked A", "marked B"]


def schema_call(name, **arguments):
    return Say(json.dumps({"call": {"name": name, "arguments": arguments}}))


@pytest.mark.parametrize(
    "first",
    [
        error(400, "registry.ollama.ai/library/small does not support tools"),
        error(
            500,
            "API request failed with status code: 400 "
            '"auto" tool choice requires --enable-auto-tool-choice',
        ),
        Say('{"name": "mark", "arguments": {"text": "X"}}\nResult: marked X. Task complete.'),
    ],
)
def test_a_model_without_native_calls_gets_a_schema(lab, server, first):
    server.will(first, schema_call("mark", text="A"), schema_call("mark_task_complete", result="r"))
    assert lab.run_task().result == "r"
    assert lab.ledger() == ["A"]
    last = server.requests[-1]
    assert "tools" not in last.body and "- mark(text): Append to the ledger." in last.system
    assert "marked A" in last.last
    assert "anyOf" in last.body["response_format"]["json_schema"]["schema"]["properties"]["call"]


@pytest.mark.parametrize(
    "refusal", [(400, "response_format is not supported"), (500, "invalid JSON schema in format")]
)
def test_a_server_without_schemas_is_asked_in_words(lab, server, refusal):
    server.will(error(*refusal), Say('{"tasks": ["T"]}'), done())
    assert lab.run("G", review=0).status == "completed"
    assert "response_format" not in server.requests[1].body


def test_a_refused_schema_in_the_users_settings_pauses_the_run(lab, server, clock):
    server.rule = error(400, "json_schema is not supported")
    outcome = lab.run_task(model_settings={"output_config": {"format": {"type": "json_schema"}}})
    assert outcome.reason == "model" and len(server.requests) == 1


def test_newer_openai_models_take_tools_in_chat_only_without_reasoning(lab, server):
    server.will(done())
    lab.run_task(model="gpt-6-luna")
    assert "To keep it on, give --api responses" in lab.said()
    assert server.requests[0].body["reasoning_effort"] == "none"


def test_outages_and_bad_200s_are_waited_out(lab, server, clock, api, monkeypatch):
    monkeypatch.setenv("STAYER_REQUEST_SECONDS", "0.5")
    bad = [
        Raw(200, "<html>"),
        Raw(200, {"error": {"message": "x"}}),
        Raw(200, {"choices": []}),
        Raw(200, ""),
    ]
    server.will(error(429, "slow down", Retry_After=120), error(503, "loading"), *bad)
    server.will(Stall(), Stall(drip=True))
    server.rule = done()
    assert lab.run_task(api=api).status == "completed"
    assert clock.slept[0] == 120 and len(clock.slept) >= 8
    assert "Trying again in 120.0 s" in lab.said()


def test_a_long_outage_pauses_with_75_and_fails_nothing(lab, server, clock):
    server.rule = error(503, "maintenance")
    outcome = lab.run_task()
    assert (outcome.exit_code, outcome.tasks[0]["status"]) == (75, "in_progress")
    assert 3600 < sum(clock.slept) < 5000
    server.rule = done()
    assert lab.resume().status == "completed"


def test_a_server_that_has_never_answered_is_not_waited_for(lab, clock, monkeypatch):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{reserved.getsockname()[1]}/v1")
        assert lab.run("G").exit_code == 75
    assert sum(clock.slept) < 10


@pytest.mark.parametrize(
    ("reply", "reason"),
    [(error(429, "No credit.", "insufficient_quota"), "credit"), (error(401, "Expired."), "login")],
)
def test_no_credit_or_a_refused_key_pauses_at_once(lab, server, reply, reason):
    server.will(reply)
    outcome = lab.run_task()
    assert (outcome.exit_code, outcome.reason, len(server.requests)) == (3, reason, 1)
