"""list_files: every entry if they fit, and otherwise one level with its folders summed up."""

import time
from collections import Counter
from pathlib import Path

from pydantic import NonNegativeInt

from agent.errors import ToolError
from agent.state.prose import fitting
from agent.state.words import counted
from agent.tools.context import BuiltinContext
from agent.tools.declare import tool
from agent.tools.files import paths
from agent.tools.files.globs import HOW_GLOBS_MATCH, Glob
from agent.tools.files.skipped import SECONDS, Skipped
from agent.tools.workspace import Entry, Kind, Workspace

PAGE = 200  # entries
MOST_COUNTED = 20_000  # entries in the folders that are summed up


@tool(repeatable=True)
def list_files(
    context: BuiltinContext, path: str = ".", glob: str | None = None, offset: NonNegativeInt = 0
) -> str:
    """List the files in the workspace, or in one of its folders.
    `glob` picks names, such as *.csv."""
    workspace, budget = context.workspace, context.outputs.limit
    start = paths.to_read(workspace, path)
    if not start.exists():
        raise paths.missing(workspace, path, start)
    if not start.is_dir():
        size = paths.must_be_file(workspace, path, start).stat().st_size
        return f"1 file.\n{_line(workspace, Entry(start, Kind.FILE, size))}"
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
        call = paths.call_text("list_files", path=path, glob=glob, offset=end)
        notes.append(f"[{len(lines) - end:,} more: {call}]")
    return "\n".join((*head, *page, *notes))


class _Listing:
    def __init__(self, workspace: Workspace, folder: Path, glob: str | None) -> None:
        self._workspace, self._folder, self._has_glob = workspace, folder, bool(glob)
        self._depth = len(folder.parts)
        self._entries: list[Entry] = []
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

        def line(entry: Entry) -> str:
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


def _line(workspace: Workspace, entry: Entry, folder: str = "folder") -> str:
    """Describe an entry. `folder` is what to say of a folder that was entered."""
    name = workspace.name_of(entry.path)
    if entry.kind is Kind.FILE:
        hidden = f", {entry.aside}" if entry.aside else ""
        link = ", a link" if entry.path.is_symlink() else ""
        return f"{name} ({counted(entry.size, 'byte')}{link}{hidden})"
    if entry.kind is Kind.FOLDER:
        return f"{name}/ ({f'{entry.aside}, not opened' if entry.aside else folder})"
    return f"{name} ({entry.kind})"
