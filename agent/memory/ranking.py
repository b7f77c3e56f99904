"""Rank turns for a query, by their words, neighbours, session and date.

The weights were chosen on the LoCoMo development set; docs/benchmarks.md has the method.
"""

import heapq
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from agent.search.index import Term

# Turns are numbered in blocks, one to a session, so that arithmetic finds neighbours and sessions.
BLOCK, SESSION_TURNS = 64, 60
SEEDS = 200

NEARBY = {0: 1.0, 1: 0.5, 2: 0.5, -1: 0.4, -2: 0.25}  # a word's weight, by distance in turns
ANSWER = 0.8  # its weight in the next turn, if it occurs in a question
SESSION = 0.3
PERIOD = 5.0
QUESTION, OPENING, OTHER_SPEAKER = 0.8, 1.1, 0.5
TIME_WORD, TIME_WORD_WHEN_ASKED = 1.1, 1.5


class Row(NamedTuple):
    offset: int
    speaker: str
    asks: bool
    ends_asking: bool
    has_time_word: bool  # it has a word such as "yesterday"


def candidates(terms: Iterable[Term], k: int) -> set[int]:
    """The turns that do best by their own words, and those around them."""
    own: dict[int, float] = {}
    for term in terms:
        for number in term.texts:
            own[number] = own.get(number, 0) + term.weight
    best = heapq.nlargest(SEEDS + k, sorted(own, reverse=True), key=own.__getitem__)
    return {number + step for number in best for step in NEARBY}


def ranked(
    rows: Mapping[int, Row],
    terms: Iterable[Term],
    periods: Iterable[Term],
    speakers: Collection[str],
    *,
    asks_when: bool,
) -> list[int]:
    scores: Counter[int] = Counter()
    sessions: Counter[int] = Counter()
    nearby = {number - step for number in rows for step in NEARBY}
    for term in terms:
        weights: dict[int, float] = {}
        for number in term.texts & nearby:
            asks = number in rows and rows[number].asks
            for step, share in NEARBY.items():
                weight = term.weight * (ANSWER if asks and step == 1 else share)
                if weight > weights.get(number + step, 0):
                    weights[number + step] = weight
        scores.update(weights)
        sessions.update(dict.fromkeys({number // BLOCK for number in term.texts}, term.weight))
    for period in periods:
        scores.update(dict.fromkeys(period.texts & nearby, period.weight))

    def score(number: int) -> tuple[float, int]:
        row = rows[number]
        value = scores[number] + SESSION * sessions[number // BLOCK]
        value *= QUESTION if row.ends_asking else 1
        value *= OPENING if number % BLOCK == 0 else 1
        value *= OTHER_SPEAKER if speakers and row.speaker not in speakers else 1
        value *= (TIME_WORD_WHEN_ASKED if asks_when else TIME_WORD) if row.has_time_word else 1
        return value, number

    return sorted(rows, key=score, reverse=True)
