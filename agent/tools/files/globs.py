"""Which entries under a folder a call asks for."""

import re
from fnmatch import fnmatchcase
from pathlib import Path

from agent.errors import ToolError
from agent.tools import names
from agent.tools.workspace import Entry

MOST_ALTERNATIVES, LONGEST_GLOB = 100, 1000
HOW_GLOBS_MATCH = (
    "`*.csv` matches at any depth, `runs/**/*.csv` matches from `path`, and case matters."
)
_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")


class Glob:
    """With a slash it matches the path from the folder; without one, the name at any depth."""

    def __init__(self, folder: Path, pattern: str | None) -> None:
        if pattern and len(pattern) > LONGEST_GLOB:
            raise ToolError(f"`glob` is over {LONGEST_GLOB:,} characters.")
        self._depth = len(folder.parts)
        pattern = names.composed(names.unescaped(pattern or "*")).removeprefix(f"{folder}/")
        self._patterns = [_segments(one) for one in _alternatives(pattern)]

    def matches(self, path: Path) -> bool:
        return () in self._remainders(path)

    def reaches_into(self, folder: Path) -> bool:
        return any(self._remainders(folder))

    def wants(self, entry: Entry) -> bool:
        """What is hidden or generated must be spelled out, as in `.github/**` or `.*`."""
        name = names.composed(entry.path.name)
        return not entry.aside or any(
            one == name or (one.startswith(".") and fnmatchcase(name, one))
            for pattern in self._patterns
            for one in pattern
        )

    def enters(self, folder: Entry) -> bool:
        return self.wants(folder) and self.reaches_into(folder.path)

    def _remainders(self, path: Path) -> set[tuple[str, ...]]:
        """What is left of the patterns once they have matched the path."""
        rests = set(self._patterns)
        for part in map(names.composed, path.parts[self._depth :]):
            deep = {rest for rest in rests if rest[:1] == ("**",)}
            heads = (rests - deep) | {rest[1:] for rest in deep}
            rests = deep | {
                rest[1:]
                for rest in heads
                if rest and (part == rest[0] or fnmatchcase(part, rest[0]))
            }
        return rests


def _segments(pattern: str) -> tuple[str, ...]:
    pattern = pattern + "**" if pattern.endswith("/") else pattern
    pattern = pattern if "/" in pattern else f"**/{pattern}"
    segments: list[str] = []
    for one in pattern.split("/"):
        if one not in ("", ".") and [*segments[-1:], one] != ["**", "**"]:
            segments.append(one)
    return (*segments, "*") if segments[-1:] == ["**"] else tuple(segments)


def _alternatives(pattern: str) -> list[str]:
    if not (found := _BRACES.search(pattern)):
        return [pattern]
    before, after = pattern[: found.start()], pattern[found.end() :]
    expanded: list[str] = []
    for choice in found[1].split(","):
        expanded += _alternatives(before + choice + after)
        if len(expanded) > MOST_ALTERNATIVES:
            raise ToolError(f"`glob` has over {MOST_ALTERNATIVES} alternatives.")
    return expanded
