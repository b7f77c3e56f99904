"""The mock's chat replies, which only quote what was retrieved from memory."""

from collections.abc import Iterable, Sequence

from agent.llm.interface import Prompt, Quote
from agent.search.index import best_matches
from agent.search.words import is_question, keywords, sentences
from agent.state.clean import one_line

QUOTED = 3


def answer(prompt: Prompt) -> str:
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
    """A sentence that was said twice counts once, at its later place."""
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
