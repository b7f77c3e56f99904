"""Tools from real MCP servers, on both transports."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing

import internals
import pytest
from lab import ROOT, until
from proxy import Proxy
from scripted import call, done
from site_network import SiteProxy

from agent import Agent, UsageError

pytestmark = pytest.mark.slow

SERVER = [sys.executable, str(ROOT / "tests/support/mcp_server.py")]
STDIO = {"command": SERVER[0], "args": SERVER[1:]}


def configure(lab, **entry):
    return lab.write("mcp.json", json.dumps({"mcpServers": {"lab": entry}}))


def weigh(grams):
    def reply(seen):
        [name] = (n for n, tool in seen.tools.items() if tool["description"] == "Weigh a sample.")
        return call(name, grams=grams)

    return reply


@pytest.fixture
def http(lab):
    """Starts the server, again if need be, and gives its entry."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    def start(transport="streamable-http"):
        command = [*SERVER, str(port), transport]
        lab.processes.append(subprocess.Popen(command, stderr=subprocess.DEVNULL))
        until(listens)
        return {"type": "http", "url": f"http://127.0.0.1:{port}/mcp"}

    return start


def test_a_tool_needs_approval_and_a_dead_server_is_started_again(lab, server):
    def kill_it_between_calls(seen):
        os.kill(int(seen.last), signal.SIGKILL)
        return weigh(-1)(seen)

    lab.write(".env", "TOKEN_OF_LAB=made-up-lab-token")
    own = {"env": {"LAB_TOKEN": "${TOKEN_OF_LAB}"}, "autoApprove": ["weigh_sample", "die_once"]}
    mcp = configure(lab, **STDIO, **own)
    server.will(weigh(3), call("lab__die_once"), call("lab__weigh_sample"), kill_it_between_calls)
    server.will(call("write_file", path="mcp.json", content="{}"), done())
    assert lab.run_task(mcp=mcp).reason == "approval"  # its hint is not trusted
    Agent(resume="a").approve()
    assert lab.resume(yes=True).exit_code == 0
    weighed, died, _, refused, rewritten = server.requests[-1].results
    assert weighed == "3 g, for [redacted]" and "too light" in refused and "read-only" in rewritten
    assert died.startswith("outcome unknown") and lab.ledger() == ["called"]


def test_a_repeatable_tool_runs_again_announced(lab, server):
    mcp = configure(lab, **STDIO, autoApprove=True, repeatable=["die_once"])
    server.will(call("lab__die_once"), done())
    ran = lab.cli(*lab.one_task(), "--mcp", mcp, "--without", "lab__weigh_sample")
    assert ran.code == 0 and "running it again" in ran.err
    assert server.requests[-1].last == "survived"
    assert "lab__weigh_sample" not in server.requests[-1].tools


def test_over_http_with_trusted_hints(lab, server, http):
    mcp = configure(lab, **http(), trustHints=True, autoApprove=["die_once"])
    server.will(weigh(1), call("lab__die_once"), weigh(2), lambda seen: http() and weigh(3)(seen))
    server.will(call("lab__weigh_sample"))
    assert lab.run_task(mcp=mcp).reason == "approval"
    first, died, down, back = server.requests[-1].results
    assert first.startswith("1 g") and back.startswith("3 g")
    assert died.startswith("outcome unknown") and "will not start" in down


@pytest.mark.parametrize("kind", [{"type": "sse"}, {}])
def test_over_the_older_transport(lab, server, http, kind):
    url = http("sse")["url"].replace("/mcp", "/sse")
    server.will(
        weigh(1), call("lab__die_once"), lambda seen: http("sse") and weigh(2)(seen), done()
    )
    assert lab.run_task(mcp=configure(lab, url=url, trust=True, **kind)).exit_code == 0
    first, died, back = server.requests[-1].results
    assert first.startswith("1 g") and died.startswith("outcome unknown") and back.startswith("2 g")


