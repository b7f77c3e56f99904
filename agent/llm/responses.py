"""The Responses wire format. Nothing is stored on the server, so every output item is resent."""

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
    if message.role == "tool":
        yield {
            "type": "function_call_output",
            "call_id": message.call_id,
            "output": message.content,
        }
    elif message.images:
        urls = (prompt.images[name] for name in message.images)
        images = ({"type": "input_image", "image_url": url, "detail": "auto"} for url in urls)
        yield {
            "role": "user",
            "content": [{"type": "input_text", "text": message.content}, *images],
        }
    elif message.native and message.native.origin == origin:
        calls = iter(message.calls)
        for item in message.native.items:
            if item["type"] != "function_call":
                yield item
            elif call := next(calls, None):
                yield item | _call(call)
    else:
        if message.content or not message.calls:
            yield {"role": message.role, "content": message.content}
        yield from map(_call, message.calls)


def _call(call: Call) -> Json:
    arguments = as_text(call.arguments)
    return {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": arguments}


class _Part(BaseModel):
    text: str = ""
    refusal: str = ""


class _Item(BaseModel):
    type: str
    name: str = ""
    arguments: str = ""
    content: list[_Part] | None = None


class _Response(BaseModel):
    incomplete_details: Json | None = None
    status: str | None = None
    output: list[Json]
    usage: ReportedUsage | None = None


def reply(body: object, connection: Connection) -> Reply:
    response = _Response.model_validate(body)
    if response.status not in (None, "completed", "incomplete"):
        raise ValueError(f"the response has the status {response.status!r}")
    counted = (response.usage or ReportedUsage()).as_reply()
    if (response.incomplete_details or {}).get("reason") == "content_filter":
        return replace(counted, filtered=True)
    items = [_Item.model_validate(item) for item in response.output]
    parts = (part for item in items if item.type == "message" for part in item.content or ())
    kept = [{k: v for k, v in item.items() if k != "arguments"} for item in response.output]
    while kept and kept[-1]["type"] == "reasoning":  # it is refused without the item that follows
        kept.pop()
    return replace(
        counted,
        text="".join(part.text or part.refusal for part in parts),
        calls=[
            RawCall(item.name, item.arguments) for item in items if item.type == "function_call"
        ],
        cut_off=response.status == "incomplete",
        native=Native(origin=connection.origin, items=tuple(kept)) if kept else None,
    )


class _Event(BaseModel):
    type: str
    delta: str = ""
    response: Json | None = None


def text_in(event: object) -> str:
    read = _Event.model_validate(event)
    is_text = read.type in ("response.output_text.delta", "response.refusal.delta")
    return read.delta if is_text else ""


def assembled(events: Sequence[object]) -> object:
    """Return the whole response from the last event, or None if the stream broke off."""
    read = map(_Event.model_validate, reversed(events))
    endings = ("response.completed", "response.incomplete")
    return next((event.response for event in read if event.type in endings), None)
