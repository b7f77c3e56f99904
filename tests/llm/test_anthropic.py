"""--provider anthropic, through the real SDK, against a strict stand-in."""

import asyncio
import json
from contextlib import closing
from dataclasses import replace

import pytest
from messages_api import MessagesServer, api_error, as_stream
from PIL import Image
from scripted import Say, call, done, plan

from agent import Agent, Model

KEY = "sk-ant-api03-a-key-for-tests"


@pytest.fixture
def claude(lab, servers, monkeypatch):
    with closing(MessagesServer()) as server:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.root)
        monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
        yield server
        assert not server.refusals


def run(lab, **options):
    return lab.run_task(provider="anthropic", **options)


def thinking(say, thought="Let me see."):
    return replace(say, reasoning=thought)


def blocks(seen, kind):
    return [one for message in seen.items for one in message["content"] if one["type"] == kind]


def test_its_key_alone_chooses_nothing_and_commands_keep_it(lab, claude):
    lab.plan({"run": 'test -n "$ANTHROPIC_API_KEY"'})
    assert lab.run(plan="plan.json").exit_code == 0
    assert lab.run("Look", id="a", mock_delay=0).exit_code == 0
    assert lab.state()["connection"]["provider"] == "mock" and not claude.requests


@pytest.mark.slow
def test_a_goal_from_the_command_line_with_caching_and_its_price(lab, claude):
    cached = {"cache_read_input_tokens": 9000, "cache_creation_input_tokens": 900}
    command = call("run_command", command='echo "key: ${ANTHROPIC_API_KEY:-none}"')
    claude.will(plan("T"), command + call("nonsense"), replace(done("Seen"), usage=cached))
    flags = ("--provider", "anthropic", "--model", "claude-haiku-4-5", "--yes", "--json")
    assert lab.cli("--goal", "G", "--id", "a", "--review", "0", *flags).json["answer"] == "Seen"
    planning, _, last = claude.requests
    assert planning.body["output_config"]["format"]["type"] == "json_schema"
    assert KEY in json.dumps(last.headers) and not any(
        KEY.encode() in d for d in lab.stored().values()
    )
    assert (
        last.body["system"][0]["cache_control"] and last.items[-1]["content"][-1]["cache_control"]
    )
    ran, unknown = blocks(last, "tool_result")
    assert "key: none" in ran["content"] and unknown["is_error"] and "is_error" not in ran
    usage = lab.state()["usage"]
    assert usage["input_tokens"] == 300 + 9900
    assert usage["cost"] == pytest.approx((300 + 9000 * 0.1 + 900 * 1.25 + 30 * 5) / 1e6)


@pytest.mark.parametrize("budget", [2000, 30_000], ids=["plain", "so long that it is streamed"])
def test_thinking_goes_back_unchanged_also_after_a_restart(lab, claude, budget):
    first = thinking(Say("First.") + call("mark", text="A") + call("mark", text="B"), " Hmm…\n")
    claude.will(first, thinking(call("mark", text="C")), done())
    settings = {"thinking": {"type": "enabled", "budget_tokens": budget}}
    assert run(lab, model_settings=settings, max_steps=3).answer == "It is half done."
    assert lab.resume(max_steps=4).exit_code == 0
    assert len(claude.requests) == 4 and bool(claude.requests[0].body.get("stream")) == (
        budget > 2000
    )
    sent_back = claude.requests[-1].items[1]["content"]
    assert [one["type"] for one in sent_back[:3]] == ["thinking", "redacted_thinking", "text"]
    assert [one["id"] for one in sent_back[3:]] == ["toolu_1_0", "toolu_1_1"]
    assert len(blocks(claude.requests[-1], "thinking")) == 2


def test_thinking_from_before_a_change_of_the_prompt_is_left_out(lab, claude):
    claude.will(thinking(call("mark", text="A")), thinking(call("mark", text="B"), "Anew"), done())
    run(lab, max_steps=1)
    assert lab.resume(max_steps=5, system="Be brief.").exit_code == 0
    assert "refuses the stored reasoning" in lab.said() and lab.ledger() == ["A", "B"]
    assert [one["thinking"] for one in blocks(claude.requests[-1], "thinking")] == ["Anew"]


