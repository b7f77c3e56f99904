"""Test an agent with no server."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic_core import to_json

from agent.common.errors import Pause, UsageError
from agent.common.text import one_line, shorten
from agent.llm import chat_completions
from agent.llm.interface import Prompt, RawCall, Reply, Traits
from agent.llm.providers import SCRIPTED, Model

__all__ = ["ScriptedModel"]

_ScriptedCall = tuple[str, Mapping[str, Any]]


class ScriptedModel(Model):
    """This model gives its replies in order: text, `(tool name, arguments)`, or a list of calls.

    `requests` has what each reply answered, as a Chat Completions request. A script need not hold
    a goal's plan, a chat's facts or a summary: the goal is then one task, and there are no facts.
    """

    def __init__(self, replies: Iterable[str | _ScriptedCall | Sequence[_ScriptedCall]]) -> None:
        super().__init__("scripted")
        if isinstance(replies, str):
            raise UsageError("ScriptedModel takes a list of replies, and not one text.")
        self._replies = [_as_reply(one, number) for number, one in enumerate(replies, 1)]
        self.requests: list[dict[str, Any]] = []

    async def ask(self, prompt: Prompt) -> Reply:
        left = self._replies[len(self.requests) :]
        if (text := _unscripted(prompt, left[0].text if left else "")) is not None:
            return Reply(text, input_tokens=0, output_tokens=0)
        if not left:
            raise Pause(
                "model",
                f"The ScriptedModel has given all {len(self._replies)} of its replies, and was "
                f"asked again: {one_line(prompt.messages[-1].content, 300)}",
            )
        self.requests.append(json.loads(json.dumps(chat_completions.request(prompt, SCRIPTED))))
        if prompt.on_text:
            for word in re.findall(r"\s*\S+", left[0].text):
                prompt.on_text(word)
        return left[0]

    async def traits(self) -> Traits:
        return Traits(100_000)


def _unscripted(prompt: Prompt, next_text: str) -> str | None:
    """Answer a request that the script need not hold, or return None to use the script."""
    is_json = next_text.lstrip().startswith("{")
    match prompt.purpose:
        case "plan" if not (is_json and '"tasks"' in next_text):
            return json.dumps({"tasks": [shorten(prompt.goal, 4000)]})
        case "facts" if not (is_json and '"facts"' in next_text):
            return '{"facts": []}'
        case "summary":
            return "A ScriptedModel makes no summary."
    return None


def _as_reply(given: object, number: int) -> Reply:
    match given:
        case str():
            return Reply(given)
        case (str(name), Mapping() as arguments):
            return Reply(calls=[RawCall(name, to_json(dict(arguments)).decode())])
        case [*parts] if parts and all(isinstance(part, tuple | list) for part in parts):
            return Reply(calls=[call for part in parts for call in _as_reply(part, number).calls])
    raise UsageError(
        f"Reply {number} of the ScriptedModel is not text, a (tool name, arguments) pair, or a "
        f"list of such pairs: {one_line(repr(given), 200)}"
    )
