"""The part of a file that is shown for a match, or for an edit that missed."""

from collections import defaultdict
from difflib import SequenceMatcher
from heapq import nlargest

from agent.state.clean import REDACTED, Cleaner, printable, shorten
from agent.tools.names import unseen_difference

LINE = 200  # characters shown, as are the next two
LONGEST_MATCH = 500
PASSAGE = 2000
# These bound the search for the closest passage, whatever the sizes of the file and of `old`.
FRAGMENTS = 40
PLACES = 2000
CANDIDATES = 20
COMPARED = 400


def redacted(text: str, cleaner: Cleaner, after: str = "") -> str:
    """Redact secrets before an excerpt can split one. Lines keep their numbers."""
    for secret in cleaner.secrets:
        text = text.replace(secret, REDACTED + "\n" * secret.count("\n"))
    return cleaner.by_shape(text, after)


def around(line: str, start: int = 0, end: int = 0) -> str:
    """Cut a long line down to the part with the match from `start` to `end`."""
    if end - start > LONGEST_MATCH:
        half = LONGEST_MATCH // 2
        line, end = f"{line[: start + half]}…{line[end - half :]}", start + LONGEST_MATCH + 1
    spare = max(LINE - (end - start), 0)
    first = max(min(start - spare // 2, len(line) - (end - start) - spare), 0)
    last = first + (end - start) + spare
    return ("…" if first else "") + _legible(line[first:last]) + ("…" if last < len(line) else "")


def closest_passage(text: str, old: str) -> str:
    found = _closest(_lowered(text), _lowered(old))
    if found is None:
        return "Nothing there is like it. Read the file, and copy the text exactly."
    end = min(found + len(old), len(text))
    first = max(text.rfind("\n", 0, found) + 1, found - LINE)
    last = min(text.find("\n", end - 1) % (len(text) + 1), end + LINE)
    line = text.count("\n", 0, first) + 1
    passage = _legible(shorten(text[first:last], PASSAGE))
    difference = unseen_difference(old, text[found : end + 1])
    return f"The closest passage starts at line {line}:\n{passage}\n{difference}".rstrip("\n")


def _closest(text: str, old: str) -> int | None:
    """Fragments of `old` vote for where it would start, and the rarer ones count for more."""
    size = min(max(len(old) // 4, 3), 12, len(old))
    votes: defaultdict[int, float] = defaultdict(float)
    for offset in range(0, len(old) - size + 1, len(old) // FRAGMENTS + 1):
        places: list[int] = []
        place = -1
        while len(places) < PLACES and (place := text.find(old[offset:][:size], place + 1)) >= 0:
            places.append(place)
        for place in places:
            votes[max(place - offset, 0)] += 1 / len(places)
    wanted = old[:COMPARED]

    def likeness(start: int) -> tuple[float, bool]:
        there = text[start : start + len(wanted)]
        return SequenceMatcher(None, wanted, there, autojunk=False).ratio(), there[:1] == old[0]

    best = max(nlargest(CANDIDATES, votes, key=votes.__getitem__), key=likeness, default=None)
    return best if best is not None and likeness(best)[0] >= 0.5 else None


def _lowered(text: str) -> str:
    return text.replace("İ", "I").lower()  # the one letter that would change the length


def _legible(text: str) -> str:
    return printable(text.encode(errors="surrogateescape").decode(errors="backslashreplace"))
