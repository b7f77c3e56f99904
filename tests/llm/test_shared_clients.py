"""Many agents in one process: what they share, what they keep apart, and what each one holds."""

import asyncio
import json
import os
import ssl
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
from internals import openai_client
from lab import ROOT, until
from scripted import Raw, Say, as_wire, call, done

from agent import Agent, UsageError

# Prints each slow import and each load of certificates, with whether it ran on an event loop.
WATCHED = """
import asyncio, json, ssl, sys
from agent import Agent

def note(what):
    print(json.dumps([what, asyncio._get_running_loop() is not None]))

def hook(event, args):
    slow = ("anyio", "genai_prices", "h11", "httpcore2", "httpx2", "openai")
    if event == "import" and args[0].partition(".")[0] in slow:
        note(args[0])

load = ssl.SSLContext.load_verify_locations
ssl.SSLContext.load_verify_locations = lambda *args: note("certificates") or load(*args)
sys.addaudithook(hook)

async def main():
    agents = [Agent(id=f"a{n}", plan="plan.json", model="gpt-5") for n in range(10)]
    assert all(one.exit_code == 0 for one in await asyncio.gather(*(a.arun() for a in agents)))

asyncio.run(main())
"""


@pytest.fixture(autouse=True)
def one_task(lab):
    lab.plan({"id": "t", "description": "Do it"})


def new_agent(name, **options):
    return Agent(id=name, plan="plan.json", **options)


async def eventually(condition):
    await asyncio.to_thread(until, condition)


async def asleep(agent, server):
    """Start an agent, and return its run once it has been told to wait."""
    before = len(server.requests)
    run = asyncio.create_task(agent.arun())
    await eventually(lambda: len(server.requests) > before)
    return run


async def stop(agents, runs):
    for agent in agents:
        agent.interrupt()
    assert {one.status for one in await asyncio.gather(*runs)} == {"interrupted"}


def connections_to(server):
    peers = (one.raddr for one in psutil.Process().net_connections())
    return sum(bool(peer) and peer.port == server.server_port for peer in peers)


