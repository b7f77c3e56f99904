"""Counts and lists as they are said to people and models."""

from collections import Counter
from collections.abc import Iterable

from agent.state.clean import one_line


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def tally(statuses: Iterable[str] | Counter[str]) -> str:
    counts = Counter(statuses)
    each = (f"{count:,} {status.replace('_', ' ')}" for status, count in sorted(counts.items()))
    return f"{counted(counts.total(), 'item')}: {', '.join(each)}".removesuffix(": ")


def some_of(names: Iterable[str], most: int = 5, longest: int = 60) -> str:
    every = list(names)
    more = f" and {len(every) - most:,} more" if len(every) > most else ""
    return ", ".join(one_line(name, longest) for name in every[:most]) + more
