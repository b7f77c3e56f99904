"""Rank turns for a query, by their words, neighbours, session and date.

The weights were chosen on the LoCoMo development set; docs/benchmarks.md has the method.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from agent.search.index import Term

# Turns are numbered in blocks, one to a session, so that arithmetic finds neighbours and sessions.
BLOCK, SESSION_TURNS = 64, 60
SEEDS = 200

NEARBY = {0: 1.0, 1: 0.5, 2: 0.5, -1: 0.4, -2: 0.25}  # a word's weight, by distance in turns
ANSWER = 0.8  # its weight in the next turn, if it occurs in a question
_REACH = sorted([(ANSWER, 1, True), *((share, step, False) for step, share in NEARBY.items())])
SESSION = 0.3
PERIOD = 5.0
QUESTION, OPENING, OTHER_SPEAKER = 0.8, 1.1, 0.5
TIME_WORD, TIME_WORD_WHEN_ASKED = 1.1, 1.5


class Row(NamedTuple):
    number: int
    offset: int
    speaker: str
    asks: bool
    ends_asking: bool
    has_time_word: bool  # it has a word such as "yesterday"


def candidates(terms: Sequence[Term], k: int) -> set[int]:
    """Choose the turns that score best by their own words, and the turns around them."""
    # Most have one of the words only, and of those only the newest can be among the best.
    count, contenders, seen = SEEDS + k, set[int](), set[int]()
    for place, term in enumerate(sorted(terms, key=lambda term: len(term.texts)), 1):
        contenders.update(seen & term.texts, term.in_order[-count:])
        seen.update(term.texts if place < len(terms) else ())
    own = dict.fromkeys(sorted(contenders, reverse=True), 0.0)
    for term in terms:
        for number in contenders & term.texts:
            own[number] += term.weight
    best = sorted(own, key=own.__getitem__, reverse=True)[:count]
    return {number + step for number in best for step in NEARBY}


def ranked(
    rows: Mapping[int, Row],
    terms: Iterable[Term],
    periods: Iterable[Term],
    speakers: Collection[str],
    *,
    asks_when: bool,
) -> list[int]:
    scores, sessions = dict.fromkeys(rows, 0.0), dict.fromkeys((n // BLOCK for n in rows), 0.0)
    nearby = {number - step for number in rows for step in NEARBY}
    asking = {number for number, row in rows.items() if row.asks}
    for term in terms:
        having, shares = term.texts & nearby, dict[int, float]()
        for share, step, only_questions in _REACH:  # a larger share replaces a smaller
            sources = having & asking if only_questions else having
            shares |= dict.fromkeys([number + step for number in sources], share)
        for number in shares.keys() & scores.keys():
            scores[number] += term.weight * shares[number]
        for session in sessions:
            if term.is_in(session * BLOCK, (session + 1) * BLOCK):
                sessions[session] += term.weight
    for period in periods:
        for number in period.texts & scores.keys():
            scores[number] += period.weight

    def score(number: int) -> tuple[float, int]:
        row = rows[number]
        value = scores[number] + SESSION * sessions[number // BLOCK]
        value *= QUESTION if row.ends_asking else 1
        value *= OPENING if number % BLOCK == 0 else 1
        value *= OTHER_SPEAKER if speakers and row.speaker not in speakers else 1
        value *= (TIME_WORD_WHEN_ASKED if asks_when else TIME_WORD) if row.has_time_word else 1
        return value, number

    return sorted(rows, key=score, reverse=True)
