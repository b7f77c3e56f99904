"""search_files: which files are searched, and what is found in them."""

import re
import time
from bisect import insort
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from pydantic import Field

from agent.errors import ToolError
from agent.tools.context import BuiltinContext
from agent.tools.declare import tool
from agent.tools.files import paths
from agent.tools.files.excerpts import LINE, around, redacted
from agent.tools.files.globs import Glob
from agent.tools.files.matchers import Matcher
from agent.tools.files.search_results import SHOWN_FILES, SHOWN_LINES, FileMatches, Results
from agent.tools.files.skipped import SECONDS
from agent.tools.files.text import LONGEST_LINE, LineTooLongError, TextFile
from agent.tools.outputs import PREFIX
from agent.tools.workspace import Kind

LARGE_FILE = 20_000_000  # bytes; these come last, so that they cannot use up the others' time
MOST_CONTEXT = 50
_NOT_UTF8 = re.compile("[\udc80-\udcff]")


@tool(repeatable=True)
def search_files(
    builtin: BuiltinContext,
    text: str,
    path: str = ".",
    regex: bool = False,
    glob: str | None = None,
    context: Annotated[int, Field(ge=0, le=MOST_CONTEXT)] = 0,
) -> str:
    """Find the lines that hold some text, in any letter case.
    `regex` makes it a Python pattern. `context` adds that many lines around each."""
    if "\n" in text and not regex:
        raise ToolError("`text` has a line break, and lines are searched one by one. Give one.")
    results = Results(text, path, glob, regex, context)
    _Search(builtin, results).run()
    return results.text(builtin.outputs.limit)


class _StoppedError(Exception):
    pass


class _Search:
    def __init__(self, context: BuiltinContext, results: Results) -> None:
        self._context, self._results = context, results
        self._matcher = Matcher(results.wanted, is_regex=results.is_regex)
        self._deadline = time.monotonic() + SECONDS

    def run(self) -> None:
        workspace, results = self._context.workspace, self._results
        try:
            if results.path.startswith(PREFIX):
                self._search(results.path)
            elif (start := paths.to_read(workspace, results.path)).is_dir():
                self._search_folder(start)
            else:
                self._search(workspace.name_of(paths.must_be_file(workspace, results.path, start)))
        except _StoppedError as stop:
            results.stopped = str(stop)
        if results.context:
            for found in results.best:
                self._add_context(found)

    def _search_folder(self, folder: Path) -> None:
        workspace, glob, large = self._context.workspace, Glob(folder, self._results.glob), []
        for entry in workspace.walk(folder, glob.enters):
            self._check_time(name := workspace.name_of(entry.path))
            if self._results.skipped.add_if_closed("Not searched", workspace, entry, glob):
                continue
            if entry.kind is Kind.FILE and glob.matches(entry.path):
                if entry.size > LARGE_FILE:
                    large.append((entry.size, name, entry.path))
                else:
                    self._search(name, entry.path)
        for _, name, path in sorted(large):
            self._search(name, path)

    def _search(self, name: str, checked: Path | None = None) -> None:
        """Search one file. `checked` is its path, if the walk has found that it may be read."""
        results, found = self._results, FileMatches(name)
        results.notice_name(name)
        try:
            with checked.open("rb") if checked else paths.open_file(self._context, name) as source:
                file = TextFile(source)
                if file.is_binary and not name.startswith(PREFIX):
                    return results.skipped.add("Not searched (binary; use a command)", name)
                results.searched += 1
                for first, block in self._blocks(file):
                    self._scan(first, block, found)
        except LineTooLongError as error:
            cause = f"Searched only up to a line of over {LONGEST_LINE:,} characters"
            results.skipped.add(cause, f"{name} (line {error})")
        except OSError as error:
            results.skipped.add(f"Could not be read ({error.strerror})", name)
        finally:  # a search that is stopped keeps what it has found
            if found.count:
                results.counts[name] = found.count
                insort(results.best, found, key=lambda one: -one.count)
                del results.best[SHOWN_FILES:]

    def _scan(self, first: int, block: str, found: FileMatches) -> None:
        self._check_time(found.name)
        if found.is_utf8 and not block.isascii() and _NOT_UTF8.search(block):
            found.is_utf8 = False
            self._results.skipped.add("Not UTF-8, so only ASCII could match", found.name)
        try:
            for index, line, span in self._matcher.matches(block):
                found.count, found.last = found.count + 1, first + index
                if found.count <= SHOWN_LINES:
                    found.lines[found.last] = around(line, *span)
                    if len(line) > LINE and (count := self._matcher.count(line)) > 1:
                        more = f" [the first of {count:,} matches in this line; grep -o gives all]"
                        found.lines[found.last] += more
        except TimeoutError:
            raise _StoppedError(
                f"The pattern is too slow, and was stopped in {found.name}. The rest was not "
                "searched. Avoid nested repeats such as (a+)+, and a leading .*"
            ) from None

    def _add_context(self, found: FileMatches) -> None:
        reach = self._results.context
        wanted = {n for line in found.lines for n in range(line - reach, line + reach + 1)}
        try:
            with paths.open_file(self._context, found.name) as source:
                for first, block in self._blocks(TextFile(source)):
                    if first > max(wanted):
                        break
                    numbered = enumerate(block.split("\n"), first)
                    found.context |= {n: around(line) for n, line in numbered if n in wanted}
        except (OSError, ToolError, LineTooLongError):
            self._results.skipped.add("Some context could not be read", found.name)

    def _blocks(self, file: TextFile) -> Iterator[tuple[int, str]]:
        previous = ""
        for first, text in file.blocks():
            yield first, redacted(text, self._context.cleaner, after=previous)
            previous = text + "\n"

    def _check_time(self, place: str) -> None:
        if time.monotonic() > self._deadline:
            raise _StoppedError(
                f"Stopped after {SECONDS} s, at {place}. The rest was not searched. Narrow `path` "
                "or `glob`, or use a command such as grep."
            )
