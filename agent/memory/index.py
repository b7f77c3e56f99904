"""`index.sqlite` is a disposable index that ranks turns by words, neighbours, session and date.

It is opened only under the user's lock. So it needs no WAL and no lock of SQLite's own, either of
which can fail on a shared filesystem.
"""

import json
import re
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import date
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from agent.common import search
from agent.common.search import MONTHS, TIME_WORDS, Term, WordIndex, words
from agent.memory.records import ASSISTANT, TOOLS, USER, Bookmark, HistoryFile, Turn

VERSION = 1  # of the tables, and of how text becomes words
SESSION_GAP = 3 * 3600
STATEMENT = "§told"  # marks a turn in which the user states something
_TABLES = """
    CREATE TABLE IF NOT EXISTS turns(
        number INTEGER PRIMARY KEY, offset, speaker, asks, ends_asking, timely);
    CREATE TABLE IF NOT EXISTS speakers(name PRIMARY KEY);
    CREATE TABLE IF NOT EXISTS covered(version PRIMARY KEY, offset, crc, turns, number, time);
"""
# Turns are numbered in blocks, one to a session, so that arithmetic finds neighbours and sessions.
BLOCK = 64
SESSION_TURNS = 60
# The weights were chosen on the LoCoMo development set; docs/benchmarks.md has the method.
SEEDS = 200
NEARBY = {0: 1.0, 1: 0.5, 2: 0.5, -1: 0.4, -2: 0.25}  # a word's weight, by distance in turns
ANSWER = 0.8  # its weight in the next turn, if it occurs in a question
_REACH = sorted([(ANSWER, 1, True), *((share, step, False) for step, share in NEARBY.items())])
SESSION = 0.3
PERIOD = 5.0
QUESTION = 0.8
OPENING = 1.1
OTHER_SPEAKER = 0.5
TIME_WORD = 1.1
TIME_WORD_WHEN_ASKED = 1.5
DAYS_AROUND = range(-1, 8)  # people mention a day up to a week later
_DAY = r"(\d{1,2})(?:st|nd|rd|th)?\b"
_WRITTEN = re.compile(
    rf"\b(?:{_DAY} (?:of )?)?({'|'.join(MONTHS)})\b(?: {_DAY})?(?:,? ?(\d{{4}}))?", re.IGNORECASE
)
_ISO = re.compile(r"\b(\d{4})-(\d\d)(?:-(\d\d))?\b")


class _Row(NamedTuple):
    number: int
    offset: int
    speaker: str
    asks: bool
    ends_asking: bool
    has_time_word: bool  # it has a word such as "yesterday"


class Hit(NamedTuple):
    turn: Turn
    before: Turn | None  # in its session, if context was asked for


