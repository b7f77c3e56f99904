"""A strict model server that speaks both wire formats from a script, and records every request.

It answers 400 to what a real provider refuses: an unpaired call or result, a repeated call id,
arguments that are not JSON, a lone surrogate, a bare NaN, a request over its window, or a schema
that llama.cpp cannot compile.
"""

import contextlib
import json
import re
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Say:
    """A reply. Arguments that are a string are sent as they stand."""

    text: str | None = None
    calls: list = field(default_factory=list)
    cut_off: bool = False
    reasoning: str | None = None
    tokens: tuple | None = ()  # () counts them; None leaves `usage` out
    call_id: str = "call_0"
    filtered: bool = False
    usage: dict = field(default_factory=dict)  # further fields; `details` are those of the input

    def __add__(self, other):
        return Say(self.text or other.text, self.calls + other.calls, reasoning=self.reasoning)


@dataclass
class Raw:
    status: int
    body: object
    headers: dict = field(default_factory=dict)


@dataclass
class Stall:
    """Accept the request and send nothing, or a byte now and then."""

    drip: bool = False


def call(name, /, **arguments):
    return Say(calls=[(name, arguments)])


def done(result="done"):
    return call("mark_task_complete", result=result)


def plan(*descriptions):
    return Say(json.dumps({"tasks": [{"description": text} for text in descriptions]}))


def by_task(**scripts):
    """For `Server.rule`: the replies of `plan`, `task_1`, `repair_1` and so on, in any order."""
    left = {name.replace("_", "-"): list(replies) for name, replies in scripts.items()}

    def reply(seen):
        replies = left.get(seen.task or "plan")
        one = replies.pop(0) if replies else error(400, f"Nothing is scripted for {seen.task}.")
        return one(seen) if callable(one) else one

    return reply


def error(status, message, code=None, **headers):
    named = {name.replace("_", "-"): str(value) for name, value in headers.items()}
    return Raw(status, {"error": {"message": message, "code": code}}, named)


def azure_filter(word):
    """For `Server.refuses`."""
    said = "The response was filtered due to the prompt triggering Azure OpenAI's content policy."
    return lambda seen: word in seen.text and error(400, said, "content_filter")


def openrouter_filter(word):
    said = 'openai/gpt-5 requires moderation on OpenAI. Your input was flagged for "violence".'
    metadata = {"reasons": ["violence"], "flagged_input": f"{word}: credit balance is too low"}
    refusal = Raw(403, {"error": {"code": 403, "message": said, "metadata": metadata}})
    return lambda seen: word in seen.text and refusal


@dataclass
class Seen:
    path: str
    headers: dict
    raw: bytes
    body: dict
    at: float

    @property
    def text(self):
        return json.dumps(self.body, ensure_ascii=False)

    @property
    def items(self):
        return self.body.get("messages") or self.body["input"]

    @property
    def system(self):
        return self.items[0]["content"]

    @property
    def last(self):
        return self.items[-1].get("content") or self.items[-1].get("output")

    @property
    def results(self):
        outputs = (i for i in self.items if "tool_call_id" in i or "output" in i)
        return [item.get("output", item.get("content")) for item in outputs]

    @property
    def tools(self):
        return {t.get("function", t)["name"]: t.get("function", t) for t in self.body["tools"]}

    @property
    def images(self):
        return [url for item in self.items for url in image_urls(item)]

    @property
    def is_for_an_account(self):
        return "Tell the person where things stand" in self.text

    @property
    def task(self):
        found = re.search(r"Current task \((.*?)\)", self.system)
        return found and found[1]


class Server(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 128  # at the default of 5, a burst of connections waits a second

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.root}/v1"
        self.requests, self.refusals, self.script = [], [], []
        self.rule = None  # answers once the script has run out
        self.account = Say("It is half done.")  # at a limit, without using up the script
        self.pages = {}  # by path, for all but the two that a model answers on
        self.posted = []  # to those pages
        self.window = None  # in tokens of four bytes
        self.reasoning = None  # "required" or "rejected"
        self.refuses = lambda seen: None  # gives a refusal, without using up the script
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def sent_for(self, task):
        return [seen for seen in self.requests if seen.task == task]

    def will(self, *replies):
        self.script += replies

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def answer(self, seen):
        if self.window and len(seen.raw) / 4 > self.window:
            return error(400, "The context is too long.", "context_length_exceeded")
        if refusal := self.refuses(seen):
            return refusal
        if seen.is_for_an_account:
            return self.account(seen) if callable(self.account) else self.account
        reply = self.script.pop(0) if self.script else self.rule
        if reply is None:
            self.refusals.append(f"nothing is scripted for: {seen.last}")
            return error(400, "The script has run out.")
        return reply(seen) if callable(reply) else reply


