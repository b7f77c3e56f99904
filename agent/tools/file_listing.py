"""Define list_files, and the globs and the notes on skipped entries that a search uses too.

A listing has every entry if they fit, and otherwise one level with its folders summed up.
"""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from pydantic import NonNegativeInt

from agent.common.errors import ToolError
from agent.common.text import counted, fitting, shorten
from agent.tools import file_text
from agent.tools.context import BuiltinContext
from agent.tools.declare import tool
from agent.workspace.access import FolderEntry, Kind, Workspace, composed_name, unescaped_name

PAGE = 200  # entries
MOST_COUNTED = 20_000  # entries in the folders that are summed up
MOST_NAMED = 30  # skipped entries, for each cause
SECONDS = 20  # for one listing or search
MOST_ALTERNATIVES = 100
LONGEST_GLOB = 1000
HOW_GLOBS_MATCH = (
    "`*.csv` matches at any depth, `runs/**/*.csv` matches from `path`, and case matters."
)


class Glob:
    """A glob with a slash matches the path from the folder; any other, the name at any depth."""

    def __init__(self, folder: Path, pattern: str | None) -> None:
        if pattern and len(pattern) > LONGEST_GLOB:
            raise ToolError(f"`glob` is over {LONGEST_GLOB:,} characters.")
        pattern = composed_name(unescaped_name(pattern or "*")).removeprefix(f"{folder}/")
        patterns = [_parts(one) for one in _alternatives(pattern)]
        self._depth = len(folder.parts)
        self._matches = _compiled(patterns)
        self._leads_to = _compiled(one[:end] for one in patterns for end in range(1, len(one)))
        self._parts = {part for one in patterns for part in one}
        self._hidden = _compiled([part] for part in self._parts if part.startswith("."))

    def matches(self, path: Path) -> bool:
        return self._matches(self._relative(path))

    def reaches_into(self, folder: Path) -> bool:
        return self._leads_to(self._relative(folder))

    def wants(self, entry: FolderEntry) -> bool:
        """Take a hidden or generated entry only if the glob names it, as `.github/**` does."""
        name = composed_name(entry.path.name)
        return not entry.aside or name in self._parts or self._hidden(name)

    def enters(self, folder: FolderEntry) -> bool:
        return self.wants(folder) and self.reaches_into(folder.path)

    def _relative(self, path: Path) -> str:
        return composed_name("/".join(path.parts[self._depth :]))


