"""What a call costs at each provider, and which limit holds by default."""

import itertools
import socket
from dataclasses import replace

import httpx2
import pytest
from genai_prices import Usage, calc_price
from scripted import Raw, Say, as_wire, done

from agent import UsageError

OPENROUTER = "https://openrouter.ai/api/v1"


@pytest.fixture
def hosted(server, monkeypatch):
    """Names a provider's URL. Requests go to the scripted server, and no name can be resolved."""
    send, resolve = httpx2.AsyncHTTPTransport.handle_async_request, socket.getaddrinfo

    async def to_loopback(transport, request):
        request.url = request.url.copy_with(
            scheme="http", host="127.0.0.1", port=server.server_port
        )
        return await send(transport, request)

    def only_loopback(host, *args, **options):
        assert host in ("127.0.0.1", b"127.0.0.1")
        return resolve(host, *args, **options)

    monkeypatch.setattr(httpx2.AsyncHTTPTransport, "handle_async_request", to_loopback)
    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up")
    return lambda url: monkeypatch.setenv("OPENAI_BASE_URL", url)


def spending(tokens, **usage):
    numbers = itertools.count()
    return lambda _: Say(calls=[("mark", {"text": next(numbers)})], tokens=tokens, usage=usage)


@pytest.mark.parametrize(
    ("url", "model"),
    [
        ("https://api.anthropic.com/v1", "claude-opus-4-1"),
        ("https://api.x.ai/v1", "grok-4"),
        ("https://generativelanguage.googleapis.com/v1beta/openai", "models/gemini-2.5-pro"),
        ("https://api.mistral.ai/v1", "mistral-large-latest"),
        ("https://api.groq.com/openai/v1", "llama-3.3-70b-versatile"),
        ("https://api.deepseek.com", "deepseek-chat"),
        (OPENROUTER, "openai/gpt-5:nitro"),
        ("https://eu.api.openai.com/v1", "gpt-4o"),
        ("http://gateway.test/v1", "claude-opus-4-1"),
        ("http://gateway.test/v1", "openai/gpt-5"),
        ("http://gateway.test/v1", "anthropic/claude-opus-4-1"),
        ("http://gateway.test/v1", "anthropic/claude-opus-4.1:nitro"),
        ("http://gateway.test/v1", "models/gemini-2.5-pro"),
        ("http://gateway.test/v1", "xai/grok-4"),
        ("http://gateway.test/v1", "azure/eu/gpt-4o"),
        ("http://gateway.test/v1", "bedrock/us.anthropic.claude-opus-4-1-20250805-v1:0"),
    ],
)
def test_the_default_is_25_dollars_wherever_a_price_is_listed(lab, server, hosted, url, model):
    hosted(url)
    server.rule = spending((0, 100_000_000))
    assert "the limit is $25.00" in lab.run_task(model=model).detail


@pytest.mark.parametrize("model", ["gpt-oss-120b", "deepseek-chat", "mistral-large-latest"])
def test_open_weights_on_ones_own_server_have_no_price(lab, server, model):
    server.rule = spending((0, 100_000_000))
    assert "--max-tokens" in lab.run_task(model=model).detail


def test_a_free_variant_is_not_charged_its_makers_price(lab, server, hosted):
    hosted(OPENROUTER)
    server.rule = spending((0, 100_000_000), cost=0)
    lab.run_task(model="anthropic/claude-opus-4-1:free", max_steps=1)
    assert not lab.state()["usage"].get("cost")


def test_a_price_that_falls_at_night_is_counted_at_its_highest(lab, server, hosted):
    hosted("https://api.deepseek.com")
    server.rule = spending((1_000_000, 0))
    lab.run_task(model="deepseek-chat-v3-0324", max_steps=1)  # retired, so its prices stay
    assert lab.state()["usage"]["cost"] == pytest.approx(0.27)


@pytest.mark.parametrize(
    "model", ["openai/gpt-5", "openai/gpt-5:nitro", "openrouter/auto", "a/new"]
)
def test_openrouter_is_held_to_the_cost_that_it_reports(lab, server, hosted, model):
    hosted(OPENROUTER)
    server.rule = spending((30_000_000, 10), cost=10)
    server.account = Say("So far, so good.", usage={"cost": 1})
    assert "limit of $25.00" in lab.run_task(model=model).detail
    assert lab.state()["usage"]["cost"] == 11
    assert "$21.00 used, and the limit is $15.00" in lab.resume(max_cost=15).detail


def test_a_cost_reported_through_a_gateway_counts_too(lab, server, api):
    upstream = {"upstream_inference_cost": 19}
    server.will(spending((10_000_000, 9), cost=1, cost_details=upstream))
    server.rule = spending((10_000_000, 9), cost=1, cost_details=upstream, is_byok=True)
    assert "limit of $25.00" in lab.run_task(api=api).detail
    assert lab.state()["usage"]["cost"] == 21
    assert "$41.00 used" in lab.resume(max_cost=30).detail


