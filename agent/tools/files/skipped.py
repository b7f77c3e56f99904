"""What a listing or a search left out, by cause."""

import os
from collections import Counter, defaultdict

from agent.state.clean import shorten
from agent.tools.files.globs import Glob
from agent.tools.workspace import Entry, Kind

SECONDS = 20  # for one listing or search
MOST_NAMED = 30  # for each cause


class Skipped:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._names: defaultdict[str, list[str]] = defaultdict(list)

    def add(self, cause: str, name: str) -> None:
        self._counts[cause] += 1
        if self._counts[cause] <= MOST_NAMED:
            self._names[cause].append(shorten(name, 200))

    def lines(self, room: int) -> list[str]:
        return [
            f"[{cause}: {listed(self._names[cause], count, room // len(self._counts))}]"
            for cause, count in self._counts.items()
        ]


def listed(names: list[str], count: int, room: int) -> str:
    """As many as fit, and at least one."""
    shown = names[:1]
    for name in names[1:]:
        if (room := room - len(name) - 2) < len(names[0]):
            break
        shown.append(name)
    return ", ".join(shown) + (f" and {count - len(shown):,} more" if count > len(shown) else "")


def why_closed(entry: Entry, glob: Glob) -> str:
    """Why a file is not read, or a folder not entered. Empty if it is."""
    if entry.kind is Kind.FOLDER_LINK:
        return f"{entry.kind}; give it as `path`"
    if entry.kind not in (Kind.FILE, Kind.FOLDER):
        return entry.kind
    return "" if glob.wants(entry) else f"{entry.aside}; give it as `path`"


def may_hold_files(entry: Entry) -> bool:
    if entry.kind in (Kind.FILE, Kind.FOLDER):
        return entry.kind is Kind.FOLDER
    return entry.kind is Kind.UNREADABLE or os.path.isdir(entry.path)  # noqa: PTH112 (never raises)
