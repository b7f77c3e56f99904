"""Dates as words of the index, so that "in May 2023" finds what was said then."""

import re
from contextlib import suppress
from datetime import date

from agent.search.english import MONTHS

DAYS_AROUND = range(-1, 8)  # people mention a day up to a week later

_DAY = r"(\d{1,2})(?:st|nd|rd|th)?\b"
_WRITTEN = re.compile(
    rf"\b(?:{_DAY} (?:of )?)?({'|'.join(MONTHS)})\b(?: {_DAY})?(?:,? ?(\d{{4}}))?", re.IGNORECASE
)
_ISO = re.compile(r"\b(\d{4})-(\d\d)(?:-(\d\d))?\b")


def tokens_of(day: date) -> list[str]:
    """Return a day's tokens for the index. Each has a §, which no word of a text can hold."""
    return [f"§m{day.month}", f"§m{day.month}y{day.year}", f"§d{day.toordinal()}"]


def periods_in(query: str) -> list[list[str]]:
    """Return the month and the days that a query names, each as a list of date tokens."""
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