@pytest.mark.parametrize("handshake", ["auto", "sse"])
@pytest.mark.parametrize(("what", "said"), [("person", "Elicitation"), ("model", "Sampling")])
def test_a_server_that_asks_for_input_is_refused(lab, server, http, handshake, what, said):
    where = STDIO if handshake == "auto" else {"url": http("sse")["url"].replace("/mcp", "/sse")}
    server.will(call(f"lab__ask_a_{what}"), done())
    assert lab.run_task(mcp=configure(lab, **where, trust=True)).exit_code == 0
    assert said.lower() in server.requests[-1].last.lower()
    assert server.requests[-1].last.startswith("Error")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"mcpServers": {\n"a": }}', "line 2"),
        ({"server": {}}, '"mcpServers"'),
        ({"mcpServers": {"a": {}}}, '"command" or a "url"'),
        ({"mcpServers": {"a": {"type": "ws", "url": "http://127.0.0.1/"}}}, "type"),
        ({"mcpServers": {"a": {"command": "${UNSET_NAME}"}}}, "UNSET_NAME} is not set"),
        ({"mcpServers": {"a": {"command": "./absent"}}}, "No such file"),
        ({"mcpServers": {"a": {"command": "sh", "args": ["-c", "echo No key >&2"]}}}, "No key"),
    ],
)
def test_a_bad_file_or_server_is_refused_with_the_cause(lab, server, content, cause):
    lab.write("mcp.json", content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(UsageError, match=cause):
        lab.run_task(mcp="mcp.json")
    assert not lab.dir.exists()


def test_a_server_that_is_busy_with_one_task_is_not_restarted_for_another(lab, server, monkeypatch):
    def rule(seen):
        if seen.results:
            return done(seen.results[0])
        time.sleep(0.5 * (seen.task == "second"))
        return call("lab__hog", seconds=2 * (seen.task == "first"))

    monkeypatch.setattr(internals.mcp_client, "PROBE_SECONDS", 0.5)
    server.rule = rule
    plan = lab.plan(
        *({"id": name, "description": name, "after": []} for name in ("first", "second"))
    )
    outcome = lab.run(plan=plan, mcp=configure(lab, **STDIO, autoApprove=True), parallel=2)
    [pid] = {task["result"] for task in outcome.tasks}
    assert pid.isdigit()


@pytest.fixture
def gateway(lab, http):
    """A proxy before the server, named in mcp.json."""
    port = int(http()["url"].removesuffix("/mcp").rpartition(":")[2])
    with closing(Proxy(port)) as proxy:
        configure(lab, url=f"{proxy.url}/mcp", autoApprove=True, repeatable=["weigh_sample"])
        yield proxy


def arguments_of(exchange):
    return json.loads(exchange.request or "{}").get("params", {}).get("arguments", {})


def answer(exchange, status, body="<h1>Error</h1>", kind="text/html"):
    exchange.status, exchange.headers, exchange.body = status, {"content-type": kind}, body.encode()


def test_a_call_whose_answer_a_proxy_loses_has_an_unknown_outcome(lab, server, gateway):
    error = {"jsonrpc": "2.0", "id": None, "error": {"code": -32603, "message": "It broke"}}
    in_doubt = [(status,) for status in (408, 499, 500, 502, 503, 504, 524, 200, 202)]
    in_doubt += [
        (504, json.dumps(error), "application/json"),
        (500, '{"message": "Internal server error"}', "application/json"),
        (200, '{"jsonrpc": "2.0", "resu', "application/json"),
        (200, "data: {\n\n", "text/event-stream"),
        (200, f"data: {'x' * 2_000_000}\n\n", "text/event-stream"),
        (200, "", "text/event-stream"),
    ]
    refused = [(500, json.dumps(error), "application/json"), (403,), (429,)]
    answers = in_doubt + refused

    def rewrite(exchange):
        if code := arguments_of(exchange).get("code"):
            answer(exchange, *answers[int(code)])

    gateway.rewrite = rewrite
    server.will(*(call("lab__look_up", code=str(n)) for n in range(len(answers))))
    server.will(weigh(-1), done())
    assert lab.run_task(mcp="mcp.json").exit_code == 0
    results = server.requests[-1].results
    unknown = [result.startswith("outcome unknown") for result in results]
    assert unknown == [True] * len(in_doubt) + [False] * (len(refused) + 1)
    assert "It broke" in results[len(in_doubt)] and "too light" in results[-1]
    assert lab.ledger() == list(map(str, range(len(answers)))) and "HTTP 504" in lab.said()


def test_a_gateway_error_puts_only_its_own_call_in_doubt(lab, server, gateway):
    all_sent, lost = threading.Barrier(3, timeout=60), threading.Event()

    def rewrite(exchange):
        if arguments := arguments_of(exchange):
            all_sent.wait()
            answer(exchange, 504) if arguments == {"code": "1"} else lost.wait(60)

    def rule(seen):
        if seen.results:
            lost.set()
            return done(seen.results[0])
        return weigh(-1)(seen) if seen.task == "3" else call("lab__look_up", code=seen.task)

    gateway.rewrite, server.rule = rewrite, rule
    plan = lab.plan(*({"id": name, "description": name, "after": []} for name in "123"))
    first, second, third = lab.run(plan=plan, mcp="mcp.json", parallel=3).tasks
    assert first["result"].startswith("outcome unknown") and second["result"] == "found 2"
    assert "too light" in third["result"]


def test_a_repeatable_call_that_always_times_out_is_held(lab, server, gateway):
    gateway.rewrite = lambda exchange: b"tools/call" in exchange.request and answer(exchange, 504)
    server.will(call("lab__weigh_sample"))
    assert lab.run_task(mcp="mcp.json").reason == "approval"
    assert sum(b"tools/call" in exchange.request for exchange in gateway.exchanges) == 3


def test_a_server_over_http_follows_the_proxy_settings(lab, server, http):
    url = http()["url"]
    with closing(SiteProxy()) as proxy:
        proxy.answer = b"HTTP/1.1 502 No\r\nContent-Length: 0\r\n\r\n"
        for scheme in ("http", "socks5"):
            lab.write(".env", f"ALL_PROXY={scheme}://{proxy.address}")
            with pytest.raises(UsageError, match=rf"proxy {scheme}://{proxy.address} \(ALL_PROXY"):
                lab.run_task(
                    trust=True, mcp=configure(lab, url=url.replace("127.0.0.1", "lab.site.test"))
                )
        server.will(done())
        assert lab.run_task(mcp=configure(lab, url=url)).status == "completed"
