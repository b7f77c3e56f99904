"""What a listing or a search left out, by cause."""

import os
from collections import Counter, defaultdict

from agent.state.clean import shorten
from agent.state.prose import fitting
from agent.tools.files.globs import Glob
from agent.tools.workspace import Entry, Kind, Workspace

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

    def add_if_closed(self, verb: str, workspace: Workspace, entry: Entry, glob: Glob) -> bool:
        """Note a file that is not read, or a folder that is not entered, if the glob covers it."""
        if entry.kind is Kind.FOLDER_LINK:
            cause = f"{entry.kind}; give it as `path`"
        elif entry.kind not in (Kind.FILE, Kind.FOLDER):
            cause = entry.kind
        elif not glob.wants(entry):
            cause = f"{entry.aside}; give it as `path`"
        else:
            return False
        name = workspace.name_of(entry.path)
        if entry.kind is Kind.UNREADABLE or os.path.isdir(entry.path):  # noqa: PTH112 (never raises)
            if glob.reaches_into(entry.path):
                self.add(f"{verb} ({cause})", f"{name}/")
        elif glob.matches(entry.path):
            self.add(f"{verb} ({cause})", name)
        return True

    def lines(self, budget: int) -> list[str]:
        return [
            f"[{cause}: {listed(self._names[cause], count, budget // len(self._counts))}]"
            for cause, count in self._counts.items()
        ]


def listed(names: list[str], count: int, budget: int) -> str:
    """Name as many as fit, and at least one, and count the rest."""
    shown = names[: max(len(fitting((f"{name}," for name in names), budget)), 1)]
    more = f" and {count - len(shown):,} more" if count > len(shown) else ""
    return ", ".join(shown) + more
