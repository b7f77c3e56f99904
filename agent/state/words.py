"""Counts and lists as they are said to people and models."""

from collections.abc import Iterable

from agent.state.clean import one_line


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some_of(names: Iterable[str], most: int = 5, longest: int = 60) -> str:
    every = list(names)
    more = f" and {len(every) - most:,} more" if len(every) > most else ""
    return ", ".join(one_line(name, longest) for name in every[:most]) + more
