"""Putting a prompt together from parts, any of which may be empty."""

from collections.abc import Iterable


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
