"""Which entries under a folder a call asks for."""

from collections.abc import Callable, Iterable
from pathlib import Path

from agent.errors import ToolError
from agent.tools import names
from agent.tools.workspace import Entry

MOST_ALTERNATIVES = 100
LONGEST_GLOB = 1000
HOW_GLOBS_MATCH = (
    "`*.csv` matches at any depth, `runs/**/*.csv` matches from `path`, and case matters."
)


class Glob:
    """With a slash it matches the path from the folder; without one, the name at any depth."""

    def __init__(self, folder: Path, pattern: str | None) -> None:
        if pattern and len(pattern) > LONGEST_GLOB:
            raise ToolError(f"`glob` is over {LONGEST_GLOB:,} characters.")
        pattern = names.composed(names.unescaped(pattern or "*")).removeprefix(f"{folder}/")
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

    def wants(self, entry: Entry) -> bool:
        """What is hidden or generated must be spelled out, as in `.github/**` or `.*`."""
        name = names.composed(entry.path.name)
        return not entry.aside or name in self._parts or self._hidden(name)

    def enters(self, folder: Entry) -> bool:
        return self.wants(folder) and self.reaches_into(folder.path)

    def _relative(self, path: Path) -> str:
        return names.composed("/".join(path.parts[self._depth :]))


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