class Skipped:
    """Collects what a listing or a search left out, by cause."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._names: defaultdict[str, list[str]] = defaultdict(list)

    def add(self, cause: str, name: str) -> None:
        self._counts[cause] += 1
        if self._counts[cause] <= MOST_NAMED:
            self._names[cause].append(shorten(name, 200))

    def add_if_closed(
        self, verb: str, workspace: Workspace, entry: FolderEntry, glob: Glob
    ) -> bool:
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


@tool(repeatable=True)
def list_files(
    context: BuiltinContext, path: str = ".", glob: str | None = None, offset: NonNegativeInt = 0
) -> str:
    """List the files in the workspace, or in one of its folders.
    `glob` picks names, such as *.csv."""
    workspace, budget = context.workspace, context.outputs.limit
    start = file_text.path_to_read(workspace, path)
    if not start.exists():
        raise file_text.missing_file(workspace, path, start)
    if not start.is_dir():
        size = file_text.must_be_file(workspace, path, start).stat().st_size
        return f"1 file.\n{_line(workspace, FolderEntry(start, Kind.FILE, size))}"
    listing = _Listing(workspace, start, glob)
    head, lines = listing.whole(budget) or listing.summary()
    notes = [*listing.skipped.lines(budget // 4), *listing.stopped]
    if glob and not lines:
        notes.append(f"Nothing matches {glob}. {HOW_GLOBS_MATCH} Try it without `glob`.")
    if offset and offset >= len(lines):
        raise ToolError(f"`offset` is past the end: the list has {counted(len(lines), 'line')}.")
    budget -= len("".join((*head, *notes, path, glob or ""))) + 100
    page = fitting(lines[offset : offset + PAGE], budget) or lines[offset : offset + 1]
    if (end := offset + len(page)) < len(lines):
        call = file_text.call_text("list_files", path=path, glob=glob, offset=end)
        notes.append(f"[{len(lines) - end:,} more: {call}]")
    return "\n".join((*head, *page, *notes))


class _Listing:
    def __init__(self, workspace: Workspace, folder: Path, glob: str | None) -> None:
        self._workspace, self._folder, self._has_glob = workspace, folder, bool(glob)
        self._depth = len(folder.parts)
        self._entries: list[FolderEntry] = []
        self.skipped = Skipped()
        self.stopped: list[str] = []
        self._collect(Glob(folder, glob))
        files = (one for one in self._entries if one.kind is Kind.FILE)
        self._files = [one for one in files if glob or not one.aside]
        self._at_least = "at least " if self.stopped else ""
        self._count = f"{self._at_least}{counted(len(self._files), 'file')}."

    def whole(self, budget: int) -> tuple[list[str], list[str]] | None:
        """Return the heading and every line, unless the folder is to be summed up."""
        if self._has_glob:
            return [self._count], [_line(self._workspace, one) for one in self._entries]
        if len(self._entries) > 2 * PAGE:
            return None
        parents = {one.path.parent for one in self._entries}
        lines = [
            _line(self._workspace, one, folder="empty")
            for one in self._entries
            if one.path not in parents
        ]
        fits = len(lines) <= PAGE and len("\n".join(lines)) < budget - 200
        return ([self._count], lines) if fits else None

    def summary(self) -> tuple[list[str], list[str]]:
        counts, sizes, others = Counter[str](), Counter[str](), Counter[str]()
        for one in self._entries:
            top, *below = one.path.parts[self._depth :]
            if below and one.kind is Kind.FILE and not one.aside:
                counts[top] += 1
                sizes[top] += one.size
            elif below and (one.aside or one.kind is not Kind.FOLDER):
                others[top] += 1

        def line(entry: FolderEntry) -> str:
            name = entry.path.name
            held = f"{counted(counts[name], 'file')}, {counted(sizes[name], 'byte')}"
            if self.stopped and not counts[name]:
                return _line(self._workspace, entry, "not counted")
            held += f", {others[name]:,} hidden or special" if others[name] else ""
            return _line(self._workspace, entry, self._at_least + held)

        level = [one for one in self._entries if len(one.path.parts) == self._depth + 1]
        level.sort(key=lambda one: one.kind is Kind.FILE)
        head = [self._count, *self._kinds()]
        if len(level) < len(self._entries):
            head.append("Folders are summed up: give one as `path`, or use `glob`.")
        return head, list(map(line, level))

    def _kinds(self) -> list[str]:
        suffixes = Counter(one.path.suffix for one in self._files if one.path.suffix[1:].isalnum())
        common = [f"{count:,} *{suffix}" for suffix, count in suffixes.most_common(5)]
        return [f"Most common: {', '.join(common)}."] if common else []

    def _collect(self, glob: Glob) -> None:
        deadline, deeper = time.monotonic() + SECONDS, 0
        for entry in self._workspace.walk(self._folder, glob.enters):
            if entry.path == self._folder:
                raise ToolError(f"{self._workspace.name_of(entry.path)} cannot be read.")
            deeper += len(entry.path.parts) > self._depth + 1
            if time.monotonic() > deadline or (deeper > MOST_COUNTED and not self._has_glob):
                name = self._workspace.name_of(entry.path)
                self.stopped = [f"[Counting stopped at {name}. Give a folder as `path`.]"]
                return
            if glob.matches(entry.path):
                self._entries.append(entry)
            else:
                self.skipped.add_if_closed("Not opened", self._workspace, entry, glob)


def _line(workspace: Workspace, entry: FolderEntry, folder: str = "folder") -> str:
    """Describe an entry. `folder` is what to say of a folder that was entered."""
    name = workspace.name_of(entry.path)
    if entry.kind is Kind.FILE:
        hidden = f", {entry.aside}" if entry.aside else ""
        link = ", a link" if entry.path.is_symlink() else ""
        return f"{name} ({counted(entry.size, 'byte')}{link}{hidden})"
    if entry.kind is Kind.FOLDER:
        return f"{name}/ ({f'{entry.aside}, not opened' if entry.aside else folder})"
    return f"{name} ({entry.kind})"


def listed(names: list[str], count: int, budget: int) -> str:
    """Name as many as fit, and at least one, and count the rest."""
    shown = names[: max(len(fitting((f"{name}," for name in names), budget)), 1)]
    more = f" and {count - len(shown):,} more" if count > len(shown) else ""
    return ", ".join(shown) + more


def _alternatives(pattern: str) -> list[str]:
    """Expand the braces. Brackets give a set, and also stand for themselves, as in `app/[id]/*`."""
    import bracex

    try:
        found = bracex.expand(pattern, keep_escapes=True, limit=MOST_ALTERNATIVES)
    except bracex.ExpansionLimitException:
        raise ToolError(f"`glob` has over {MOST_ALTERNATIVES} alternatives.") from None
    return found + [one.replace("[", r"\[") for one in found if "[" in one]


def _parts(pattern: str) -> list[str]:
    path = pattern if "/" in pattern else f"**/{pattern}"
    parts = [part for part in path.split("/") if part not in ("", ".")]
    takes_all_below = path.endswith("/") or parts[-1:] == ["**"]
    return [*parts, "**", "*"] if takes_all_below else parts


def _compiled(patterns: Iterable[list[str]]) -> Callable[[str], bool]:
    from wcmatch import glob

    flags = glob.GLOBSTAR | glob.DOTGLOB | glob.CASE
    return glob.compile(list({"/".join(parts) for parts in patterns}), flags=flags, limit=0).match
