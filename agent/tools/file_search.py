"""The tool search_files finds lines, and says what it did not search and what did not fit."""

import math
import re
import time
import unicodedata
from bisect import bisect, insort
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, BinaryIO

from pydantic import Field

from agent.common.errors import ToolError
from agent.common.output import PREFIX
from agent.common.text import counted
from agent.tools import documents, file_text, notebooks
from agent.tools.context import BuiltinContext
from agent.tools.declare import tool
from agent.tools.file_listing import HOW_GLOBS_MATCH, SECONDS, Glob, Skipped, listed
from agent.tools.file_text import LINE, LONGEST_LINE, LineTooLongError, TextFile, around
from agent.workspace.access import Kind

LARGE_FILE = 20_000_000  # bytes; these come last, so that they cannot use up the others' time
MOST_CONTEXT = 50
CPU_SECONDS = 2  # for a block, and as much again for each ten million characters
QUICK_SECONDS = 0.001  # for which the search of a line may keep other threads waiting
MOST_REPEATS = 100_000  # `regex` compiles a copy of each required repeat, at about 300 bytes
SHOWN_LINES = 100  # shared out among the files; a large result has more
LINE_SHARE = 120  # characters of a result, for each line that it shows
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_LIKE_A_PATTERN = re.compile(r"\||\.[*+]|\\[bdsw.]|^\^|\$$|\[.+-.+\]")
_Match = tuple[int, str, tuple[int, int]]  # a line's index and text, and its first match's span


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
    max_lines = max(SHOWN_LINES, builtin.outputs.limit // LINE_SHARE)
    results = _Results(text, path, glob, regex, context, max_lines)
    _FileSearch(builtin, results).run()
    return results.text(builtin.outputs.limit)


class _StoppedError(Exception):
    """The search has run out of time, and the message says where."""


@dataclass
class _FileMatches:
    name: str
    count: int = 0
    last: int = 0  # the number of the last matching line
    is_utf8: bool = True
    lines: dict[int, str] = field(default_factory=dict)  # the first that match, by number
    context: dict[int, str] = field(default_factory=dict)
    pages: list[int] = field(default_factory=list)  # the line at which each of a PDF's starts

    def place(self, line: int) -> str:
        return f"page {bisect(self.pages, line)}" if self.pages else f"line {line}"

    def text(self, max_lines: int, reach: int) -> str:
        matching = list(self.lines)[:max_lines]
        near = {n for line in matching for n in range(line - reach, line + reach + 1)}
        numbers = sorted({*matching, *(near & self.context.keys())})
        lines = [f"{self.name}: {counted(self.count, 'matching line')}"]
        lines += [
            f"  {self.place(n)}"
            + (f": {self.lines[n]}" if n in self.lines else f"- {self.context[n]}")
            for n in numbers
        ]
        if left := self.count - len(self.lines.keys() & numbers):
            lines.append(f"  [{left:,} more not shown, the last at {self.place(self.last)}]")
        return "\n".join(lines)


@dataclass
class _Results:
    """Holds what a search asked for and has found, which `text` fits into one result."""

    wanted: str
    path: str
    glob: str | None
    is_regex: bool
    context: int
    max_lines: int
    searched: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    best: list[_FileMatches] = field(default_factory=list)  # those with the most matches first
    skipped: Skipped = field(default_factory=Skipped)
    stopped: str = ""
    _named: str = ""

    def notice_name(self, name: str) -> None:
        folded = name.casefold()
        if not self._named and self.wanted.casefold() in (folded, folded.rpartition("/")[2]):
            self._named = name

    def text(self, budget: int) -> str:
        head = [f"found in {len(self.counts):,} of {counted(self.searched, 'file')}."]
        if self.stopped:
            head.append(f"[{self.stopped}]")
        if self._named:
            head.append(f"{self._named} is a file's name. To see what it holds, use read_file.")
        elif not self.counts and not self.stopped:
            head.append(self._advice())
        notes = self.skipped.lines(budget // 4)
        budget -= len("\n".join((*head, *notes))) + 150
        shown = self._fitting(budget * 4 // 5 if len(self.counts) > 1 else budget)
        if others := [name for name, _ in self.counts.most_common()[len(shown) :]]:
            names = listed(others, len(others), budget - len("\n".join(shown)))
            shown.append(
                f"[Not shown: {counted(len(others), 'more matching file')}: {names}. Narrow "
                "`text`, `path` or `glob` to see their lines.]"
            )
        elif any("more not shown" in one for one in shown):
            shown.append("[For the rest, narrow `text`, or use read_file with `start_line`.]")
        return "\n".join((*head, *shown, *notes))

    def _fitting(self, budget: int) -> list[str]:
        """Show fewer lines of each file, and then fewer files, until they fit."""
        max_lines = self.max_lines // max(len(self.best), 1)
        while True:
            texts = [one.text(max_lines, self.context) for one in self.best]
            if max_lines == 1 or len("\n".join(texts)) <= budget:
                break
            max_lines = max_lines * 3 // 4
        while len(texts) > 1 and len("\n".join(texts)) > budget:
            texts.pop()
        return texts

    def _advice(self) -> str:
        if self.glob and not self.searched:
            return f"No text file matches {self.glob}. {HOW_GLOBS_MATCH} Try it without `glob`."
        if self.is_regex:
            other = "a simpler pattern (it is matched against one line at a time)"
        elif _LIKE_A_PATTERN.search(self.wanted[:200]):
            other = "regex=true, if the text is a pattern"
        elif len(self.wanted.split()) > 1:
            other = "just one of the words (they must stand together, in this order)"
        else:
            other = "a shorter or different word"
        if self.glob or self.path != ".":
            other += ", the whole workspace"
        return f"The same search will find nothing again. Try {other}, or list_files."


class _FileSearch:
    def __init__(self, context: BuiltinContext, results: _Results) -> None:
        self._context, self._results = context, results
        self._matcher = (_Pattern if results.is_regex else _PlainText)(results.wanted)
        self._deadline = time.monotonic() + SECONDS

    def run(self) -> None:
        workspace, results = self._context.workspace, self._results
        try:
            if results.path.startswith(PREFIX):
                self._search(results.path)
            elif (start := file_text.path_to_read(workspace, results.path)).is_dir():
                self._search_folder(start)
            else:
                file_text.must_be_file(workspace, results.path, start)
                self._search(workspace.name_of(start))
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
        results, found = self._results, _FileMatches(name)
        results.notice_name(name)
        try:
            source = checked.open("rb") if checked else file_text.open_file(self._context, name)
            with source:
                file = notebooks.as_shown(name, stored := TextFile(source), self._context.redactor)
                if documents.is_pdf(file.head, name):
                    if checked and "pdf" not in (results.glob or "").lower():
                        return results.skipped.add('Not searched (PDF; give glob="*.pdf")', name)
                    file = self._pages(source, found)
                elif file is not stored:
                    results.skipped.add("Searched as cells, with long outputs cut", name)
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
        except ToolError as error:
            if not checked or isinstance(error, documents.MissingExtraError):
                raise
            results.skipped.add("Not searched", str(error))
        finally:  # a search that is stopped keeps what it has found
            if found.count:
                results.counts[name] = found.count
                insort(results.best, found, key=lambda one: -one.count)
                del results.best[results.max_lines * 3 // 10 :]

    def _pages(self, source: BinaryIO, found: _FileMatches) -> TextFile:
        self._check_time(found.name)
        text, following = documents.pages(source, found.name)
        if following or documents.NO_TEXT in text:
            cause = "Searched in part: it is too long, or has pages with no text, such as scans"
            self._results.skipped.add(cause, found.name)
        lines = enumerate(text.split("\n"), 1)
        found.pages = [number for number, line in lines if documents.HEADING.fullmatch(line)]
        return TextFile.of(text)

    def _scan(self, first: int, block: str, found: _FileMatches) -> None:
        self._check_time(found.name)
        if found.is_utf8 and not block.isascii() and _NOT_UTF8.search(block):
            found.is_utf8 = False
            self._results.skipped.add("Not UTF-8, so only ASCII could match", found.name)
        try:
            for index, line, span in self._matcher.matches(block):
                found.count, found.last = found.count + 1, first + index
                if found.count <= self._results.max_lines:
                    found.lines[found.last] = around(line, *span)
                    if len(line) > LINE and (count := self._matcher.count(line)) > 1:
                        more = f" [the first of {count:,} matches in this line; grep -o gives all]"
                        found.lines[found.last] += more
        except TimeoutError:
            raise _StoppedError(
                f"The pattern is too slow, and was stopped in {found.name}. The rest was not "
                "searched. Avoid nested repeats such as (a+)+, and a leading .*"
            ) from None

    def _add_context(self, found: _FileMatches) -> None:
        reach = self._results.context
        wanted = {n for line in found.lines for n in range(line - reach, line + reach + 1)}
        try:
            with file_text.open_file(self._context, found.name) as source:
                file = notebooks.as_shown(found.name, TextFile(source), self._context.redactor)
                file = TextFile.of(documents.pages(source, found.name)[0]) if found.pages else file
                for first, block in self._blocks(file):
                    if first > max(wanted):
                        break
                    numbered = enumerate(block.split("\n"), first)
                    found.context |= {n: around(line) for n, line in numbered if n in wanted}
        except (OSError, ToolError, LineTooLongError):
            self._results.skipped.add("Some context could not be read", found.name)

    def _blocks(self, file: TextFile) -> Iterator[tuple[int, str]]:
        previous = ""
        for first, text in file.blocks():
            yield first, file_text.redacted(text, self._context.redactor, after=previous)
            previous = text + "\n"

    def _check_time(self, place: str) -> None:
        if time.monotonic() > self._deadline:
            raise _StoppedError(
                f"Stopped after {SECONDS} s, at {place}. The rest was not searched. Narrow `path` "
                "or `glob`, or use a command such as grep."
            )


class _PlainText:
    """Finds text in any letter case, and in either Unicode form."""

    def __init__(self, text: str) -> None:
        forms = (text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text))
        self._forms = list(dict.fromkeys(form.casefold() for form in forms))

    def matches(self, block: str) -> Iterator[_Match]:
        folded_block = block.casefold()
        if not (forms := [form for form in self._forms if form in folded_block]):
            return
        lines = block.split("\n")
        for index, folded in enumerate(folded_block.split("\n")):
            for form in forms:
                if form in folded:
                    line, start = lines[index], folded.find(form)
                    end = start + len(form)
                    if len(line) != len(folded):
                        start, end = _unfolded(line, start), _unfolded(line, end)
                    yield index, line, (start, end)
                    break

    def count(self, line: str) -> int:
        return sum(map(line.casefold().count, filter(None, self._forms)))


class _Pattern:
    """Finds a regular expression in any letter case, and raises TimeoutError if it is too slow."""

    def __init__(self, text: str) -> None:
        import regex

        try:
            self._pattern = regex.compile(_as_in_python(text), regex.I, cache_pattern=False)
        except (regex.error, ValueError, RecursionError) as error:
            fault = f"`text` is not a valid regular expression: {error}."
            raise ToolError(f"{fault} For plain text, leave out `regex`.") from None

    def matches(self, block: str) -> Iterator[_Match]:
        deadline = time.thread_time() + _seconds_for(block)
        for index, line in enumerate(block.split("\n")):
            try:  # it keeps the GIL, since waiting for it after each line would be far slower
                found = self._pattern.search(line, concurrent=False, timeout=QUICK_SECONDS)
            except TimeoutError:
                left = max(deadline - time.thread_time(), QUICK_SECONDS)
                found = self._pattern.search(line, concurrent=True, timeout=left)
            if found:
                yield index, line, found.span()

    def count(self, line: str) -> int:
        found = self._pattern.finditer(line, concurrent=True, timeout=_seconds_for(line))
        return sum(1 for one in found if one[0])


def _unfolded(line: str, position: int) -> int:
    """Map a position in the case-folded line, where ß has become ss, back to the line."""
    index = 0
    for step in (4096, 64, 1):
        while 0 < (size := len(line[index : index + step].casefold())) <= position:
            index, position = index + step, position - size
    return min(index, len(line))


def _seconds_for(text: str) -> float:
    return CPU_SECONDS * (1 + len(text) / 1e7)


def _as_in_python(pattern: str) -> str:
    """Escape the braces that are no count, since `regex` takes `item_{i}` for a fuzzy match."""
    pattern = re.sub(r"(\\[Np]?.)|\{(?![\d,]+\})", lambda found: found[1] or r"\{", pattern)
    of_groups = map(float, re.findall(r"\)\{([1-9]\d*)", pattern))
    of_characters = map(float, re.findall(r"[^)\\]\{([1-9]\d*)", pattern))
    if math.prod(of_groups) * max(of_characters, default=1) > MOST_REPEATS:
        raise ToolError(f"`text` asks for over {MOST_REPEATS:,} repeats. Use + or a lower count.")
    return pattern
