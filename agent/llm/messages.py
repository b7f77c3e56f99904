"""Write requests and read replies in the wire format of Anthropic's Messages API.

A thinking block is valid only after the very conversation that it was made in. So a reply that has
one goes back whole and in its order, with the server's own ids for its calls.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pydantic import BaseModel

from agent.llm.interface import Json, Prompt, RawCall, Reply
from agent.llm.schemas import portable_tools
from agent.state.model import Message, Native
from agent.state.options import Connection

PATH = "/v1/messages"
STREAMING: Json = {}
MAX_TOKENS = 16_000  # the API needs a limit. A budget for thinking is added to it
_CACHED = {"cache_control": {"type": "ephemeral"}}
_THINKING = ("thinking", "redacted_thinking")


def request(prompt: Prompt, connection: Connection) -> Json:
    messages: list[Json] = []
    for role, blocks in _blocks(prompt, connection.origin):
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] += blocks
        elif blocks:
            messages.append({"role": role, "content": blocks})
    system: Json = {"type": "text", "text": prompt.system}
    if prompt.purpose not in ("summary", "account", "facts"):  # those are never sent again
        system |= _CACHED  # this one covers the tools too
        messages[-1]["content"][-1] = messages[-1]["content"][-1] | _CACHED
    body: Json = {
        "model": connection.model,
        "max_tokens": prompt.max_output or MAX_TOKENS,
        "system": [system],
        "messages": messages,
    }
    if prompt.tools:
        body["tools"] = [
            {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]}
            for t in portable_tools(prompt.tools)
        ]
    if prompt.schema and not prompt.schema_calls:  # a tool's schema is beyond what it takes here
        body["output_config"] = {"format": {"type": "json_schema", "schema": prompt.schema}}
    return body


def with_thinking_budget(body: Json, settings: Json) -> Json:
    """Add the budget for thinking to max_tokens, since the API refuses one that is not less."""
    match settings:
        case {"thinking": {"budget_tokens": int(budget)}} if "max_tokens" not in settings:
            return body | {"max_tokens": body["max_tokens"] + budget}
    return body


def _blocks(prompt: Prompt, origin: str) -> Iterator[tuple[str, list[Json]]]:
    ids: dict[str, str] = {}  # the server's, by ours
    for message in prompt.messages:
        if message.call_id:
            yield "user", [_result(message, ids.get(message.call_id, message.call_id))]
        elif message.native and message.native.origin == origin:
            used = (str(one["id"]) for one in message.native.items if one["type"] == "tool_use")
            ids |= dict(zip((call.id for call in message.calls), used, strict=False))
            yield "assistant", list(message.native.items)
        else:
            text = [{"type": "text", "text": message.content}] if message.content.strip() else []
            images = [_image(prompt.images[name]) for name in message.images]
            calls: list[Json] = [
                {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
                for call in message.calls
            ]
            yield message.role, [*text, *images, *calls]


def _result(message: Message, call_id: str) -> Json:
    result: Json = {"type": "tool_result", "tool_use_id": call_id}
    result |= {"content": message.content} if message.content.strip() else {}
    return result | ({"is_error": True} if message.failed else {})


def _image(url: str) -> Json:
    kind, _, data = url.removeprefix("data:").partition(";base64,")
    return {"type": "image", "source": {"type": "base64", "media_type": kind, "data": data}}


class _AnthropicUsage(BaseModel):
    input_tokens: int = 0  # without those of the cache
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None


class _Block(BaseModel):
    type: str
    text: str = ""
    thinking: str = ""
    signature: str = ""
    data: str = ""
    id: str = ""
    name: str = ""
    input: object = None

    def sent_back(self) -> Json:
        fields = {
            "thinking": {"thinking", "signature"},
            "redacted_thinking": {"data"},
            "tool_use": {"id", "name", "input"},
        }
        return self.model_dump(include={"type", *fields.get(self.type, ["text"])})


class _AnthropicMessage(BaseModel):
    content: list[_Block]
    stop_reason: str
    usage: _AnthropicUsage


def reply(body: object, connection: Connection) -> Reply:
    message = _AnthropicMessage.model_validate(body)
    usage, ending = message.usage, message.stop_reason
    cached, written = usage.cache_read_input_tokens or 0, usage.cache_creation_input_tokens or 0
    read = Reply(
        input_tokens=usage.input_tokens + cached + written,
        output_tokens=usage.output_tokens,
        cache_read_tokens=cached,
        cache_write_tokens=written,
    )
    if ending == "refusal":
        return replace(read, filtered=True)
    if ending == "schema_enforcement_failed":
        return replace(read, malformed=ending)
    cut_off = ending in ("max_tokens", "model_context_window_exceeded")
    blocks = [b for b in message.content if b.type in (*_THINKING, "tool_use") or b.text.strip()]
    if cut_off and blocks and blocks[-1].type == "tool_use":
        blocks.pop()  # its input parses, though a part of it is missing
    has_thought = any(block.type in _THINKING for block in blocks)
    is_whole = not cut_off and has_thought and blocks[-1].type not in _THINKING
    items = tuple(block.sent_back() for block in blocks)
    read.text, read.cut_off = "".join(block.text for block in message.content), cut_off
    read.calls = [RawCall(b.name, json.dumps(b.input)) for b in blocks if b.type == "tool_use"]
    read.native = Native(origin=connection.origin, items=items) if is_whole else None
    return read


def text_in(event: object) -> str:
    """Return an event's text. The SDK gives pieces of text, and then the whole message."""
    return event if isinstance(event, str) else ""


def assembled(events: Sequence[object]) -> object:
    return events[-1] if events else None