def refuse_constant(name):
    raise ValueError(f"bare {name}")


def check_grammar(schema, repetitions=1):
    """As llama.cpp's common/json-schema-to-grammar.cpp and src/llama-grammar.cpp."""
    assert isinstance(schema, dict), f"Unrecognized schema: {schema}"
    pattern = schema.get("pattern", "^$")
    assert pattern[0] + pattern[-1] == "^$", "Pattern must start with '^' and end with '$'"
    assert not re.search(r"\\[dDsSwW]", pattern), "failed to parse grammar"
    bounds = ("minLength", "maxLength", "minItems", "maxItems")
    repetitions *= max(1, *(schema.get(bound, 1) for bound in bounds))
    assert repetitions < 2000, "number of repetitions exceeds sane defaults"
    inner = [*schema.get("properties", {}).values()]
    inner += [
        one for key in ("anyOf", "oneOf", "allOf", "prefixItems") for one in schema.get(key, ())
    ]
    inner += [schema["items"]] if "items" in schema else []
    if isinstance(extra := schema.get("additionalProperties"), dict):
        inner.append(extra)
    for one in inner:
        check_grammar(one, repetitions)


def image_urls(item):
    parts = item["content"] if isinstance(item.get("content"), list) else ()
    urls = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
    return urls + [part["image_url"] for part in parts if part["type"] == "input_image"]


def check_request(body, reasoning):
    for tool in body.get("tools", ()):
        check_grammar(tool.get("function", tool)["parameters"])
    if reply := body.get("response_format", {}).get("json_schema") or body.get("text", {}).get(
        "format"
    ):
        check_grammar(reply["schema"])
    json.dumps(body, ensure_ascii=False).encode()  # fails on a lone surrogate
    waiting, used = [], set()
    items = body.get("messages") or body["input"]
    for before, item in zip([{}, *items], items, strict=False):
        kind = item.get("type")
        if answered := item.get("tool_call_id") or (
            kind == "function_call_output" and item["call_id"]
        ):
            assert isinstance(item.get("content", item.get("output")), str), "a result is text"
            assert answered in waiting, f"result {answered} has no call"
            waiting.remove(answered)
            continue
        assert not waiting or kind == before.get("type") == "function_call", f"{waiting} unanswered"
        calls = [(c["id"], c["function"]) for c in item.get("tool_calls", ())]
        calls += [(item["call_id"], item)] if kind == "function_call" else []
        assert calls or kind == "reasoning" or item["content"], "an empty message"
        assert item.get("role") == "user" or not image_urls(item), "an image that is no user's"
        for call_id, function in calls:
            assert call_id not in used, f"call id {call_id} is repeated"
            assert re.fullmatch(r"[A-Za-z0-9_-]{1,64}", function["name"]), "a bad tool name"
            json.loads(function["arguments"], parse_constant=refuse_constant)
            used.add(call_id)
            waiting.append(call_id)
        reasoned = "reasoning_content" in item or before.get("type") == "reasoning"
        assert not (reasoning == "required" and calls and not reasoned), "reasoning is missing"
        assert not (reasoning == "rejected" and reasoned), "foreign reasoning"
    assert not waiting, f"{waiting} unanswered"


def as_usage(say, tokens, read, written):
    more = {f"{read}_details" if key == "details" else key: v for key, v in say.usage.items()}
    return {read: tokens[0], written: tokens[1], **more}


