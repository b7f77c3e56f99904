"""Write requests and read replies in the Chat Completions wire format."""

import json
from collections.abc import Sequence
from dataclasses import replace

from pydantic import BaseModel

from agent.common.text import as_text
from agent.llm.interface import Json, Prompt, RawCall, Reply, ReportedUsage, without_thinking
from agent.llm.providers import TOOLS_ONLY_WITHOUT_REASONING, is_openai_itself
from agent.llm.schemas import portable_tools, reply_schema
from agent.state.model import Message, Native
from agent.state.options import Connection

PATH = "/chat/completions"
STREAMING = {"stream_options": {"include_usage": True}}
# Servers that send one of these refuse a later request that lacks it, and others refuse it.
_REASONING = ("reasoning", "reasoning_content", "reasoning_details")
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


def request(prompt: Prompt, connection: Connection) -> Json:
    history = (_message(message, connection.origin, prompt) for message in prompt.messages)
    body: Json = {
        "model": connection.model,
        "messages": [{"role": "system", "content": prompt.system}, *history],
    }
    if prompt.tools:
        tools = portable_tools(prompt.tools, connection.provider)
        body["tools"] = [{"type": "function", "function": tool} for tool in tools]
        if TOOLS_ONLY_WITHOUT_REASONING.match(connection.model):
            body["reasoning_effort"] = "none"
    if prompt.schema:
        body["response_format"] = {"type": "json_schema", "json_schema": reply_schema(prompt)}
    if prompt.max_output:
        own = is_openai_itself(connection.base_url)
        body["max_completion_tokens" if own else "max_tokens"] = prompt.max_output
    if connection.provider == "ollama":
        body["temperature"] = 0  # its /v1 would use 1.0, at which small models garble calls
    return body


def _message(message: Message, origin: str, prompt: Prompt) -> Json:
    sent: Json = {"role": message.role, "content": message.content}
    if message.images:
        urls = ({"url": prompt.images[name]} for name in message.images)
        images = ({"type": "image_url", "image_url": url} for url in urls)
        sent["content"] = [{"type": "text", "text": message.content}, *images]
    if message.call_id:
        sent["tool_call_id"] = message.call_id
    if message.calls:
        sent["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": as_text(call.arguments)},
            }
            for call in message.calls
        ]
    if message.native and message.native.origin == origin:
        of_message, *of_calls = message.native.items
        sent |= of_message
        for call, extras in zip(sent.get("tool_calls", ()), of_calls, strict=False):
            call |= extras
    # A message lacks these if another model wrote it, or if it comes from a chat's memory.
    if "reasoning" in prompt.required and message.role == "assistant":
        sent["reasoning_content"] = sent.get("reasoning_content") or " "
    if "signatures" in prompt.required and message.calls:
        sent["tool_calls"][0].setdefault("extra_content", _UNSIGNED)
    return sent


class _Function(BaseModel):
    name: str | None = None
    arguments: object = None


class _ToolCall(BaseModel):
    index: int | None = None
    function: _Function = _Function()
    extra_content: object = None


class _TextPart(BaseModel):
    text: str = ""


class _CompletionMessage(BaseModel, extra="allow"):
    content: str | list[_TextPart] | None = None
    refusal: str | None = None
    tool_calls: list[_ToolCall] | None = None

    @property
    def text(self) -> str:
        text = self.content or self.refusal or ""
        return text if isinstance(text, str) else "".join(part.text for part in text)


class _CompletionChoice(BaseModel):
    message: _CompletionMessage | None = None
    delta: _CompletionMessage | None = None
    finish_reason: str | None = None


class _Completion(BaseModel):
    """Holds a whole reply, or one event of a stream."""

    choices: list[_CompletionChoice] = []
    usage: ReportedUsage | None = None
    service_tier: object = None


def reply(body: object, connection: Connection) -> Reply:
    completion = _Completion.model_validate(body)
    if not completion.choices:
        raise ValueError("the reply has no choices")
    choice, read = completion.choices[0], (completion.usage or ReportedUsage()).as_reply()
    # Gemini adds its own reason, as in `content_filter: RECITATION`.
    ending = (choice.finish_reason or "").partition(":")[0]
    if ending in ("error", "abort"):
        raise ValueError(f"the reply ended with {choice.finish_reason!r}")
    if ending == "content_filter":
        return replace(read, filtered=True)
    if ending == "function_call_filter":
        return replace(read, malformed=str(choice.finish_reason))
    if (message := choice.message) is None:
        raise ValueError("the reply has no message")
    calls = message.tool_calls or []
    extras = message.model_extra or {}
    items: list[Json] = [
        {name: extras[name] for name in _REASONING if extras.get(name) is not None},
        *({"extra_content": call.extra_content} if call.extra_content else {} for call in calls),
    ]
    if calls and without_thinking(message.text) != message.text:  # its model needs it back
        items[0]["content"] = message.text
    read.text, read.cut_off = message.text, ending == "length"
    read.calls = [_raw_call(call.function) for call in calls]
    read.native = Native(origin=connection.origin, items=tuple(items)) if any(items) else None
    return read


def _raw_call(function: _Function) -> RawCall:
    given = function.arguments
    arguments = given if isinstance(given, str) else json.dumps(given or {})
    return RawCall(function.name or "", arguments)


def text_in(event: object) -> str:
    delta = next((choice.delta for choice in _Completion.model_validate(event).choices), None)
    return delta.text if delta else ""


def assembled(events: Sequence[object]) -> object:
    """Return the body that a plain request would have got, or None if the stream broke off."""
    chunks = list(map(_Completion.model_validate, events))
    choices = [chunk.choices[0] for chunk in chunks if chunk.choices]
    if not (ending := next((c.finish_reason for c in reversed(choices) if c.finish_reason), None)):
        return None
    deltas = [choice.delta for choice in choices if choice.delta]
    message: Json = {"content": "".join(map(text_in, events)), "tool_calls": _joined_calls(deltas)}
    for name in _REASONING:
        parts = [part for delta in deltas if (part := (delta.model_extra or {}).get(name))]
        if parts and all(isinstance(part, str) for part in parts):
            message[name] = "".join(parts)
        elif parts:
            message[name] = [item for part in parts for item in part]
    usage = next((chunk.usage.model_dump() for chunk in reversed(chunks) if chunk.usage), None)
    tier = next((chunk.service_tier for chunk in reversed(chunks) if chunk.service_tier), None)
    choice = {"message": message, "finish_reason": ending}
    return {"choices": [choice], "usage": usage, "service_tier": tier}


def _joined_calls(deltas: list[_CompletionMessage]) -> list[Json]:
    """Join the parts of calls. Where a server gives all one index, a name begins the next."""
    calls: list[Json] = []
    by_index: dict[int | None, Json] = {}
    for part in (part for delta in deltas for part in delta.tool_calls or ()):
        call, name = by_index.get(part.index), part.function.name
        if call is None or (name and call["function"]["arguments"].rstrip().endswith("}")):
            calls.append(call := {"function": {"name": "", "arguments": ""}})
            by_index[part.index] = call
        call["function"]["name"] = name or call["function"]["name"]
        call["function"]["arguments"] += as_text(part.function.arguments or "")
        call["extra_content"] = part.extra_content or call.get("extra_content")
    return calls
