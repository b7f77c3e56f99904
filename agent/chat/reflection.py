"""Ask a model for facts and a summary after a turn, and check its answers."""

from collections.abc import Sequence
from datetime import datetime

from pydantic import BaseModel

from agent.llm.interface import Prompt, Reply
from agent.llm.schema_calls import loads_reply
from agent.memory.briefing import turn_line
from agent.memory.history import ChatSummary, Fact, Turn
from agent.memory.notes import Notes
from agent.search.words import spaced, statements
from agent.state.clean import shorten
from agent.state.model import Message
from agent.state.prose import fitting, section, sections

SUMMARY_EVERY = 12  # turns
LONGEST_SUMMARY, LONGEST_KEY, LONGEST_VALUE = 2000, 60, 200
MOST_FACTS_PER_TURN = 10

EXTRACT = """\
List the lasting facts that the user's message states about them, their work or their plans. \
Copy each value from the message word for word. If the message changes a known fact, use that \
fact's key. If it states none, give an empty list.
Reply with JSON alone: {"facts":[{"key":"...","value":"..."}]}"""
SUMMARISE = (
    "Sum up this user's conversations in under 150 words: what they are doing, what was decided, "
    "and what is still open. Keep names, numbers and dates. Reply with the summary alone."
)


class _Pair(BaseModel, json_schema_extra={"additionalProperties": False}):
    key: str
    value: str


class _Extracted(BaseModel):
    facts: list[_Pair]


_SCHEMA = {
    "type": "object",
    "properties": {"facts": {"type": "array", "items": _Pair.model_json_schema()}},
    "required": ["facts"],
    "additionalProperties": False,
}


def ask_for_facts(turns: Sequence[Turn], notes: Notes, room: int) -> Prompt | None:
    """It sees the user's statements alone: a model finds "facts" in questions and in replies."""
    if not (stated := " ".join(text for turn in turns for text in statements(turn.text))):
        return None
    known = fitting((f"- {fact.key}: {fact.value}" for fact in reversed(notes.facts)), room // 4)
    system = sections(EXTRACT, section("Known facts", known))
    return Prompt("facts", system, [_user_message(shorten(stated, room // 2))], schema=_SCHEMA)


def facts_in(reply: Reply, turns: Sequence[Turn], known: Sequence[Fact]) -> list[Fact]:
    """Those whose value occurs in a statement by the user. ValueError for an unusable reply."""
    pairs = _Extracted.model_validate(loads_reply(reply.text)).facts[:MOST_FACTS_PER_TURN]
    facts, as_typed = {}, {spaced(fact.key).strip(): fact.key for fact in known}
    for turn in turns:
        for quote in statements(turn.text):  # in order, so that the later of two values wins
            words = spaced(quote)
            for key, value in ((spaced(pair.key).strip(), pair.value.strip()) for pair in pairs):
                usable = 0 < len(key) <= LONGEST_KEY and len(value) <= LONGEST_VALUE
                if usable and spaced(value).strip() and spaced(value) in words:
                    key = as_typed.get(key, key)  # a person may have written it by hand
                    facts[key] = Fact(at=turn.at, key=key, value=value, quote=shorten(quote, 1000))
    current = {fact.key: fact.value for fact in known}
    return [fact for fact in facts.values() if current.get(fact.key) != fact.value]


def ask_for_summary(notes: Notes, room: int) -> Prompt | None:
    if notes.unsummarised < SUMMARY_EVERY or not notes.recent:
        return None
    turns = notes.recent[-notes.unsummarised :]
    text = sections(
        section("The summary so far", [shorten(notes.summary_text, room // 4)]),
        section("Said since", (turn_line(t, "", room // 2 // len(turns)) for t in turns)),
    )
    return Prompt("summary", SUMMARISE, [_user_message(text)])


def summary_in(reply: Reply, now: datetime) -> ChatSummary:
    if reply.cut_off or not 0 < len(reply.text.strip()) <= LONGEST_SUMMARY:
        raise ValueError("it was empty, cut off or too long")
    return ChatSummary(at=now, text=reply.text.strip())


def _user_message(text: str) -> Message:
    return Message(task_id=None, role="user", content=text)
