"""An MCP server's refusals, outages and unusual answers keep their meaning."""

import json
import queue
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from catalogue import ANY, WHOLE, fields
from scripted import call, done

from agent import Agent, UsageError, Worker

DOSE = {"name": "dose", "inputSchema": ANY}
ABOUT = {"capabilities": {"tools": {}}, "serverInfo": {"name": "lab", "version": "1"}}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def send(self, status, body="", kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(body.encode())

    def do_GET(self):
        if self.path != "/sse":
            return self.send(405)
        self.server.stream = stream = queue.Queue()
        self.send(200, "event: endpoint\ndata: /messages\n\n", "text/event-stream")
        while message := stream.get():
            self.wfile.write(f"event: message\ndata: {message}\n\n".encode())

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if (status := self.server.refusal(asked["method"])) is not None:
            return status and self.send(status)  # 0 drops the connection
        if "id" not in asked:
            return self.send(202)
        answer = self.server.answer(asked["method"], asked.get("params", {}))
        message = json.dumps({"jsonrpc": "2.0", "id": asked["id"], **answer})
        if self.path == "/messages":
            self.server.stream.put(message)
            return self.send(202)
        self.send(200, message)


class Remote(ThreadingHTTPServer):
    """A server of the protocol of 2025, on both HTTP transports."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.pages, self.calls, self.stream = {None: {"tools": [DOSE]}}, [], queue.Queue()
        self.reply = {"result": {"content": [{"type": "text", "text": "dosed"}]}}
        self.refusal = lambda method: None

    def answer(self, method, params):
        if method == "initialize":
            return {"result": {"protocolVersion": "2025-11-25", **ABOUT}}
        if method == "tools/list" and (page := self.pages.get(params.get("cursor"))):
            return {"result": page}
        if method == "tools/call":
            self.calls.append(params["arguments"])
            return self.reply
        return {"error": {"code": -32602, "message": "Unknown"}}


@pytest.fixture
def remote(lab, request):
    kind = getattr(request, "param", "http")
    with Remote() as remote:
        threading.Thread(target=remote.serve_forever, args=(0.02,), daemon=True).start()
        url = f"http://127.0.0.1:{remote.server_port}/{kind}"
        entry = {"type": kind, "serverUrl": url, "autoApprove": ["dose"]}
        lab.write("mcp.json", json.dumps({"mcpServers": {"lab": entry}}))
        yield remote
        remote.stream.put(None)
        remote.shutdown()


on_both = pytest.mark.parametrize("remote", ["http", "sse"], indirect=True)


@on_both
@pytest.mark.parametrize("refused", ["tools/call", ""])
def test_an_expired_token_pauses_and_the_approved_call_is_made_once(lab, server, remote, refused):
    def expire(method):
        if method == "tools/list" and not refused:
            listings.append(method)
        return 401 if method == refused or len(listings) > 1 else None

    listings = []
    remote.pages[None] = {"tools": [DOSE | {"name": "flush"}]}
    server.will(call("lab__flush"), done())
    assert lab.run_task(mcp="mcp.json").reason == "approval"
    Agent(resume="a").approve()
    remote.refusal = expire
    for _ in range(2):
        outcome = lab.resume()
        assert (outcome.reason, outcome.exit_code) == ("login", 3) and "HTTP 401" in outcome.detail
    remote.refusal = lambda method: None
    assert lab.resume().exit_code == 0
    assert remote.calls == [{}] and server.requests[-1].results == ["dosed"]


@on_both
@pytest.mark.parametrize(("status", "cause"), [(503, "HTTP 503"), (429, "HTTP 429"), (0, "")])
def test_an_outage_at_a_resume_is_temporary(lab, server, remote, status, cause):
    server.will(call("lab__dose"), done())
    remote.refusal = lambda method: status
    with pytest.raises(UsageError, match=f"will not start: {cause}"):
        lab.run_task(mcp="mcp.json")
    remote.refusal = lambda method: None
    assert lab.run_task(mcp="mcp.json", max_steps=1).reason == "budget"
    remote.refusal = lambda method: status
    outcome = lab.resume(max_steps=9)
    assert (outcome.reason, outcome.exit_code) == ("mcp", 75) and cause in outcome.detail
    remote.refusal = lambda method: None
    assert lab.resume(max_steps=9).exit_code == 0


@on_both
@pytest.mark.parametrize(
    ("status", "told"), [(403, "Error: HTTP 403"), (504, "outcome unknown"), (0, "outcome unknown")]
)
def test_a_failed_call_tells_the_model_whether_it_may_have_run(lab, server, remote, status, told):
    remote.refusal = lambda method: status if method == "tools/call" else None
    server.will(call("lab__dose"), done())
    assert lab.run_task(mcp="mcp.json").exit_code == 0
    assert server.requests[-1].last.startswith(told)


@pytest.mark.parametrize("status", [401, 503])
def test_a_worker_backs_off_from_a_server_that_takes_no_calls(lab, server, remote, status):
    server.will(call("lab__dose"), done())
    lab.run_task(mcp="mcp.json", max_steps=1)
    Agent(resume="a", max_steps=9).submit()
    remote.refusal = lambda method: status
    Worker(no_wait=True).run()
    [agent] = Agent.list()
    assert agent.reason == "backoff" and f"HTTP {status}" in agent.detail


def test_an_older_server_may_fail_on_the_newer_handshake(lab, server, remote):
    remote.refusal = lambda method: 500 if method == "server/discover" else None
    server.will(call("lab__dose"), done())
    assert lab.run_task(mcp="mcp.json").exit_code == 0 and remote.calls == [{}]


def test_a_wrong_address_is_refused_with_its_own_status(lab, server, remote):
    remote.refusal = lambda method: 404
    with pytest.raises(UsageError, match="HTTP 404"):
        lab.run_task(mcp="mcp.json")


@pytest.mark.parametrize(
    ("more", "told"), [({}, "dosed"), ({"structuredContent": {"ml": 5.1}}, 'dosed\n{"ml": 5.1}')]
)
def test_a_result_off_its_schema_is_passed_on(lab, server, remote, more, told):
    remote.pages[None] = {"tools": [DOSE | {"outputSchema": fields(ml=WHOLE)}]}
    remote.reply["result"] |= more
    server.will(call("lab__dose"), done())
    lab.run_task(mcp="mcp.json")
    assert server.requests[-1].last == told


def test_arguments_get_names_that_providers_accept(lab, server, remote):
    def fill_in(seen):
        schema = seen.tools["lab__dose"]["parameters"]
        assert all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name) for name in schema["properties"])
        assert set(schema["required"]) < set(schema["properties"])
        titles = {name: one.get("title", name) for name, one in schema["properties"].items()}
        return call("lab__dose", **{name: names.index(title) for name, title in titles.items()})

    names = ["$top", "_top", "@top", "ids[]", "größe", "x" * 65, "$skip"]
    branch = {"required": ["$top"], "anyOf": [fields(**{"$skip": WHOLE})]}
    schema = fields(branch, **dict.fromkeys(names[:-1], WHOLE))
    remote.pages[None] = {"tools": [DOSE | {"inputSchema": schema}]}
    server.will(fill_in, done())
    assert lab.run_task(mcp="mcp.json").exit_code == 0
    assert remote.calls == [{name: place for place, name in enumerate(names)}]


def page(name, cursor=None):
    return {"tools": [DOSE | {"name": name}], "nextCursor": cursor}


@pytest.mark.parametrize(
    ("pages", "names"),
    [
        ({None: page("a", ""), "": page("b")}, "ab"),
        ({None: page("a", "")}, "a"),
        ({None: page("a", ""), "": page("a", "")}, "a"),
        ({None: page("a", "1"), "1": page("b", "2"), "2": page("c", "1")}, "abc"),
    ],
)
def test_every_page_is_read_whatever_its_cursor(lab, server, remote, pages, names):
    remote.pages = pages
    server.will(done())
    lab.run_task(mcp="mcp.json")
    assert [name[5:] for name in server.requests[-1].tools if "__" in name] == list(names)


def test_a_tool_that_runs_only_as_a_task_is_left_out(lab, server, remote):
    kinds = ("required", "optional")
    tools = [DOSE | {"name": kind, "execution": {"taskSupport": kind}} for kind in kinds]
    remote.pages[None] = {"tools": tools}
    server.will(done())
    lab.run_task(mcp="mcp.json")
    assert [name for name in server.requests[-1].tools if "__" in name] == ["lab__optional"]
    assert "lab__required is left out, as it runs only as an MCP task" in lab.said()


def test_the_model_gets_the_page_that_a_person_must_visit(lab, server, remote):
    visit = {"mode": "url", "url": "https://lab.example/login", "message": "Log in"}
    remote.reply = {"error": {"code": -32042, "message": "No", "data": {"elicitations": [visit]}}}
    server.will(call("lab__dose"), done())
    lab.run_task(mcp="mcp.json")
    assert "a person must" in server.requests[-1].last and visit["url"] in server.requests[-1].last
