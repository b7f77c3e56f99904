"""An inverted index of numbered texts. FTS5 finds the words, and ranking is left to the caller."""

import json
import math
import sqlite3
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property

from agent.search.words import keywords, sentences, words

MOST_TERMS = 24  # of a query
MOST_POSTINGS = 15_000  # of a word: a word this common says little, so only the newest count
STEM = 5  # letters that two forms of one word are taken to share
PREFIX_WEIGHT = 0.6  # the weight of such a form


@dataclass(frozen=True)
class Term:
    weight: float
    in_order: list[int]  # the numbers of the texts that have it

    @cached_property
    def texts(self) -> set[int]:
        return set(self.in_order)

    def is_in(self, start: int, stop: int) -> bool:
        """Say whether any text in this range has the term."""
        place = bisect_left(self.in_order, start)
        return place < len(self.in_order) and self.in_order[place] < stop


class WordIndex:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        # `ascii` splits at our spaces alone, so one of our words is always one token.
        db.execute(
            "CREATE VIRTUAL TABLE IF NOT EXISTS words USING "
            "fts5(body, content='', detail=none, columnsize=0, tokenize='porter ascii')"
        )

    def add(self, texts: Iterable[tuple[int, Iterable[str]]]) -> None:
        rows = ((number, " ".join(found)) for number, found in texts)
        self._db.executemany("INSERT INTO words(rowid, body) VALUES (?, ?)", rows)

    def terms(self, asked: Sequence[str], total: int, *, beside: str | None = None) -> list[Term]:
        """Find the texts with each word, and with `beside` if given. Rare words weigh more."""
        terms = []
        for word in _longest(asked):
            found = self.having(f'"{word}"', beside)
            if found:
                terms.append(Term(_idf(len(found), total), found))
            # Typos, and endings that the stemmer does not know, as in most languages.
            if len(word) >= STEM and word.isalpha() and len(found) < MOST_POSTINGS // 10:
                start = word[: max(min(STEM, len(word) - 1), len(word) - 3)]
                alike = self.having(f'"{start}"*', beside)
                if more := sorted(set(alike).difference(found)):
                    terms.append(Term(_idf(len(alike), total) * PREFIX_WEIGHT, more))
        return terms

    def having(self, phrase: str, beside: str | None = None) -> list[int]:
        match = f'({phrase}) AND "{beside}"' if beside else phrase
        newest = "SELECT rowid AS n FROM words WHERE words MATCH ? ORDER BY rowid DESC LIMIT ?"
        query = f"SELECT json_group_array(n) FROM ({newest})"
        return sorted(json.loads(self._db.execute(query, (match, MOST_POSTINGS)).fetchone()[0]))


def best_matches(texts: Iterable[str], query: str, k: int, share: float = 0) -> list[int]:
    """Return the indexes of the best matches that have at least `share` of the top score."""
    with closing(sqlite3.connect(":memory:")) as db:
        index, sizes = WordIndex(db), []

        def measured(text: str) -> list[str]:
            found = words(text)
            sizes.append(len(found))
            return found

        index.add(enumerate(map(measured, texts)))
        scores: Counter[int] = Counter()
        for term in index.terms(keywords(query) or words(query), len(sizes)):
            scores.update(dict.fromkeys(term.texts, term.weight))
    least = share * max(scores.values(), default=0)
    good = (place for place, score in scores.items() if score >= least)
    return sorted(good, key=lambda place: (-scores[place], sizes[place], -place))[:k]


def excerpt(text: str, query: str, size: int) -> str:
    """Cut a long text to the part that starts at the sentence which best matches the query."""
    if len(text) <= size:
        return text
    parts = list(sentences(text))
    best = best_matches((part[0] for part in parts), query, 1)
    start = min(parts[best[0]].start(), len(text) - size + 1) if best else 0
    return ("…" if start else "") + text[start : start + size]


def _longest(asked: Sequence[str]) -> list[str]:
    return sorted(dict.fromkeys(asked), key=len, reverse=True)[:MOST_TERMS]


def _idf(holding: int, total: int) -> float:
    return math.log(1 + (total - holding + 0.5) / (holding + 0.5))