@pytest.mark.parametrize("cost", [0, -1, "NaN", {"total_cost": 1}, None])
@pytest.mark.parametrize("options", [{}, {"max_cost": 5}])
def test_tokens_are_limited_while_no_cost_is_reported(lab, server, hosted, cost, options):
    hosted(OPENROUTER)
    server.rule = spending((30_000_000, 10), cost=cost)
    assert "--max-tokens" in lab.run_task(model="a/new:free", **options).detail


def test_max_cost_is_refused_for_an_unlisted_model_elsewhere(lab, hosted):
    hosted("https://api.x.ai/v1")
    with pytest.raises(UsageError, match="--price"):
        lab.run_task(model="unheard-of", max_cost=1)


CACHED = {"cached_tokens": 80_000, "cache_write_tokens": 10_000}


@pytest.mark.parametrize(
    ("options", "usage", "cost"),
    [
        ({"model": "gpt-6-luna"}, {"details": CACHED}, 0.01 + 0.008 + 0.0125),
        ({"model": "gpt-6-luna"}, {"details": None}, 0.1),
        ({"model": "gpt-6-luna"}, {"details": {"cached_tokens": 9_000_000}}, 0.01),
        ({"model": "gpt-4o"}, {"details": CACHED}, 0.25 + 1 + 0.25),  # no rate for writes
        ({"price": "2,0"}, {"details": CACHED, "cost": 7}, 2),
    ],
)
def test_cached_input_has_its_own_rates(lab, server, api, options, usage, cost):
    server.will(spending((100_000, 0), **usage), Say(calls=done().calls, tokens=(0, 0)))
    assert lab.run_task(api=api, **options).exit_code == 0
    assert lab.state()["usage"]["cost"] * 10 == pytest.approx(cost)  # for a million tokens


def test_counts_under_the_other_formats_names_are_ignored(lab, server, api):
    """Gateways such as new-api send both sets of names, with zeros in the set that is unused."""
    names = ("input", "output") if api == "chat" else ("prompt", "completion")
    unused = {f"{name}_tokens": 0 for name in names} | {f"{names[0]}_tokens_details": None}
    server.rule = spending((100_000, 7), details=CACHED, **unused)
    lab.run_task(api=api, model="gpt-4o", max_steps=1)
    usage = lab.state()["usage"]
    assert (usage["input_tokens"], usage["output_tokens"]) == (100_000, 7)
    assert usage["cost"] == pytest.approx(0.15, abs=0.001)


def test_a_reported_cost_of_zero_does_not_lift_the_limit_of_a_priced_model(lab, server):
    server.will(*[spending((0, 2_000_000), cost=0)] * 3, done())
    assert "limit of $25.00" in lab.run_task(model="gpt-4o").detail
    assert lab.state()["usage"]["cost"] == pytest.approx(20, abs=0.01)


@pytest.mark.parametrize(("total", "cost"), [(11_020, 0.06212), (1020, 0.00212), (0, 0.00212)])
def test_reasoning_that_only_the_total_has_is_charged(lab, server, total, cost):
    server.will(replace(done(), tokens=(1000, 20), usage={"total_tokens": total}))
    lab.run_task(price=(2, 6))
    assert lab.state()["usage"]["cost"] == pytest.approx(cost)


def test_the_cost_that_xai_reports_counts(lab, server):
    server.will(replace(done(), usage={"cost_in_usd_ticks": 250_000_000}))
    lab.run_task(model="grok-4")
    assert lab.state()["usage"]["cost"] == pytest.approx(0.025)


@pytest.mark.parametrize(
    ("tokens", "asked", "billed"),
    [
        (10_000, "priority", "priority"),
        (10_000, "priority", "default"),
        (10_000, "priority", None),
        (300_000, "auto", "default"),
    ],
)
def test_the_billed_tier_and_a_long_prompt_have_their_rates(
    lab, server, api, tokens, asked, billed
):
    say = replace(done(), tokens=(tokens, 1000))
    server.will(lambda seen: Raw(200, as_wire(say, seen) | {"service_tier": billed}))
    lab.run_task(model="gpt-6.2-sol", api=api, model_settings={"service_tier": asked})
    usage, tier = Usage(input_tokens=tokens, output_tokens=1000), {"service_tier": billed or asked}
    listed = float(calc_price(usage, "gpt-6.2-sol", price_context=tier).total_price)
    assert lab.state()["usage"]["cost"] == pytest.approx(listed)
    price = lab.state()["connection"]["price"]
    is_usual = listed == pytest.approx((tokens * price[0] + 1000 * price[1]) / 1e6)
    assert is_usual == ((tokens, billed) == (10_000, "default"))


def test_a_tier_counts_behind_a_gateways_prefix(lab, server):
    say = replace(done(), tokens=(100_000, 1000))
    server.will(lambda seen: Raw(200, as_wire(say, seen) | {"service_tier": "priority"}))
    lab.run_task(model="openai/gpt-5")
    assert lab.state()["usage"]["cost"] == pytest.approx(0.27)
