"""Speak the Responses wire format. The server stores nothing, so every output item is resent."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from pydantic import BaseModel

from agent.common.text import as_text
from agent.llm.interface import Json, Prompt, RawCall, Reply, ReportedUsage
from agent.llm.schemas import portable_tools, reply_schema
from agent.state.model import Call, Message, Native
from agent.state.options import Connection

PATH = "/responses"
STREAMING: Json = {}


def request(prompt: Prompt, connection: Connection) -> Json:
    history = (item for one in prompt.messages for item in _items(one, connection.origin, prompt))
    body: Json = {
        "model": connection.model,
        "store": False,
        "input": [{"role": "system", "content": prompt.system}, *history],
    }
    if prompt.tools:
        tools = portable_tools(prompt.tools, connection.provider)
        body["tools"] = [{"type": "function", **tool, "strict": False} for tool in tools]
    if prompt.schema:
        body["text"] = {"format": {"type": "json_schema", **reply_schema(prompt)}}
    if prompt.max_output:
        body["max_output_tokens"] = prompt.max_output
    return body


def _items(message: Message, origin: str, prompt: Prompt) -> Iterator[Json]:
    content = message.content
    if message.role == "tool":
        yield {"type": "function_call_output", "call_id": message.call_id, "output": content}
    elif message.images:
        urls = (prompt.images[name] for name in message.images)
        images = ({"type": "input_image", "image_url": url, "detail": "auto"} for url in urls)
        yield {"role": "user", "content": [{"type": "input_text", "text": content}, *images]}
    elif message.native and message.native.origin == origin:
        calls = iter(message.calls)
        for item in message.native.items:
            if item["type"] != "function_call":
                yield item
            elif call := next(calls, None):
                yield item | _call(call)
    else:
        if content or not message.calls:
            yield {"role": message.role, "content": content}
        yield from map(_call, message.calls)


def _call(call: Call) -> Json:
    arguments = as_text(call.arguments)
    return {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": arguments}


class _OutputPart(BaseModel):
    text: str = ""
    refusal: str = ""


class _Item(BaseModel):
    type: str
    name: str = ""
    arguments: str = ""
    content: list[_OutputPart] | None = None


class _Response(BaseModel):
    incomplete_details: Json | None = None
    status: str | None = None
    output: list[Json]
    usage: ReportedUsage | None = None


def reply(body: object, connection: Connection) -> Reply:
    response = _Response.model_validate(body)
    if response.status not in (None, "completed", "incomplete"):
        raise ValueError(f"the response has the status {response.status!r}")
    read = (response.usage or ReportedUsage()).as_reply()
    if (response.incomplete_details or {}).get("reason") == "content_filter":
        return replace(read, filtered=True)
    items = [_Item.model_validate(item) for item in response.output]
    parts = (part for item in items if item.type == "message" for part in item.content or ())
    kept = [{k: v for k, v in item.items() if k != "arguments"} for item in response.output]
    while kept and kept[-1]["type"] == "reasoning":  # it is refused without the item that follows
        kept.pop()
    read.text = "".join(part.text or part.refusal for part in parts)
    read.calls = [RawCall(one.name, one.arguments) for one in items if one.type == "function_call"]
    read.cut_off = response.status == "incomplete"
    read.native = Native(origin=connection.origin, items=tuple(kept)) if kept else None
    return read


def text_in(event: object) -> str:
    match event:
        case {"type": "response.output_text.delta" | "response.refusal.delta", "delta": str(text)}:
            return text
    return ""


def assembled(events: Sequence[object]) -> object:
    """Return the whole response from the last event, or None if the stream broke off."""
    for event in reversed(events):
        match event:
            case {"type": "response.completed" | "response.incomplete", "response": response}:
                return response
    return None