class TurnIndex:
    _total: int
    _number: int  # of the last turn
    _time: float

    def __init__(self, db: sqlite3.Connection, history: HistoryFile) -> None:
        self._db, self._history, self._words = db, history, WordIndex(db)
        covered = db.execute("SELECT * FROM covered").fetchone() or (VERSION, 0, 0, 0, -1, 0)
        version, offset, crc, self._total, self._number, self._time = covered
        if version != VERSION or not history.reaches(Bookmark(offset=offset, crc=crc)):
            raise sqlite3.DatabaseError("The index does not match the history.")
        if (end := history.end).offset > offset:
            turns = ((at, one) for at, one in history.records(offset) if isinstance(one, Turn))
            while batch := list(islice(turns, 2000)):
                self._add(batch)
            covered = (VERSION, end.offset, end.crc, self._total, self._number, self._time)
            db.execute("REPLACE INTO covered VALUES (?, ?, ?, ?, ?, ?)", covered)

    def search(self, query: str, k: int, *, statements_only: bool, context: bool) -> list[Hit]:
        """Find the best turns. `statements_only` keeps those in which the user states the words."""
        said, beside = words(query), STATEMENT if statements_only else None
        known = {name for (name,) in self._db.execute("SELECT name FROM speakers")}
        speakers = speakers_named(known, set(said))
        names = {word for speaker in speakers for word in words(speaker)}
        significant = search.keywords(query)
        asked = [word for word in significant if word not in names] or significant or said
        terms = self._words.terms(asked, self._total, beside=beside)
        periods = [
            Term(PERIOD, self._words.having(" OR ".join(f'"{m}"' for m in days), beside))
            for days in _periods_in(query)
        ]
        rows = self._rows(_candidates([*terms, *periods], k))
        asks_when = "when" in said or said[:2] == ["how", "long"]
        numbers = _ranked(rows, terms, periods, speakers, asks_when=asks_when)
        if statements_only:
            numbers = [n for n in numbers if any(n in term.texts for term in (*terms, *periods))]
        before = self._rows({number - 1 for number in numbers[:k]}) if context else {}
        return [
            Hit(self._turn(rows[n]), self._turn(before[n - 1]) if n - 1 in before else None)
            for n in numbers[:k]
        ]

    def _turn(self, row: _Row) -> Turn:
        if (turn := self._history.turn_at(row.offset)) is None:
            raise sqlite3.DatabaseError("The index does not match the history.")
        return turn

    def _add(self, batch: list[tuple[int, Turn]]) -> None:
        rows, texts = [], []
        for offset, turn in batch:
            time, found = turn.at.timestamp(), words(turn.text)
            self._number += 1
            if abs(time - self._time) > SESSION_GAP or self._number % BLOCK == SESSION_TURNS:
                self._number += -self._number % BLOCK
            self._time, self._total = time, self._total + 1
            asks, ends_asking = "?" in turn.text, search.is_question(turn.text)
            has_time_word = not TIME_WORDS.isdisjoint(found)
            rows.append((self._number, offset, turn.speaker, asks, ends_asking, has_time_word))
            flags = [STATEMENT] if turn.speaker == USER and search.statements(turn.text) else []
            month = f"§m{turn.at.month}"  # no word of a text can hold a §
            dates = [month, f"{month}y{turn.at.year}", f"§d{turn.at.toordinal()}"]
            texts.append((self._number, [*found, *dates, *flags]))
        self._db.executemany("INSERT INTO turns VALUES (?, ?, ?, ?, ?, ?)", rows)
        self._db.executemany("REPLACE INTO speakers VALUES (?)", {(t.speaker,) for _, t in batch})
        self._words.add(texts)

    def _rows(self, numbers: set[int]) -> dict[int, _Row]:
        query = "SELECT * FROM turns WHERE number IN (SELECT value FROM json_each(?))"
        found = self._db.execute(query, (json.dumps(list(numbers)),))
        return {row.number: row for row in map(_Row._make, found)}


@contextmanager
def open_index(path: Path, history: HistoryFile) -> Iterator[TurnIndex]:
    path.touch(0o600)
    with closing(sqlite3.connect(f"{path.as_uri()}?nolock=1", uri=True)) as db:
        db.executescript(f"PRAGMA synchronous=NORMAL; BEGIN; {_TABLES}")
        index = TurnIndex(db, history)
        db.commit()
        yield index


def speakers_named(speakers: set[str], said: set[str]) -> set[str]:
    people = speakers - {USER, ASSISTANT, TOOLS}
    return {name for name in people if said.intersection(words(name)[:1])}


def _candidates(terms: Sequence[Term], k: int) -> set[int]:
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


def _ranked(
    rows: Mapping[int, _Row],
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


def _periods_in(query: str) -> list[list[str]]:
    """Return the month and the days that a query names, as the index's words for dates."""
    if iso := _ISO.search(query):
        year, month, day = iso[1], int(iso[2]), iso[3]
    elif (written := _WRITTEN.search(query)) and written[0].lower() != "may":
        year, day = written[4], written[1] or written[3]
        month = MONTHS.index(written[2].casefold()) + 1 if written[2].isascii() else 0
    else:
        return []
    periods = [[f"§m{month}y{year}" if year else f"§m{month}"]]
    with suppress(TypeError, ValueError):  # it names no day, or one that does not exist
        named = date(int(year), month, int(day)).toordinal()
        periods.append([f"§d{named + offset}" for offset in DAYS_AROUND])
    return periods
