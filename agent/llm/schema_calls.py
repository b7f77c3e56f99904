"""Let a model with no native tool calls make them: its whole reply is the call, as JSON."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from agent.common.documents import loose_json
from agent.common.text import as_text, shorten
from agent.llm.interface import Json, Prompt, RawCall, Reply
from agent.llm.schemas import for_grammar, is_external, portable_tools
from agent.state.model import Message

_FENCE = re.compile(r"\A```\w*|```\Z")
_INSTRUCTION = (
    'Reply with one tool call as JSON and nothing else: {"call":{"name":...,"arguments":{...}}}'
)
_NEXT = (
    "Your task: {}\n"
    "If that is done now, call mark_task_complete with the answer. If not, take the next step."
)
# A small model follows an example where it ignores a rule: without one it never ends a task.
_EXAMPLES: list[tuple[str, list[tuple[str, Json, str]]]] = [
    (
        "Copy the author's name from book.txt into author.txt.",
        [
            ("read_file", {"path": "book.txt"}, "Title: Rivers\nAuthor: Ito"),
            ("write_file", {"path": "author.txt", "content": "Ito"}, "Wrote author.txt."),
            ("mark_task_complete", {"result": "Wrote Ito to author.txt."}, ""),
        ],
    ),
    (
        "Run `sh count.sh -q` and say what it prints.",
        [
            ("run_command", {"command": "sh count.sh -q"}, "exit code 2\nusage: count.sh [-s]"),
            ("run_command", {"command": "sh count.sh -s"}, "exit code 0\n12"),
            ("mark_task_complete", {"result": "It prints 12."}, ""),
        ],
    ),
    (
        "What is the area of the room in room.txt?",
        [
            ("read_file", {"path": "room.txt"}, "3.5 by 6 m"),
            ("run_command", {"command": "python3 -c 'print(3.5*6)'"}, "exit code 0\n21.0"),
            ("mark_task_complete", {"result": "21.0 square metres."}, ""),
        ],
    ),
    (
        "Where is the word ferry used?",
        [
            ("search_files", {"text": "ferry"}, "found in 1 of 4 files.\ntrip.md: 1 matching line"),
            ("mark_task_complete", {"result": "In trip.md."}, ""),
        ],
    ),
    (
        "What does tea cost, going by menu.txt?",
        [
            ("read_file", {"path": "menu.txt"}, "Coffee 3\nJuice 4"),
            ("mark_task_failed", {"reason": "menu.txt has no price for tea."}, ""),
        ],
    ),
    (
        "When does the shop close, going by hours.txt?",
        [
            ("read_file", {"path": "hours.txt"}, "Opens at 9.\nCloses at 17."),
            ("mark_task_complete", {"result": "The shop closes at 17."}, ""),
        ],
    ),
]
EXAMPLES_SIZE = 2 * len(str(_EXAMPLES))  # about, with the words around them


def rewrite(prompt: Prompt) -> Prompt:
    listing = "\n".join(map(_signature, prompt.tools))
    options, definitions = [], Json()
    for tool in prompt.choices or portable_tools(prompt.tools):
        arguments = for_grammar(tool["parameters"])
        definitions |= arguments.pop("$defs", {})  # a reference starts from the top
        name = {"type": "string", "enum": [tool["name"]]}
        options.append(_object(name=name, arguments=arguments))
    return replace(
        prompt,
        # The tools come first, so that a server's cache of them serves every task.
        system=f"Tools:\n{listing}\n\n{prompt.system}\n\n{_INSTRUCTION}",
        messages=[*_examples(prompt.tools), *_as_plain_messages(prompt.messages, prompt.task)],
        tools=(),
        schema=_object(call={"anyOf": options}) | ({"$defs": definitions} if definitions else {}),
    )


def read(reply: Reply) -> Reply:
    """Take a reply for a call only if that is all of it, in strict JSON, since it will run."""
    reply = replace(reply, native=None)
    try:
        found = json.loads(_FENCE.sub("", reply.text.strip()), strict=False)
    except (ValueError, RecursionError):
        return reply
    match found.get("call", found) if isinstance(found, dict) else None:
        case {"name": str(name), **rest} if not reply.calls:
            return replace(
                reply, text="", calls=[RawCall(name, as_text(rest.get("arguments") or {}))]
            )
    return reply


def loads_reply(text: str, key: str) -> object:
    """Parse a plan or facts, which may stand in a fence or in prose, and may be written loosely.

    A bare list is put under `key`. JSON that is cut off, or several objects, raise ValueError.
    """
    text = _FENCE.sub("", text.strip())
    start, end = text.find("{"), text.rfind("}") + 1
    if text[:start].rstrip().endswith("["):  # a list of objects
        start, end = text.rfind("[", 0, start), text.rfind("]") + 1
    if start >= 0 and "{" not in text[end:]:
        text = text[start:end]
    try:
        try:
            found = json.loads(text, strict=False)  # which is much faster
        except ValueError:
            found = loose_json(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return {key: found} if isinstance(found, list) else found


def tight(value: object) -> str:
    """Write JSON without spaces: a small model copies them, and its grammar garbles the rest."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def looks_like_a_call(text: str, tools: Sequence[Json]) -> bool:
    names = "|".join(re.escape(tool["name"]) for tool in tools)
    return bool(re.search(rf"""<tool_call|["'=]({names})["'>]|\b({names})\s*[({{]""", text))


def _signature(tool: Json) -> str:
    parameters = tool["parameters"]
    required = parameters.get("required", ())
    names = (name if name in required else f"{name}?" for name in parameters.get("properties", ()))
    line = f"- {tool['name']}({', '.join(names)}): {' '.join(tool['description'].split())}"
    # A server uses the reply's schema as a grammar, and does not show it to the model.
    return f"{line} Arguments: {tight(parameters)}" if is_external(tool) else line


def _object(**properties: Json) -> Json:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def _examples(tools: Sequence[Json]) -> Iterator[Message]:
    offered = {tool["name"] for tool in tools}
    for task, steps in _EXAMPLES:
        if offered.issuperset(name for name, _, _ in steps):
            yield _message("user", f"An example, which is no part of your goal. Your task: {task}")
            for name, arguments, result in steps:
                yield _call(name, arguments)
                if result:
                    yield _result(name, result, task)


def _as_plain_messages(messages: Sequence[Message], task: str) -> Iterator[Message]:
    calls = {call.id: call for message in messages for call in message.calls}
    for message in messages:
        if message.call_id in calls:
            call = calls[message.call_id]
            yield _call(call.name, call.arguments)
            yield _result(call.name, message.content, task)
        elif not message.calls:
            yield replace(message, native=None)


def _call(name: str, arguments: Json) -> Message:
    return _message("assistant", tight({"call": {"name": name, "arguments": arguments}}))


def _result(name: str, content: str, task: str) -> Message:
    return _message("user", f"Result of {name}:\n{content}\n\n{_NEXT.format(shorten(task, 300))}")


def _message(role: Literal["user", "assistant"], content: str) -> Message:
    return Message(task_id=None, role=role, content=content)
