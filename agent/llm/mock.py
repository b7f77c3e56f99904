"""Stand in for a model, by fixed rules. The mock calls the real tools, so its figures are true."""

import json
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence

from agent.common.search import STOP_WORDS, best_matches, is_question, keywords, sentences
from agent.common.text import one_line
from agent.common.threads import Clock
from agent.llm.interface import Prompt, Quote, RawCall, Reply, Traits

# A script yields a call and is sent its result. It is replayed from the start for each reply.
_Script = Generator[RawCall, str, str]
_MATCHING_FILE = re.compile(r"^(\S.*): ([\d,]+) matching lines?$", re.MULTILINE)
_MATCHING_LINE = re.compile(r"^  line \d+: (.*)$", re.MULTILINE)
QUOTED = 3


class MockModel:
    def __init__(self, delay: float, clock: Clock) -> None:
        self._delay, self._clock = delay, clock

    async def ask(self, prompt: Prompt) -> Reply:
        await self._clock.sleep(self._delay)
        reply = Reply(input_tokens=0, output_tokens=0)
        if prompt.purpose == "plan":
            reply.text = json.dumps({"tasks": [{"description": task} for task in TASKS]})
        elif prompt.purpose == "step":
            reply.calls = [_next_call(prompt)]
        elif prompt.purpose == "chat":
            reply.text = _chat_answer(prompt)
        return reply

    async def traits(self) -> Traits:
        return Traits(100_000)


def _next_call(prompt: Prompt) -> RawCall:
    script = TASKS[prompt.task](prompt.goal)
    results = [message.content for message in prompt.messages if message.role == "tool"]
    try:
        call = next(script)
        while results:
            result = results.pop(0)
            if result.startswith("Error:") and call.name != "read_file":
                return _call("mark_task_failed", reason=f"{call.name} failed. {result}")
            call = script.send(result)
    except StopIteration as end:
        if "Noted." in results:  # it has ended this task before
            return _call("mark_task_failed", reason="The check failed, and a mock cannot fix it.")
        return _call("mark_task_complete", result=end.value)
    return call


def _call(name: str, **arguments: object) -> RawCall:
    return RawCall(name, json.dumps(arguments))


def _words(goal: str) -> list[str]:
    words = dict.fromkeys(re.findall(r"\w+", goal.lower()))
    keywords = [word for word in words if len(word) > 2 and word not in STOP_WORDS]
    return (keywords or list(words))[:3]


def _survey(goal: str) -> _Script:
    listing = yield _call("list_files")
    summary = f"The workspace holds {listing.splitlines()[0]}"
    yield _call("remember_finding", key="workspace", value=summary)
    return summary


def _search(goal: str) -> _Script:
    lines: Counter[str] = Counter()
    reports = []
    for word in _words(goal):
        found = yield _call("search_files", text=word)
        reports.append(f"{word!r}: {found.splitlines()[0]}")
        counts = _MATCHING_FILE.findall(found)
        lines.update({path: int(count.replace(",", "")) for path, count in counts})
    yield _call("remember_finding", key="best_matches", value=[p for p, _ in lines.most_common(2)])
    return " ".join(reports) or "The goal has no words to search for."


def _read(goal: str) -> _Script:
    paths = json.loads((yield _call("recall_finding", key="best_matches")))
    for path in paths:
        text = yield _call("read_file", path=path)
        if text.startswith("Error:"):  # search_files also reads what is not UTF-8
            pattern = "|".join(_words(goal))
            found = yield _call("search_files", text=pattern, path=path, regex=True)
            text = "\n".join(_MATCHING_LINE.findall(found))
        lines = text.splitlines()
        matching = (line for line in lines if any(word in line.lower() for word in _words(goal)))
        quote = one_line(next(matching, lines[0] if lines else ""), 160)
        yield _call("remember_finding", key=path, value=quote)
    return f"Stored a line from {' and '.join(paths)}." if paths else "No file matches the goal."


def _sum_up(goal: str) -> _Script:
    workspace = yield _call("recall_finding", key="workspace")
    paths = json.loads((yield _call("recall_finding", key="best_matches")))
    verdict = f"The best matches are {' and '.join(paths)}." if paths else "None matches the goal."
    return f"{workspace} {verdict}"


TASKS: dict[str, Callable[[str], _Script]] = {
    "Survey the workspace": _survey,
    "Search the workspace for the goal's words": _search,
    "Read the best matches and store findings": _read,
    "Sum up what was found": _sum_up,
}


def _chat_answer(prompt: Prompt) -> str:
    """Reply in a chat, only by quoting what was retrieved from memory."""
    wanted = keywords(prompt.task)
    parts = _sentences(quote for quote in prompt.recalled if quote.text != prompt.task)
    stated = [part for part in parts if not is_question(part.text)]
    found = _best(stated, wanted) or _best(parts, wanted)
    lines = _lines(found)
    # Where the quotes leave words of the message unanswered, the latest topic may be what is meant.
    if not found or set(wanted).difference(*(keywords(quote.text) for quote in found)):
        latest = [one for one in prompt.latest if one not in found and one.text != prompt.task]
        if latest:
            lines += ["Where we left off:", *_lines(latest)]
    if lines:
        return "\n".join(lines)
    return "I remember nothing about that." if is_question(prompt.task) else "Noted."


def _sentences(quotes: Iterable[Quote]) -> list[Quote]:
    """Split quotes into sentences. One that was said twice counts once, at its later place."""
    parts: dict[str, Quote] = {}
    for quote in quotes:
        for text in [quote.text] if quote.whole else [m[0] for m in sentences(quote.text)]:
            parts.pop(text, None)
            parts[text] = quote._replace(text=text)
    return list(parts.values())


def _best(parts: Sequence[Quote], wanted: list[str]) -> list[Quote]:
    places = best_matches((part.text for part in parts), " ".join(wanted), QUOTED, share=0.6)
    return [parts[place] for place in sorted(places, reverse=True)]


def _lines(quotes: Iterable[Quote]) -> list[str]:
    return [f'{quote.source}: "{one_line(quote.text, 300)}"' for quote in quotes]
