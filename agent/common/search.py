"""Search by words: split text in any script, index it with FTS5, and rank the matches.

No word contains query syntax. The English word lists supplement the stemmer, and other languages
work without them.
"""

import json
import math
import re
import sqlite3
import unicodedata
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

STOP_WORDS = frozenset(
    """
    a about after again all also am an and any are as at be because been before being between both
    but by can could d did didn do does doesn doing don during each ever for from had has have
    having he her here hers herself him himself his how i if in into is isn it its just kind kinds
    ll m many me might more most much my myself no nor not of off on once only or other our ours
    out over own please re s same she should so some such t than that the their theirs them
    themselves then there these they this those through to too type types under until up us ve very
    was wasn we were what when where which while who whom whose why will with would you your yours
    """.split()
)
# Porter's stemmer takes off endings, and so misses these.
_IRREGULAR = """
    become became, begin began begun, break broke broken, bring brought, build built, buy bought,
    catch caught, child children kid kids, choose chose chosen, come came, draw drew drawn,
    drink drank, drive drove driven, eat ate eaten, fall fell fallen, feed fed, feel felt,
    fight fought, find found, fly flew flown, foot feet, forget forgot forgotten,
    freeze froze frozen, get got gotten, give gave given, go went gone goes, grow grew grown,
    hear heard, hide hid hidden, hold held, keep kept, know knew known, lead led, learn learnt,
    lose lost, make made, man men, mean meant, meet met, mouse mice, pay paid, person people,
    ride rode ridden, run ran, say said, see saw seen, seek sought, sell sold, send sent,
    shoot shot, show shown, sing sang sung, sit sat, sleep slept, speak spoke spoken, spend spent,
    stand stood, steal stole stolen, swim swam, take took taken, teach taught, tell told,
    think thought, throw threw thrown, understand understood, wake woke, wear wore worn, win won,
    woman women, write wrote written
"""
_BASE_FORMS = {
    form: base for base, *forms in map(str.split, _IRREGULAR.split(",")) for form in forms
}
MONTHS = """
    january february march april may june july august september october november december
""".split()
TIME_WORDS = frozenset(
    """
    ago yesterday today tonight tomorrow last next since recently week weeks weekend month months
    year years monday tuesday wednesday thursday friday saturday sunday summer winter
    """.split()
)
# A full stop after one of these, or after an initial, ends no sentence.
_ABBREVIATIONS = """
    Dr Mr Mrs Ms Prof St Mt Jr Sr No Fig Eq Inc Ltd approx vs al e.g i.e Ph.D
    Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec
""".split()
# After a comma, one of these starts a question that follows a statement.
_QUESTION_OPENERS = """
    can could would will should do does did is are am what when where who why how
""".split()
# Scripts that are written without spaces, and Hangul, which joins particles to its words.
_UNSPACED = re.compile(
    "([\u0e00-\u0eff\u0f00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
    "\uf900-\ufaff\U00020000-\U0003ffff]+)"
)
_NO_ABBREVIATION = "".join(rf"(?<!\b{re.escape(word)}\.)" for word in _ABBREVIATIONS)
_ENDS = (
    rf"""[.!?]{_NO_ABBREVIATION}(?<!\b[A-Z]\.)["')\]]*(?=\s)""",
    rf"[,;](?= (?:{'|'.join(_QUESTION_OPENERS)}) [^.!?\n]{{0,300}}\?)",
    "[\u3002\uff01\uff1f\u061f\u0964]+",
    "$",
)
_SENTENCE = re.compile(rf"\S.*?(?:{'|'.join(_ENDS)})", re.MULTILINE)
_ASKING = ("?", "\uff1f", "\u061f")
LONGEST_WORD = 60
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
        """Return whether any text in this range has the term."""
        place = bisect_left(self.in_order, start)
        return place < len(self.in_order) and self.in_order[place] < stop


class WordIndex:
    """Indexes numbered texts by their words. It finds the texts, and the caller ranks them."""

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
        for word in sorted(dict.fromkeys(asked), key=len, reverse=True)[:MOST_TERMS]:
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


def words(text: str) -> list[str]:
    folded = _fold(text)
    found = folded.split() if folded.isascii() else _with_pairs(folded)
    return [_BASE_FORMS.get(word, word)[:LONGEST_WORD] for word in found]


def keywords(text: str) -> list[str]:
    """Return the distinct words that say what a text is about."""
    return [word for word in dict.fromkeys(words(text)) if word not in STOP_WORDS]


def spaced(text: str) -> str:
    """Put a space on each side of every word, so that `in` finds a phrase by whole words."""
    apart = _UNSPACED.sub(lambda run: f" {' '.join(run[0])} ", _fold(text))
    return f" {' '.join(apart.split())} "


def sentences(text: str) -> Iterator[re.Match[str]]:
    return _SENTENCE.finditer(text)


def statements(text: str) -> list[str]:
    return [found[0] for found in sentences(text) if not is_question(found[0])]


def is_question(text: str) -> bool:
    return text.rstrip().endswith(_ASKING)


def best_matches(texts: Iterable[str], query: str, k: int, share: float = 0) -> list[int]:
    """Return the indexes of the best matches that have at least `share` of the top score."""
    with closing(sqlite3.connect(":memory:")) as db:
        index, sizes = WordIndex(db), []

        def measured(text: str) -> list[str]:
            sizes.append(len(found := words(text)))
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


class _Folding(dict[int, str]):
    """Maps each character for `str.translate`, and works that out when it first meets one."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        kind = unicodedata.category(character)
        if kind == "So":  # an emoji is a word of its own
            folded = f" {character} "
        elif 0x300 <= code <= 0x36F or 0xFE00 <= code <= 0xFE0F or kind == "Cf":
            folded = ""
        elif kind[0] not in "LNM":
            folded = " "
        else:  # Latin and Greek letters lose their accents
            folded = unicodedata.normalize("NFD", character)[0] if code < 0x400 else character
        self[code] = folded
        return folded


_FOLDING = _Folding()


def _fold(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().translate(_FOLDING)


def _with_pairs(text: str) -> Iterator[str]:
    for place, part in enumerate(_UNSPACED.split(text)):
        if place % 2:
            yield from part
            yield from map("".join, pairwise(part))
        else:
            yield from part.split()


def _idf(holding: int, total: int) -> float:
    return math.log(1 + (total - holding + 0.5) / (holding + 0.5))
