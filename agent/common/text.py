"""Prepare text for people and models: make it printable, shorten it, count it and join it."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

# Control characters, marks that reorder a line, and halves of characters.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
GENERATED_ID = re.compile(r"agent_\d{8}_\d{6}(-\d+)?")  # of an agent that the user did not name


def printable(text: str) -> str:
    """Spell out control characters, so that a command that is up for approval hides nothing."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def one_line(text: str, limit: int) -> str:
    return shorten(" ".join(text.split()), limit)


def both_ends(text: str, limit: int, gap: str = " … ") -> str:
    """Shorten a text in the middle. More of its end stays, since a log ends with its result."""
    if len(text) <= limit:
        return text
    kept = max(limit - len(gap), 3)
    return text[: kept // 3] + gap + text[kept // 3 - kept :]


def fair_share(sizes: Iterable[int], budget: int) -> int:
    """Return the largest size to which these can be cut so that together they fit the budget."""
    ordered = sorted(sizes)
    for place, size in enumerate(ordered):
        if size > (share := budget // (len(ordered) - place)):
            return share
        budget -= size
    return max(ordered, default=0)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def tally(statuses: Iterable[str] | Counter[str]) -> str:
    counts = Counter(statuses)
    each = (f"{count:,} {status.replace('_', ' ')}" for status, count in sorted(counts.items()))
    return f"{counted(counts.total(), 'item')}: {', '.join(each)}".removesuffix(": ")


def some_of(names: Iterable[str], max_names: int = 5, longest: int = 60) -> str:
    every = list(names)
    more = f" and {len(every) - max_names:,} more" if len(every) > max_names else ""
    return ", ".join(one_line(name, longest) for name in every[:max_names]) + more


def section(title: str, lines: Iterable[str]) -> str:
    body = "\n".join(lines)
    return body and f"{title}:\n{body}"


def sections(*parts: str | None) -> str:
    return "\n\n".join(filter(None, parts))


def fitting(lines: Iterable[str], budget: int, more: str | None = None) -> list[str]:
    """Keep the first lines that fit the budget, and add `more` if any were left out."""
    kept: list[str] = []
    for line in lines:
        budget -= len(line) + 1
        if budget < 0:
            return [*kept, more] if more else kept
        kept.append(line)
    return kept


def format_dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 0.1 or not amount else f"${amount:.2g}"


def format_spend(usage: Mapping[str, Any]) -> str:
    tokens = usage["input_tokens"] + usage["output_tokens"]
    cost = "" if usage["cost"] is None else f", {format_dollars(usage['cost'])}"
    return f"{usage['steps']:,} steps, {tokens:,} tokens{cost}"
