"""A span for each model call, with its retries. Usage is on this span alone, to be counted once."""

from collections.abc import Iterator
from urllib.parse import urlsplit

from agent.llm.interface import Json, LanguageModel, Prompt, Reply, Traits
from agent.state.model import Message
from agent.state.options import Connection
from agent.tracing import span


class TracedModel:
    def __init__(self, model: LanguageModel, connection: Connection) -> None:
        self._model, self._name = model, connection.model
        self._attributes = {
            "gen_ai.provider.name": connection.provider,
            "gen_ai.request.model": connection.model,
            "server.address": urlsplit(connection.base_url).hostname,
        }

    async def ask(self, prompt: Prompt) -> Reply:
        with span("chat", self._name, self._attributes) as current:
            current.set_content("gen_ai.system_instructions", lambda: [_text(prompt.system)])
            current.set_content("gen_ai.input.messages", lambda: list(map(_sent, prompt.messages)))
            reply = await self._model.ask(prompt)
            current.set(
                {
                    "gen_ai.usage.input_tokens": reply.input_tokens,
                    "gen_ai.usage.output_tokens": reply.output_tokens,
                }
            )
            current.set_content("gen_ai.output.messages", lambda: [_received(reply)])
            return reply

    async def traits(self) -> Traits:
        return await self._model.traits()

    async def close(self) -> None:
        await self._model.close()


def _sent(message: Message) -> Json:
    def parts() -> Iterator[Json]:
        if message.call_id:
            yield {"type": "tool_call_response", "id": message.call_id, "response": message.content}
        elif message.content:
            yield _text(message.content)
        for call in message.calls:
            yield {
                "type": "tool_call",
                "id": call.id,
                "name": call.name,
                "arguments": call.arguments,
            }

    return {"role": message.role, "parts": list(parts())}


def _received(reply: Reply) -> Json:
    calls = [{"type": "tool_call", "name": c.name, "arguments": c.arguments} for c in reply.calls]
    ending = "length" if reply.cut_off else "tool_call" if calls else "stop"
    return {
        "role": "assistant",
        "parts": [*[_text(reply.text)] * bool(reply.text), *calls],
        "finish_reason": "content_filter" if reply.filtered else ending,
    }


def _text(content: str) -> Json:
    return {"type": "text", "content": content}
