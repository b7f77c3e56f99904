"""`--protect` patterns, which match as the lines of a .gitignore do."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from pathspec import GitIgnoreSpec

from agent.errors import UsageError

_WILDCARD = re.compile(r"[*?\[\\]")


class Patterns:
    def __init__(self, patterns: Sequence[str] = ()) -> None:
        self._patterns, self._spec = patterns, GitIgnoreSpec.from_lines(patterns)

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def matches(self, path: str) -> bool:
        """Whether a relative path matches. A folder does if all that it could hold does."""
        return self._spec.match_file(f"{path}\0" if path.endswith("/") else path)

    def covers(self, path: str) -> bool:
        """Whether it matches, or lies in a folder that does."""
        folders = (path[: slash.end()] for slash in re.finditer("/", path))
        return any(map(self.matches, (path, *folders)))

    @property
    def starts(self) -> list[str]:
        """The paths at or below which all matches lie. "" is the whole workspace."""
        found = set()
        for pattern in self._patterns:
            parts = pattern.strip("/").split("/") if "/" in pattern.rstrip("/") else []
            wild = next((n for n, part in enumerate(parts) if _WILDCARD.search(part)), len(parts))
            found.add("/".join(parts[:wild]))
        return sorted(found)


def as_pattern(given: str, root: Path) -> str:
    """Turn what a person typed, which may be a path, into the pattern that is stored."""
    path = Path(os.path.normpath(root / os.path.expanduser(given)))
    if not path.is_relative_to(root):  # it may be reached through a link, as /tmp is on macOS
        path = Path(os.path.realpath(path.parent), path.name)
    if not given.strip() or given.startswith("!"):
        raise UsageError(f"--protect {given!r}: give the files to protect, such as 'tests/**'.")
    if not path.is_relative_to(root):
        raise UsageError(f"--protect {given}: that is outside the workspace, {root}.")
    if path == root:
        return "*"
    name = str(path.relative_to(root))
    is_anchored = name != given.rstrip("/")
    if os.path.lexists(path):
        name = re.sub(r"[*?\[\]\\]| $", r"\\\g<0>", name)
    pattern = f"/{name}" if is_anchored else re.sub("^#", r"\\#", name)
    try:
        is_valid = all(one.include for one in GitIgnoreSpec.from_lines([pattern]).patterns)
    except (ValueError, re.error):
        is_valid = False
    if not is_valid:
        raise UsageError(f"--protect {given}: that is no file, and no valid pattern.")
    return pattern
