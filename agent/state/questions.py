"""A question that stands for several requests, and their numbers as `--request` takes them."""

import re
from collections.abc import Collection, Iterable
from itertools import groupby
from typing import Any

from agent.state.words import some_of

LONGEST_RANGE = 100_000


def as_one_question(requests: list[dict[str, Any]], text: str | None = None) -> str | None:
    """If all that wait are members of one sweep, one answer serves for them all.

    It starts with `text`, or else with the first request's question.
    """
    batches = {request["batch"] for request in requests}
    if len(requests) < 2 or len(batches) > 1 or None in batches:
        return None
    names = some_of((request["task_id"] for request in requests), 20)
    fate = "were cut off" if requests[0]["kind"] == "rerun" else "wait"
    return (
        f"{text or requests[0]['question']}\n{len(requests):,} commands of {batches.pop()} "
        f"{fate}, and one answer serves for all: {names}"
    )


def as_ranges(numbers: Iterable[int]) -> str:
    """Write numbers in the form `3-6,9`."""
    runs = groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    ranges = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{one[0]}-{one[-1]}" if one[1:] else str(one[0]) for one in ranges)


def from_ranges(text: str) -> set[int]:
    if not re.fullmatch(r"\d{1,9}(-\d{1,9})?(,\d{1,9}(-\d{1,9})?)*", text):
        raise ValueError("it takes a number, or several as in 3-6,9")
    ends = [list(map(int, part.split("-"))) for part in text.split(",")]
    if not all(0 <= one[-1] - one[0] < LONGEST_RANGE for one in ends):
        raise ValueError(f"a range goes upward, over {LONGEST_RANGE:,} numbers at most")
    return {number for one in ends for number in range(one[0], one[-1] + 1)}


def is_among(number: int, given: int | Collection[int] | None) -> bool:
    """Return whether a request is one that `--request` names. Without that flag, any is."""
    return number in given if isinstance(given, Collection) else given in (None, number)