@pytest.mark.slow
def test_slow_set_up_happens_once_and_off_the_loop(server):
    server.rule = done()
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    ran = subprocess.run([sys.executable, "-c", WATCHED], env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    notes = [json.loads(line) for line in ran.stdout.splitlines()]
    assert [what for what, on_a_loop in notes if on_a_loop] == []
    names = [what for what, _ in notes]
    assert names.count("certificates") == 1 and {"httpx2", "openai", "genai_prices"} <= set(names)


@pytest.mark.slow
def test_sleeping_agents_hold_no_thread_and_two_descriptors_each(lab, server, monkeypatch):
    count, process = 60, psutil.Process()
    monkeypatch.setattr(openai_client, "IDLE_SECONDS", 0.2)
    monkeypatch.setenv("STAYER_LEASE_SECONDS", "1")
    together = threading.Barrier(count, timeout=60)  # so each agent has opened a connection
    server.rule = lambda _: (together.wait(), call("wait", seconds=3600))[1]

    def renewed():
        return [path.stat().st_mtime_ns for path in sorted(lab.dir.glob("*/lease"))]

    async def main():
        threads, descriptors = threading.active_count(), process.num_fds()
        agents = [new_agent(f"a{n}") for n in range(count)]
        runs = [asyncio.create_task(agent.arun()) for agent in agents]
        try:
            await eventually(lambda: len(server.requests) == count)
            await eventually(lambda: connections_to(server) == 0)
            await eventually(lambda: process.num_fds() <= descriptors + 2 * count)
            await eventually(lambda: threading.active_count() <= threads + 12)  # shared, and idle
            first = renewed()
            await eventually(lambda: all(map(int.__lt__, first, renewed())))
            assert len(first) == count and not any(run.done() for run in runs)
        finally:
            await stop(agents, runs)

    asyncio.run(main())
    assert not list(lab.dir.glob("*/lease"))


def test_an_agent_goes_on_after_its_idle_connection_was_closed(lab, server, monkeypatch):
    monkeypatch.setattr(openai_client, "IDLE_SECONDS", 0.05)

    def pause():
        until(lambda: connections_to(server) == 0)

    server.will(call("pause"), done())
    assert lab.run_task(pause).status == "completed" and "provider failed" not in lab.said()


@pytest.mark.slow
def test_no_request_waits_for_a_free_connection(lab, server):
    together = threading.Barrier(150, timeout=60)
    server.rule = lambda _: (together.wait(), done())[1]
    lab.plan(*({"description": f"Part {n}", "after": []} for n in range(together.parties)))
    assert lab.run(plan="plan.json", parallel=together.parties).status == "completed"
    assert len(server.requests) == together.parties and connections_to(server) == 0


def test_keys_headers_and_cookies_stay_with_their_agent(server, monkeypatch):
    def with_cookie(seen):
        return Raw(200, as_wire(call("list_files"), seen), {"Set-Cookie": "route=first"})

    server.will(with_cookie, call("wait", seconds=3600), done())

    async def main():
        with monkeypatch.context() as patch:
            patch.setenv("OPENAI_API_KEY", "sk-made-up-first")
            patch.setenv("OPENAI_ORG_ID", "org-first")
            patch.setenv("OPENAI_PROJECT_ID", "project-first")
            patch.setenv("OPENAI_CUSTOM_HEADERS", "X-Mine: first:1\n\nUser-Agent: first")
            run = await asleep(first := new_agent("first"), server)
            await eventually(lambda: len(server.requests) == 2)
        assert (await new_agent("second").arun()).status == "completed"
        await stop([first], [run])

    asyncio.run(main())
    _, first, second = (seen.headers for seen in server.requests)
    assert {name: value for name, value in first.items() if "first" in value} == {
        "authorization": "Bearer sk-made-up-first",
        "openai-organization": "org-first",
        "openai-project": "project-first",
        "x-mine": "first:1",
        "user-agent": "first",
        "cookie": "route=first",
    }
    assert "first" not in str(second) and connections_to(server) == 0


def test_a_later_agent_uses_a_changed_proxy_and_certificates(
    lab, server, servers, monkeypatch, one_certificate
):
    proxy, loaded, load = servers(), [], ssl.SSLContext.load_verify_locations
    monkeypatch.setattr(
        ssl.SSLContext, "load_verify_locations", lambda *args: loaded.append(args[1]) or load(*args)
    )
    server.will(call("wait", seconds=3600), done())
    proxy.will(done())
    other = str(lab.write("other.pem", one_certificate.read_bytes()))

    async def main():
        run = await asleep(first := new_agent("first"), server)
        monkeypatch.setenv("SSL_CERT_FILE", other)
        assert (await new_agent("second").arun()).status == "completed"
        monkeypatch.setenv("http_proxy", proxy.root)
        monkeypatch.setenv("OPENAI_BASE_URL", "http://model.test/v1")
        assert (await new_agent("third").arun()).status == "completed"
        await stop([first], [run])

    asyncio.run(main())
    assert [seen.path for seen in proxy.requests] == ["http://model.test/v1/chat/completions"]
    assert len(server.requests) == 2 and loaded[-1] == other


def test_agents_on_two_loops_at_once_have_their_own_connections(server):
    server.will(call("wait", seconds=3600), done())

    async def main():
        run = await asleep(first := new_agent("first"), server)
        assert (await asyncio.to_thread(new_agent("second").run)).status == "completed"
        await stop([first], [run])

    asyncio.run(main())
    assert connections_to(server) == 0


def test_a_redirect_keeps_cookies_and_gives_no_key_to_another_server(
    lab, server, servers, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "api-key: also-made-up")
    other = servers()
    server.will(
        Raw(307, "", {"Location": "/moved/chat/completions", "Set-Cookie": "route=1; Path=/"}),
        Raw(308, "", {"Location": f"{other.url}/chat/completions"}),
    )
    other.will(done())
    assert lab.run_task().status == "completed"
    moved, [elsewhere] = server.requests[1], other.requests
    assert (moved.headers["cookie"], moved.headers["authorization"]) == (
        "route=1",
        "Bearer sk-made-up",
    )
    assert moved.headers["api-key"] == "also-made-up" and elsewhere.raw == moved.raw
    assert not {"authorization", "api-key"} & elsewhere.headers.keys()


@pytest.mark.parametrize("status", [301, 302])
def test_a_redirect_that_drops_the_request_is_named(lab, server, status):
    server.will(Raw(status, "", {"Location": "/moved/chat/completions?token=private"}))
    outcome = lab.run_task()
    assert outcome.reason == "model"
    assert f"redirects to {server.root}/moved/chat/completions, which" in outcome.detail


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("OPENAI_CUSTOM_HEADERS", "X-Team: Zürich"),
        ("OPENAI_CUSTOM_HEADERS", "not a header"),
        ("OPENAI_ORG_ID", "org-é"),
    ],
)
def test_a_header_that_cannot_be_sent_is_refused(lab, server, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=name):
        lab.run_task()
    assert not server.requests