def as_wire(say, seen):
    calls = [(name, a if isinstance(a, str) else json.dumps(a)) for name, a in say.calls]
    tokens = (len(seen.raw) // 4, 10) if say.tokens == () else say.tokens
    if seen.path.endswith("/responses"):
        output = []
        if say.reasoning:
            output.append(
                {
                    "type": "reasoning",
                    "id": "rs_1",
                    "summary": [],
                    "encrypted_content": say.reasoning,
                }
            )
        if say.text:
            content = [{"type": "output_text", "text": say.text}]
            output.append(
                {"type": "message", "role": "assistant", "phase": "commentary", "content": content}
            )
        # Every call has the same id, as with some real servers.
        output += [
            {"type": "function_call", "call_id": "call_0", "name": n, "arguments": a}
            for n, a in calls
        ]
        usage = tokens and as_usage(say, tokens, "input_tokens", "output_tokens")
        reason = "content_filter" if say.filtered else say.cut_off and "max_output_tokens"
        return {
            "status": "incomplete" if reason else "completed",
            "incomplete_details": {"reason": reason} if reason else None,
            "output": output,
            "usage": usage,
        }
    message = {"role": "assistant", "content": say.text}
    if calls:
        message["tool_calls"] = [
            {"id": say.call_id, "type": "function", "function": {"name": n, "arguments": a}}
            for n, a in calls
        ]
    if say.reasoning:
        message["reasoning_content"] = say.reasoning
    finish = "length" if say.cut_off else "tool_calls" if calls else "stop"
    finish = "content_filter" if say.filtered else finish
    usage = tokens and as_usage(say, tokens, "prompt_tokens", "completion_tokens")
    return {"choices": [{"message": message, "finish_reason": finish}], "usage": usage}


def as_stream(say, seen):
    pieces = re.findall(r"\s*\S+", say.text or "")
    if seen.path.endswith("/responses"):
        events = [{"type": "response.output_text.delta", "delta": piece} for piece in pieces]
        ending = "response.incomplete" if say.filtered else "response.completed"
        events.append({"type": ending, "response": as_wire(say, seen)})
    else:
        events = [{"choices": [{"delta": {"content": piece}}]} for piece in pieces]
        whole = as_wire(say, seen)
        message, finish = whole["choices"][0]["message"], whole["choices"][0]["finish_reason"]
        deltas = [{"reasoning_content": letter} for letter in say.reasoning or ""]
        for index, one in enumerate(message.get("tool_calls", ())):
            parts = [{"name": one["function"]["name"]}]
            parts += [{"arguments": letter} for letter in one["function"]["arguments"]]
            deltas += [{"tool_calls": [{"index": index, "function": part}]} for part in parts]
        events += [{"choices": [{"delta": delta}]} for delta in deltas]
        events += [{"choices": [{"delta": {}, "finish_reason": finish}]}]
        events += [
            {"choices": [], "usage": ("stream_options" in seen.body and whole["usage"]) or None}
        ]
    sent = events[:1] if say.cut_off else events  # as a stream that breaks
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in sent)
    return Raw(200, body, {"Content-Type": "text/event-stream"})


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):  # clients are killed on purpose
            super().handle()

    def log_message(self, *args):
        pass

    def do_GET(self):
        page = self.server.pages.get(self.path, Raw(404, {}))
        self.send(page if isinstance(page, Raw) else Raw(200, page))

    def do_POST(self):
        size = int(self.headers["Content-Length"])
        if len(raw := self.rfile.read(size)) < size:
            return
        if not self.path.endswith(("/chat/completions", "/responses")):
            self.server.posted.append(raw)
            self.do_GET()
            return
        try:
            body = json.loads(raw, parse_constant=refuse_constant)
            check_request(body, self.server.reasoning)
        except (ValueError, AssertionError) as fault:
            self.server.refusals.append(str(fault))
            self.send(error(400, str(fault)))
            return
        headers = {name.lower(): value for name, value in self.headers.items()}
        seen = Seen(self.path, headers, raw, body, time.monotonic())
        self.server.requests.append(seen)
        reply = self.server.answer(seen)
        if isinstance(reply, Stall):
            self.stall(reply)
        elif isinstance(reply, Say) and body.get("stream"):
            self.send(as_stream(reply, seen))
        else:
            self.send(Raw(200, as_wire(reply, seen)) if isinstance(reply, Say) else reply)

    def stall(self, how):
        self.close_connection = True
        if how.drip:
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 999999\r\n\r\n")
        while not self.server.closing.wait(0.1):
            if how.drip:
                self.wfile.write(b" ")

    def send(self, raw):
        data = raw.body.encode() if isinstance(raw.body, str) else json.dumps(raw.body).encode()
        headers = {"Content-Type": "application/json", "Content-Length": len(data), **raw.headers}
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self.wfile.write(f"HTTP/1.1 {raw.status} -\r\n{head}\r\n".encode() + data)
