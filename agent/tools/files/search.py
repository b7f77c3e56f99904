"""search_files: which files are searched, and what is found in them."""

import re
import time
from bisect import insort
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated, BinaryIO

from pydantic import Field

from agent.errors import ToolError
from agent.tools.context import BuiltinContext
from agent.tools.declare import tool
from agent.tools.files import paths
from agent.tools.files.excerpts import LINE, around, redacted
from agent.tools.files.globs import Glob
from agent.tools.files.matchers import Matcher, SlowPatternError, plain_matcher, regex_matcher
from agent.tools.files.search_results import SHOWN_FILES, SHOWN_LINES, FileMatches, Results
from agent.tools.files.skipped import SECONDS, may_hold_files, why_closed
from agent.tools.files.text import LONGEST_LINE, LineTooLongError, TextFile
from agent.tools.outputs import PREFIX
from agent.tools.workspace import Entry, Kind

LARGE_FILE = 20_000_000  # bytes; these come last, so that they cannot use up the others' time
MOST_CONTEXT = 50
_NOT_UTF8 = re.compile("[\udc80-\udcff]")

_Opener = Callable[[], BinaryIO]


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

    With `regex`, text is a Python pattern. `glob` picks files, such as *.csv. `context` adds
    that many lines around each match.
    """
    if "\n" in text and not regex:
        raise ToolError("`text` has a line break, and lines are searched one by one. Give one.")
    with regex_matcher(text) if regex else nullcontext(plain_matcher(text)) as matcher:
        search = _Search(builtin, matcher, Results(text, path, glob, regex, context))
        search.run()
    return search.results.text(builtin.outputs.limit)


class _Search:
    def __init__(self, context: BuiltinContext, matcher: Matcher, results: Results) -> None:
        self._context, self._matcher, self.results = context, matcher, results
        self._deadline = time.monotonic() + SECONDS
        self._openers: dict[str, _Opener] = {}  # of the files with a match
        self._at = results.path

    def run(self) -> None:
        results = self.results
        try:
            for name, opener in self._files():
                self._at = name
                self._search(name, opener)
        except SlowPatternError:
            results.stopped = (
                f"The pattern is too slow, and was stopped in {self._at}. The rest was not "
                "searched. Avoid nested repeats such as (a+)+, and a leading .*"
            )
        except _OutOfTimeError:
            results.stopped = (
                f"Stopped after {SECONDS} s, at {self._at}. The rest was not searched. Narrow "
                "`path` or `glob`, or use a command such as grep."
            )
        for found in results.best if results.context else ():
            self._add_context(found)

    def _files(self) -> Iterator[tuple[str, _Opener]]:
        context, given = self._context, self.results.path
        workspace = context.workspace
        if given.startswith(PREFIX):
            yield given, partial(paths.open_file, context, given)
        elif not (start := paths.to_read(workspace, given)).is_dir():
            file = paths.must_be_file(workspace, given, start)
            yield workspace.name_of(file), partial(_open, file)
        else:
            for file in self._under(start):
                yield workspace.name_of(file), partial(_open, file)

    def _under(self, folder: Path) -> Iterator[Path]:
        glob, large = Glob(folder, self.results.glob), []
        for entry in self._context.workspace.walk(folder, glob.enters):
            self._check_time()
            if cause := why_closed(entry, glob):
                self._skip(entry, glob, cause)
            elif entry.kind is Kind.FILE and glob.matches(entry.path):
                if entry.size > LARGE_FILE:
                    large.append(entry)
                else:
                    yield entry.path
        yield from (entry.path for entry in sorted(large, key=lambda entry: entry.size))

    def _skip(self, entry: Entry, glob: Glob, cause: str) -> None:
        is_folder = may_hold_files(entry)
        if glob.reaches_into(entry.path) if is_folder else glob.matches(entry.path):
            name = self._context.workspace.name_of(entry.path) + "/" * is_folder
            self.results.skipped.add(f"Not searched ({cause})", name)

    def _search(self, name: str, opener: _Opener) -> None:
        results, found = self.results, FileMatches(name)
        results.notice_name(name)
        try:
            with opener() as source:
                file = TextFile(source)
                if file.is_binary and not name.startswith(PREFIX):
                    return results.skipped.add("Not searched (binary; use a command)", name)
                results.searched += 1
                self._scan(file, found)
        except LineTooLongError as error:
            cause = f"Searched only up to a line of over {LONGEST_LINE:,} characters"
            results.skipped.add(cause, f"{name} (line {error})")
        except OSError as error:
            results.skipped.add(f"Could not be read ({error.strerror})", name)
        finally:  # a search that is stopped keeps what it has found
            if found.count:
                results.counts[name], self._openers[name] = found.count, opener
                insort(results.best, found, key=lambda one: -one.count)
                del results.best[SHOWN_FILES:]

    def _scan(self, file: TextFile, found: FileMatches) -> None:
        is_utf8 = True
        for first, block in self._blocks(file):
            self._check_time()
            if is_utf8 and not block.isascii() and _NOT_UTF8.search(block):
                is_utf8 = False
                self.results.skipped.add("Not UTF-8, so only ASCII could match", found.name)
            if matches := self._matcher(block):
                found.count, found.last = found.count + len(matches), first + matches[-1][0]
                if kept := matches[: SHOWN_LINES - len(found.lines)]:
                    lines = block.split("\n")
                    found.lines |= {first + n: _excerpt(lines[n], *match) for n, *match in kept}

    def _add_context(self, found: FileMatches) -> None:
        reach = self.results.context
        wanted = {n for line in found.lines for n in range(line - reach, line + reach + 1)}
        last = max(wanted)
        try:
            with self._openers[found.name]() as source:
                for first, block in self._blocks(TextFile(source)):
                    if first > last:
                        break
                    numbered = enumerate(block.split("\n"), first)
                    found.context |= {n: around(line) for n, line in numbered if n in wanted}
        except (OSError, LineTooLongError):
            self.results.skipped.add("Some context could not be read", found.name)

    def _blocks(self, file: TextFile) -> Iterator[tuple[int, str]]:
        previous = ""
        for first, text in file.blocks():
            yield first, redacted(text, self._context.cleaner, after=previous)
            previous = text + "\n"

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise _OutOfTimeError


class _OutOfTimeError(Exception):
    pass


def _excerpt(line: str, start: int, end: int, count: int) -> str:
    is_hiding_more = count > 1 and len(line) > LINE
    more = f" [the first of {count:,} matches in this line; grep -o gives all]" * is_hiding_more
    return around(line, start, end) + more


def _open(file: Path) -> BinaryIO:
    return file.open("rb")
