"""A strict stand-in for Anthropic's Messages API, from the types and notes in the SDK's source.

The fields that a request may have come from the installed SDK. A thinking block's signature covers
all that came before it, as `BetaThinkingBlockBindingParam` describes.
"""

import base64
import hashlib
import json
import re
import time

from anthropic import types
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from scripted import Handler, Raw, Say, Seen, Server

BLOCKS = {
    "text": types.TextBlockParam,
    "image": types.ImageBlockParam,
    "tool_use": types.ToolUseBlockParam,
    "tool_result": types.ToolResultBlockParam,
    "thinking": types.ThinkingBlockParam,
    "redacted_thinking": types.RedactedThinkingBlockParam,
}


def api_error(status, kind, message, **headers):
    return Raw(status, {"type": "error", "error": {"type": kind, "message": message}}, headers)


def check_fields(given, shape):
    fields = shape.__annotations__
    required = {name for name, hint in fields.items() if "Required[" in str(hint)} - {"stream"}
    assert given.keys() <= fields.keys(), f"{given.keys() - fields.keys()}: not permitted"
    assert required <= given.keys(), f"{required - given.keys()}: Field required"


def check_request(body):
    check_fields(body, MessageCreateParamsStreaming)
    assert body.get("thinking", {}).get("budget_tokens", 0) < body["max_tokens"], "budget_tokens"
    assert json.dumps(body).count('"cache_control"') <= 4, "at most 4 blocks with cache_control"
    for tool in body.get("tools", ()):
        check_fields(tool, types.ToolParam)
        assert tool["input_schema"]["type"] == "object", "input_schema.type"
    assert body["messages"][-1]["role"] == "user", "prefill is not supported"
    waiting, used = [], set()
    for message in [{"role": "user", "content": body["system"]}, *body["messages"]]:
        assert message["role"] in ("user", "assistant") and message["content"], "a bad message"
        first = [block.get("tool_use_id") for block in message["content"][: len(waiting)]]
        results = [block for block in message["content"] if block["type"] == "tool_result"]
        assert first == waiting and len(results) == len(waiting), f"{waiting} need results first"
        waiting = [block["id"] for block in message["content"] if block["type"] == "tool_use"]
        assert used.isdisjoint(waiting), "tool_use ids must be unique"
        used.update(waiting)
        for block in message["content"]:
            check_fields(block, BLOCKS[block["type"]])
            assert block.get("text", "x").strip(), "text content blocks must be non-empty"
            assert "thinking" not in block["type"] or "cache_control" not in block, (
                "cached thinking"
            )
            if block["type"] == "image":
                check_fields(block["source"], types.Base64ImageSourceParam)
                base64.b64decode(block["source"]["data"], validate=True)


def signature(body, place, thought):
    before = json.dumps([body["system"], body.get("tools"), body["messages"][:place], thought])
    bare = re.sub(r', "cache_control": \{.*?\}', "", before)
    return hashlib.sha256(bare.encode()).hexdigest()


def bad_thinking(body):
    for place, message in enumerate(body["messages"]):
        for block in (one for one in message["content"] if one["type"] == "thinking"):
            if block["signature"] != signature(body, place, block["thinking"]):
                said = f"messages.{place}.content.0: Invalid `signature` in `thinking` block."
                return api_error(400, "invalid_request_error", said)
    return None


def as_message(say, body):
    content, place = [], len(body["messages"])
    if say.reasoning:
        signed = signature(body, place, say.reasoning)
        content.append({"type": "thinking", "thinking": say.reasoning, "signature": signed})
        content.append({"type": "redacted_thinking", "data": "opaque"})
    content += [{"type": "text", "text": say.text}] if say.text else []
    for number, (name, arguments) in enumerate(say.calls):
        used = {"id": f"toolu_{place}_{number}", "name": name, "input": arguments}
        content.append({"type": "tool_use", **used})
    ending = "max_tokens" if say.cut_off else "tool_use" if say.calls else "end_turn"
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": body["model"]}
    message |= {"content": content, "stop_reason": "refusal" if say.filtered else ending}
    message["usage"] = {"input_tokens": 100, "output_tokens": 10, **say.usage}
    types.Message.model_validate(message)
    return message


def as_events(message):
    yield {"type": "message_start", "message": message | {"content": [], "stop_reason": None}}
    for index, block in enumerate(message["content"]):
        empty, deltas = {}, []
        if block["type"] == "text":
            words = re.findall(r"\s*\S+", block["text"])
            empty, deltas = {"text": ""}, [{"type": "text_delta", "text": word} for word in words]
        elif block["type"] == "thinking":
            empty = {"thinking": "", "signature": ""}
            deltas = [{"type": f"{name}_delta", name: block[name]} for name in empty]
        elif block["type"] == "tool_use":
            parts = re.findall(".{1,5}", json.dumps(block["input"]))
            empty = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": part} for part in parts]
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)
        yield {"type": "content_block_stop", "index": index}
    ending = {"stop_reason": message["stop_reason"]}
    yield {"type": "message_delta", "delta": ending, "usage": {"output_tokens": 10}}
    yield {"type": "message_stop"}


def as_stream(events):
    body = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    return Raw(200, body, {"Content-Type": "text/event-stream"})


class MessagesHandler(Handler):
    def do_POST(self):
        body = json.loads(raw := self.rfile.read(int(self.headers["Content-Length"])))
        try:
            assert self.path == "/v1/messages" and self.headers["anthropic-version"], "not this API"
            check_request(body)
        except AssertionError as fault:
            self.server.refusals.append(str(fault))
            return self.send(api_error(400, "invalid_request_error", str(fault)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.requests.append(seen := Seen(self.path, headers, raw, body, time.monotonic()))
        if not isinstance(reply := bad_thinking(body) or self.server.answer(seen), Say):
            return self.send(reply)
        message = as_message(reply, body)
        self.send(as_stream(as_events(message)) if body.get("stream") else Raw(200, message))


class MessagesServer(Server):
    def __init__(self):
        super().__init__()
        self.RequestHandlerClass = MessagesHandler