def test_a_retry_after_beyond_the_calendar_is_passed_over(lab, server):
    date = "Fri, 31 Dec 99999999999999999999 23:59:59 GMT"
    server.will(Raw(429, {}, {"Retry-After": date}), done())
    assert lab.run_task().status == "completed"


@pytest.mark.parametrize("empty", ["event: ping", "data:", "retry: 3000", "id: 7"])
def test_an_event_without_data_does_not_break_a_stream(server, empty):
    whole = json.dumps({"choices": [{"delta": {"content": "Streamed."}, "finish_reason": "stop"}]})
    server.will(Raw(200, f"{empty}\n\ndata: {whole}\n\ndata: [DONE]\n\n"))
    server.rule = Say('{"facts": []}')

    async def main():
        async with Agent().conversation() as conversation:
            return await conversation.reply("Hello?", on_text=lambda _: None)

    assert asyncio.run(main()) == "Streamed."


@pytest.mark.slow
@pytest.mark.parametrize("event", ["[DONE]", '{"error": {"message": "overloaded"}}'])
def test_a_stream_is_read_up_to_its_end_or_an_error(lab, server, event):
    whole = json.dumps({"choices": [{"delta": {"content": "Streamed."}, "finish_reason": "stop"}]})
    events = (whole, event, "not JSON") if event == "[DONE]" else (event, whole)
    server.will(Raw(200, ": keep-alive\n\n" + "".join(f"data: {one}\n\n" for one in events)))
    server.rule = lambda seen: Say('{"facts": []}' if "response_format" in seen.body else "Plain.")
    terminal = lab.terminal("--chat")
    terminal.expect("you>")
    terminal.sendline("Hello?")
    terminal.expect("Streamed." if event == "[DONE]" else "Plain.")
    terminal.close()
    assert server.requests[0].body["stream"]


def test_a_stream_whose_error_cannot_be_read_is_asked_for_again(server):
    server.will(Raw(500, "not compressed", {"Content-Encoding": "gzip"}), Say("Plain."))

    async def main():
        async with Agent().conversation() as conversation:
            return await conversation.reply("Hello?", on_text=lambda _: None)

    assert asyncio.run(main()) == "Plain." and server.requests[0].body["stream"]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_connection_is_probed_while_the_model_thinks(lab, server):
    timers = []

    def answer(_):
        rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines())
        timers.extend(row[5] for row in rows if row[2].endswith(f":{server.server_port:04X}"))
        return done()

    server.will(answer)
    lab.run_task()
    [left] = [int(one[3:], 16) / 100 for one in timers if one.startswith("02")]
    assert left <= 60
