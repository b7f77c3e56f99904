"""`index.sqlite`: a disposable index of the history. It is opened only under the user's lock.

So it needs no WAL and no lock of SQLite's own, either of which can fail on a shared filesystem.
"""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from agent.memory import dates, ranking
from agent.memory.history import ASSISTANT, TOOLS, USER, Bookmark, HistoryFile, Turn
from agent.memory.ranking import BLOCK, SESSION_TURNS, Row
from agent.search.english import TIME_WORDS
from agent.search.index import Term, WordIndex
from agent.search.words import is_question, keywords, statements, words

VERSION = 1  # of the tables, and of how text becomes words
SESSION_GAP = 3 * 3600
STATEMENT = "§told"  # marks a turn in which the user states something

_TABLES = """
    CREATE TABLE IF NOT EXISTS turns(
        number INTEGER PRIMARY KEY, offset, speaker, asks, ends_asking, timely);
    CREATE TABLE IF NOT EXISTS speakers(name PRIMARY KEY);
    CREATE TABLE IF NOT EXISTS covered(version PRIMARY KEY, offset, crc, turns, number, time);
"""


class Hit(NamedTuple):
    turn: Turn
    before: Turn | None  # in its session, if context was asked for


def speakers_named(speakers: set[str], said: set[str]) -> set[str]:
    people = speakers - {USER, ASSISTANT, TOOLS}
    return {name for name in people if said.intersection(words(name)[:1])}


class StaleIndexError(sqlite3.DatabaseError):
    pass


@contextmanager
def open_index(path: Path, history: HistoryFile) -> Iterator["TurnIndex"]:
    path.touch(0o600)
    with closing(sqlite3.connect(f"{path.as_uri()}?nolock=1", uri=True)) as db:
        db.executescript(f"PRAGMA synchronous=NORMAL; BEGIN; {_TABLES}")
        index = TurnIndex(db, history)
        db.commit()
        yield index


class TurnIndex:
    _total: int
    _number: int  # of the last turn
    _time: float

    def __init__(self, db: sqlite3.Connection, history: HistoryFile) -> None:
        self._db, self._history, self._words = db, history, WordIndex(db)
        covered = db.execute("SELECT * FROM covered").fetchone() or (VERSION, 0, 0, 0, -1, 0)
        version, offset, crc, self._total, self._number, self._time = covered
        if version != VERSION or not history.reaches(Bookmark(offset=offset, crc=crc)):
            raise StaleIndexError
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
        significant = keywords(query)
        asked = [word for word in significant if word not in names] or significant or said
        terms = self._words.terms(asked, self._total, beside=beside)
        periods = [
            Term(ranking.PERIOD, self._words.having(" OR ".join(f'"{m}"' for m in days), beside))
            for days in dates.periods_in(query)
        ]
        rows = self._rows(ranking.candidates([*terms, *periods], k))
        asks_when = "when" in said or said[:2] == ["how", "long"]
        numbers = ranking.ranked(rows, terms, periods, speakers, asks_when=asks_when)
        if statements_only:
            numbers = [n for n in numbers if any(n in term.texts for term in (*terms, *periods))]
        before = self._rows({number - 1 for number in numbers[:k]}) if context else {}
        return [
            Hit(self._turn(rows[n]), self._turn(before[n - 1]) if n - 1 in before else None)
            for n in numbers[:k]
        ]

    def _turn(self, row: Row) -> Turn:
        if (turn := self._history.turn_at(row.offset)) is None:
            raise StaleIndexError
        return turn

    def _add(self, batch: list[tuple[int, Turn]]) -> None:
        rows, texts = [], []
        for offset, turn in batch:
            time, found = turn.at.timestamp(), words(turn.text)
            self._number += 1
            if abs(time - self._time) > SESSION_GAP or self._number % BLOCK == SESSION_TURNS:
                self._number += -self._number % BLOCK
            self._time, self._total = time, self._total + 1
            kinds = ("?" in turn.text, is_question(turn.text), not TIME_WORDS.isdisjoint(found))
            rows.append((self._number, offset, turn.speaker, *kinds))
            flags = [STATEMENT] if turn.speaker == USER and statements(turn.text) else []
            texts.append((self._number, [*found, *dates.tokens_of(turn.at), *flags]))
        self._db.executemany("INSERT INTO turns VALUES (?, ?, ?, ?, ?, ?)", rows)
        self._db.executemany("REPLACE INTO speakers VALUES (?)", {(t.speaker,) for _, t in batch})
        self._words.add(texts)

    def _rows(self, numbers: set[int]) -> dict[int, Row]:
        query = "SELECT * FROM turns WHERE number IN (SELECT value FROM json_each(?))"
        found = self._db.execute(query, (json.dumps(list(numbers)),))
        return {row.number: row for row in map(Row._make, found)}
