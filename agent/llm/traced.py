"""A span for each model call, with its retries. Usage is on this span alone, to be counted once."""

from urllib.parse import urlsplit

from agent.llm.interface import Json, LanguageModel, Prompt, Reply
from agent.state.model import Message
from agent.state.options import Connection
from agent.tracing import span


async def ask_traced(model: LanguageModel, connection: Connection, prompt: Prompt) -> Reply:
    attributes = {
        "gen_ai.provider.name": connection.provider,
        "gen_ai.request.model": connection.model,
        "server.address": urlsplit(connection.base_url).hostname,
    }
    with span("chat", connection.model, attributes) as current:
        current.set_content("gen_ai.system_instructions", lambda: [_text(prompt.system)])
        current.set_content("gen_ai.input.messages", lambda: list(map(_sent, prompt.messages)))
        reply = await model.ask(prompt)
        current.set({"gen_ai.usage.input_tokens": reply.input_tokens})
        current.set({"gen_ai.usage.output_tokens": reply.output_tokens})
        current.set_content("gen_ai.output.messages", lambda: [_received(reply)])
        return reply


def _sent(message: Message) -> Json:
    parts = [_text(message.content)] if message.content else []
    if message.call_id:
        parts = [{"type": "tool_call_response", "id": message.call_id, "response": message.content}]
    parts += [_call(call.name, call.arguments) | {"id": call.id} for call in message.calls]
    return {"role": message.role, "parts": parts}


def _received(reply: Reply) -> Json:
    text = [_text(reply.text)] if reply.text else []
    calls = [_call(call.name, call.arguments) for call in reply.calls]
    ending = "length" if reply.cut_off else "tool_call" if calls else "stop"
    return {
        "role": "assistant",
        "parts": [*text, *calls],
        "finish_reason": "content_filter" if reply.filtered else ending,
    }


def _call(name: str, arguments: object) -> Json:
    return {"type": "tool_call", "name": name, "arguments": arguments}


def _text(content: str) -> Json:
    return {"type": "text", "content": content}