def test_an_image(lab, claude):
    Image.new("RGB", (4, 4)).save("dot.png")
    claude.will(call("view_image", path="dot.png"), done())
    assert run(lab).exit_code == 0
    [image] = blocks(claude.requests[-1], "image")
    assert image["source"]["media_type"] == "image/png"


def test_a_call_that_the_length_limit_cut_off_does_not_run(lab, claude):
    claude.will(replace(thinking(call("mark", text="half of it")), cut_off=True), done())
    assert run(lab).exit_code == 0 and not lab.ledger()
    assert "cut off at the length limit" in claude.requests[-1].text


@pytest.mark.parametrize(
    ("failure", "reason"),
    [
        (api_error(401, "authentication_error", "invalid x-api-key"), "login"),
        (api_error(403, "permission_error", "Not for this key"), "login"),
        (api_error(402, "billing_error", "There is an issue with your payment"), "credit"),
        (api_error(400, "invalid_request_error", "Your credit balance is too low"), "credit"),
        (api_error(404, "not_found_error", "model: claude-0"), "model"),
        (api_error(400, "invalid_request_error", "temperature: not permitted"), "model"),
        (api_error(400, "invalid_request_error", "prompt is too long: 9 tokens > 2"), "model"),
        (api_error(413, "request_too_large", "Request exceeds the maximum size"), "model"),
        (api_error(429, "rate_limit_error", "Slow down", **{"retry-after": "90"}), "provider"),
        (api_error(500, "api_error", "Internal server error"), "provider"),
        (api_error(529, "overloaded_error", "Overloaded"), "provider"),
        (Say(filtered=True), "stuck"),
    ],
)
def test_each_error_is_a_named_stop(lab, claude, clock, monkeypatch, failure, reason):
    monkeypatch.setenv("STAYER_RETRY_SECONDS", "5")
    claude.rule = failure
    assert run(lab).reason == reason
    assert len(claude.requests) == 1 or reason in ("provider", "stuck") or "too" in str(failure)


def test_a_server_that_is_not_there(lab, claude, clock):
    claude.close()
    assert run(lab).reason == "provider"


@pytest.mark.parametrize("events", [[], [api_error(529, "overloaded_error", "Overloaded").body]])
def test_a_stream_that_fails_is_retried(lab, claude, clock, events):
    claude.will(as_stream(events), done())
    assert run(lab, model_settings={"max_tokens": 64_000}).exit_code == 0


def test_a_streamed_chat_with_a_tool_and_its_own_key(lab, claude, monkeypatch):
    def add(a: int, b: int):
        return a + b

    async def pieces():
        model = Model("m", provider="anthropic", base_url=f"{claude.root}/v1", api_key="own-key-1")
        return [piece async for piece in Agent(model=model, tools=[add]).chat_stream("2 and 3?")]

    monkeypatch.setenv(
        "ANTHROPIC_CUSTOM_HEADERS", "anthropic-workspace-id: other\nauthorization: no"
    )
    claude.will(thinking(call("add", a=2, b=3)), Say("It is 5."))
    assert asyncio.run(pieces()) == ["It", " is", " 5."]
    last = claude.requests[-1]
    assert blocks(last, "thinking") and blocks(last, "tool_result")[0]["content"] == "5"
    assert "own-key-1" in str(last.headers) and "anthropic-workspace-id" not in last.headers


def test_fast_mode_has_its_price(lab, claude):
    costs = []
    for speed in ("standard", "fast"):
        claude.will(replace(done(), usage={"speed": speed}))
        lab.one_task()
        lab.run(id=speed, plan="plan.json", provider="anthropic", model="claude-opus-4-8")
        costs.append(Agent(resume=speed).show()["usage"]["cost"])
    assert costs[1] == pytest.approx(2 * costs[0])
