"""What a search found, as text that fits in one result and says what did not fit."""

import re
from collections import Counter
from dataclasses import dataclass, field

from agent.state.words import counted
from agent.tools.files.globs import HOW_GLOBS_MATCH
from agent.tools.files.skipped import Skipped, listed

SHOWN_FILES = 30
SHOWN_LINES = 100  # shared out among the files
_LIKE_A_PATTERN = re.compile(r"\||\.[*+]|\\[bdsw.]|^\^|\$$|\[.+-.+\]")


@dataclass
class FileMatches:
    name: str
    count: int = 0
    last: int = 0  # the number of the last matching line
    is_utf8: bool = True
    lines: dict[int, str] = field(default_factory=dict)  # the first that match, by number
    context: dict[int, str] = field(default_factory=dict)

    def text(self, most: int, reach: int) -> str:
        matching = list(self.lines)[:most]
        near = {n for line in matching for n in range(line - reach, line + reach + 1)}
        numbers = sorted({*matching, *(near & self.context.keys())})
        lines = [f"{self.name}: {counted(self.count, 'matching line')}"]
        lines += [
            f"  line {n}: {self.lines[n]}" if n in self.lines else f"  line {n}- {self.context[n]}"
            for n in numbers
        ]
        if left := self.count - len(self.lines.keys() & numbers):
            lines.append(f"  [{left:,} more not shown, the last at line {self.last}]")
        return "\n".join(lines)


@dataclass
class Results:
    wanted: str
    path: str
    glob: str | None
    is_regex: bool
    context: int
    searched: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    best: list[FileMatches] = field(default_factory=list)  # those with the most matches first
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
        most = SHOWN_LINES // max(len(self.best), 1)
        while True:
            texts = [one.text(most, self.context) for one in self.best]
            if most == 1 or len("\n".join(texts)) <= budget:
                break
            most = most * 3 // 4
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
