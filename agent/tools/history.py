"""The model's search of its own past, of which its prompt holds only the end."""

import heapq
import re
import string

from agent.search.index import excerpt
from agent.search.words import keywords, words
from agent.state import events as ev
from agent.state.clean import as_text, one_line
from agent.tools.context import BuiltinContext
from agent.tools.declare import tool
from agent.tools.outputs import Excerpt

HITS = 8
LONGEST = 600
STEM = 5
_CALL_ID = re.compile(r"c\d{8,}")


@tool(repeatable=True)
def search_history(context: BuiltinContext, text: str) -> str:
    """Search all your earlier steps, also those no longer shown."""
    if _CALL_ID.fullmatch(call_id := text.strip()):  # as a masked result gives it
        for event in context.past(lambda line: call_id in line):
            if isinstance(event, ev.CallFinished) and event.call_id == call_id:
                return Excerpt(event.content)
    wanted = [word for word in text.casefold().split() if keywords(word) or not words(word)]
    wanted = [
        _stem(word.strip(string.punctuation) or word) for word in wanted or text.casefold().split()
    ][:12]

    def fit(said: str) -> int:
        folded = said.casefold()
        return sum(word in folded for word in wanted)

    best: list[tuple[int, int, ev.Event, str]] = []  # a heap, with the worst hit first

    def may_beat_the_worst(line: str) -> bool:
        return fit(line.replace('\\"', '"').replace("\\\\", "\\")) > (
            best[0][0] if len(best) == HITS else 0
        )

    for age, event in enumerate(context.past(may_beat_the_worst)):
        said = _text_of(event)
        if (score := fit(said)) and all(said != hit[3] for hit in best):
            push = heapq.heappush if len(best) < HITS else heapq.heappushpop
            push(best, (score, -age, event, said))
    lines = (
        f"- {event.at:%Y-%m-%d %H:%M} UTC: {one_line(excerpt(said, text, LONGEST), LONGEST)}"
        for _, _, event, said in sorted(best, reverse=True)
    )
    return "\n".join(lines) or "Nothing in your history has those words."


def _stem(word: str) -> str:
    return word[: max(STEM, len(word) - 2)] if word.isalpha() else word


def _text_of(event: ev.Event) -> str:
    match event:
        case ev.CallFinished(name=name, content=content) if name != "search_history":
            return f"{name} returned: {content}"
        case ev.Replied(message=message):
            calls = (c for c in message.calls if c.name != "search_history")
            called = " ".join(f"{call.name}({as_text(call.arguments)})" for call in calls)
            return f"{message.content} {called}".strip()
        case ev.TaskFinished(task_id=name, status=status, result=result):
            return f"Task {name} {status}: {result}"
        case ev.Checked(command=command, output=output):
            return f"The check `{command}` printed: {output}"
        case ev.TaskRetried(task_id=name, result=result):
            return f"Task {name} failed: {result}"
        case ev.Told(text=text):
            return f"The person told you: {text}"
    return ""
