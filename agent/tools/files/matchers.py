"""Find plain text or a regular expression in a block of lines, in any letter case."""

import math
import re
import time
import unicodedata
from collections.abc import Iterator

from agent.errors import ToolError

CPU_SECONDS = 2  # for a block, and as much again for each ten million characters
QUICK_SECONDS = 0.001  # for which the search of a line may keep other threads waiting
MOST_REPEATS = 100_000  # `regex` compiles a copy of each required repeat, at about 300 bytes


class Matcher:
    """Its methods raise TimeoutError for a pattern that is too slow."""

    def __init__(self, text: str, *, is_regex: bool) -> None:
        import regex

        forms = {text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)}
        self._plain = set() if is_regex else {form.casefold() for form in forms}
        pattern = _as_in_python(text) if is_regex else "|".join(map(regex.escape, forms))
        flags = regex.IGNORECASE if is_regex else regex.IGNORECASE | regex.FULLCASE
        try:
            self._pattern = regex.compile(pattern, flags, cache_pattern=False)
        except (regex.error, ValueError, RecursionError) as error:
            advice = "For plain text, leave out `regex`."
            raise ToolError(
                f"`text` is not a valid regular expression: {error}. {advice}"
            ) from None

    def matches(self, block: str) -> Iterator[tuple[int, str, tuple[int, int]]]:
        """Yield the index and text of each matching line, with the span of its first match."""
        if self._plain and not any(form in block.casefold() for form in self._plain):
            return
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
