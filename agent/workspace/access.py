"""Confine the file tools to the workspace, and spell its paths so that a model can type them."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from agent.common.errors import ToolError
from agent.common.output import PREFIX
from agent.common.settings import is_env_file
from agent.state.options import Options
from agent.store.layout import WORKERS
from agent.store.ownership import is_stored
from agent.workspace.hiding import Hiding
from agent.workspace.protection import hidden_paths, read_only_paths, search
from agent.workspace.walk import Patterns, is_environment, walk

USER_FILES = ("memory.json", "history.jsonl", "next.jsonl", "forgetting.json")
_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5}|U0010[0-9a-f]{4})")
# Of the ASCII that prints: a space at either end, and a backslash that would start an escape.
_AMBIGUOUS = re.compile(rf"(?<![^/]) | (?![^/])|(?={_ESCAPE.pattern})\\")


class Kind(StrEnum):
    FILE = "file"
    FOLDER = "folder"
    FOLDER_LINK = "link to a folder"
    OUTSIDE_LINK = "link out of the workspace"
    BROKEN_LINK = "broken link"
    SPECIAL = "pipe, socket or device"
    PRIVATE = "private"
    UNREADABLE = "unreadable"


@dataclass(frozen=True)
class FolderEntry:
    path: Path
    kind: Kind
    size: int = 0
    aside: Literal["", "hidden", "generated"] = ""  # why it is left out unless it is asked for


@dataclass(frozen=True)
class Workspace:
    root: Path
    hidden: tuple[Path, ...] = ()  # besides `.env` files and agents' files, wherever they are
    read_only: tuple[Path, ...] = ()
    protected: Patterns = field(default_factory=Patterns)
    memories: Path | None = None  # the folder in which no user's memory may be planted
    hiding: Hiding | None = None
    origin: Path | None = None  # the person's checkout, to which a worktree has links

    @classmethod
    def of(cls, options: Options, dir: Path, trusted: tuple[Path, ...], hiding: Hiding) -> Self:
        """Make a run's workspace. `trusted` has the files that tell the agent what to do."""
        stores = (dir, dir / WORKERS, Path(options.mirror or ""))
        hidden = (*filter(Path.is_absolute, stores), *hidden_paths(options))
        read_only = (*trusted, *read_only_paths(options))
        protected = Patterns(options.protect)
        origin = options.origin if options.branch else None
        return cls(options.root, hidden, read_only, protected, dir / "users", hiding, origin)

    def to_read(self, given: str, located: Path | None = None) -> Path:
        """Return the real path, or raise ToolError. `located` is what `given` stands for."""
        located = located or self.root / given
        path = Path(os.path.realpath(located))
        if (linked := self._in_the_worktree(path)) and not self._is_private(located, path):
            path = linked
        if not path.is_relative_to(self.root):
            raise ToolError(f"{given} is outside the workspace. Use a path that list_files shows.")
        if self._is_private(located, path) or self._is_stored(path):
            raise ToolError(f"{given} is private: the file tools do not reach it.")
        return path

    def can_read(self, given: str) -> bool:
        try:
            self.to_read(given)
        except (ToolError, OSError, ValueError):
            return False
        return True

    def to_write(self, given: str, located: Path | None = None) -> Path:
        path = self.to_read(given, located)
        in_git = ".git" in (part.lower() for part in path.relative_to(self.root).parts)
        memories = [self.memories] if self.memories and path.name.lower() in USER_FILES else []
        is_linked = self._in_the_worktree(Path(os.path.realpath(path)))
        if (
            in_git
            or is_linked
            or any(_is_within(path, other) for other in (*self.read_only, *memories))
        ):
            raise ToolError(f"{given} is read-only.")
        as_given = os.path.normpath(located or self.root / given)  # which differs behind a link
        is_covered = any(
            self.protected.covers(os.path.relpath(one, self.root)) for one in (path, as_given)
        )
        if is_covered or not self._protected_targets.isdisjoint(map(str, (path, *path.parents))):
            raise ToolError(f"{given} is read-only: the person has protected it.")
        return path

    def files(self, folder: Path) -> Iterator[Path]:
        """Yield the files in a folder, without hidden ones and virtualenvs."""
        return (one.path for one in self.walk(folder) if one.kind is Kind.FILE and not one.aside)

    def walk(
        self, folder: Path, enters: Callable[[FolderEntry], bool] = lambda entry: not entry.aside
    ) -> Iterator[FolderEntry]:
        """Yield every entry, the shallowest first. Links to folders are not followed."""
        for listed in walk(folder):
            parent = folder / listed.path
            if listed.error:
                yield FolderEntry(parent, Kind.UNREADABLE)
            entries = {name: FolderEntry(parent / name, Kind.PRIVATE) for name in listed.stored}
            for one in (*listed.files, *listed.folders):
                entries[one.name] = self._entry(parent / one.name, one)
            yield from (entries[name] for name in sorted(entries))
            opened = (one for one in listed.folders if entries[one.name].kind is Kind.FOLDER)
            listed.folders = [one for one in opened if enters(entries[one.name])]

    def name_of(self, path: Path) -> str:
        """Name a path for a model, with escapes that `located_path` turns back into that path."""
        name = "/".join(path.parts[len(self.root.parts) :]) or "."
        text = visible_name(_AMBIGUOUS.sub(lambda found: _escape(found[0]), name))
        if (composed := composed_name(name)) != name and _is_another_file(
            path, self.root / composed
        ):
            text = "".join(one if one.isascii() else _escape(one) for one in text)
        return f"./{text}" if text.startswith(("~", PREFIX)) else text

    def _in_the_worktree(self, path: Path) -> Path | None:
        """Return the worktree's name for a path in the checkout, if a link gives it one."""
        if not (self.origin and path.is_relative_to(self.origin)):
            return None
        twin = self.root / path.relative_to(self.origin)
        return twin if os.path.realpath(twin) == str(path) else None

    def _entry(self, path: Path, found: os.DirEntry[str]) -> FolderEntry:
        try:
            kind = self._kind(path, found)
            size = found.stat().st_size if kind is Kind.FILE else 0
        except OSError:
            return FolderEntry(path, Kind.UNREADABLE)
        if found.name == "__pycache__" or (kind is Kind.FOLDER and is_environment(str(path))):
            return FolderEntry(path, kind, size, "generated")
        return FolderEntry(path, kind, size, "hidden" if found.name.startswith(".") else "")

    def _kind(self, path: Path, found: os.DirEntry[str]) -> Kind:
        target = Path(os.path.realpath(path)) if found.is_symlink() else path
        if target is not path and not (self._in_the_worktree(target) or target).is_relative_to(
            self.root
        ):
            return Kind.OUTSIDE_LINK
        if self._is_private(path, target) or (target is not path and self._is_stored(target)):
            return Kind.PRIVATE
        if found.is_symlink() and not os.access(target, os.F_OK):
            return Kind.BROKEN_LINK
        if found.is_dir():
            if found.is_symlink():
                return Kind.FOLDER_LINK
            return Kind.FOLDER if os.access(path, os.R_OK | os.X_OK) else Kind.UNREADABLE
        return Kind.FILE if found.is_file() else Kind.SPECIAL

    def _is_private(self, given: Path, target: Path) -> bool:
        if is_env_file(given.name) or is_env_file(target.name):
            return True
        if self.hiding and any(map(self.hiding.covers, {given, target})):
            return True
        is_hidden = any(_folded(one).startswith(self._hidden_prefixes) for one in (given, target))
        return is_hidden or _same_file(target, self.root / ".env")

    def _is_stored(self, path: Path) -> bool:
        inside = (path, *path.parents)[: len(path.parts) - len(self.root.parts)]
        return any(is_stored(str(one.parent), one.name) for one in inside)

    @cached_property
    def _hidden_prefixes(self) -> tuple[str, ...]:
        """List each hidden path and its target, except for those that hold the workspace."""
        paths = {_folded(one) for path in self.hidden for one in (path, os.path.realpath(path))}
        return tuple(path for path in paths if not _folded(self.root).startswith(path))

    @cached_property
    def _protected_targets(self) -> set[str]:
        return search(self.root, self.protected, self.protected.starts).link_targets


def located_path(root: Path, given: str) -> Path:
    """Find each part on disk: with its escapes undone, as given, or in another Unicode form."""
    path = root
    for part in Path(given).parts:
        meant = unescaped_name(part)
        exact = (name for name in (meant, part) if os.path.lexists(path / name))
        path /= next(exact, None) or _other_form(path, meant) or part
    return path


def visible_name(text: str) -> str:
    return "".join(one if one.isprintable() else _escape(one) for one in text)


def unescaped_name(text: str) -> str:
    def character(found: re.Match[str]) -> str:
        code = int(found[0][2:], 16)
        return os.fsdecode(bytes([code])) if found[0][1] == "x" else chr(code)

    return _ESCAPE.sub(character, text)


def composed_name(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def unseen_difference(given: str, actual: str) -> str:
    """Describe the first difference between two names, if a reader could miss it."""
    differing = (pair for pair in zip(given, actual, strict=False) if pair[0] != pair[1])
    wrote, has = next(differing, ("", ""))
    if not wrote or ((wrote + has).isascii() and any("!" <= one <= "~" for one in (wrote, has))):
        return ""
    return f"It has {_described(has)} where you wrote {_described(wrote)}."


def _folded(path: Path | str) -> str:
    """Spell a path for comparing prefixes. macOS takes a name in any letter case."""
    return f"{str(path).casefold().rstrip('/')}/"


def _is_within(path: Path, other: Path) -> bool:
    return _folded(path).startswith(_folded(os.path.realpath(other))) or _same_file(path, other)


def _same_file(one: Path, other: Path) -> bool:
    try:
        return one == other or one.samefile(other)
    except OSError:
        return False


def _described(character: str) -> str:
    name = {"\t": "TAB", "\n": "LINE FEED", "\r": "CARRIAGE RETURN"}.get(character)
    return f"{_escape(character)} ({name or unicodedata.name(character, 'no letter')})"


def _escape(character: str) -> str:
    code = ord(character)
    if code < 0x80 or 0xDC80 <= code <= 0xDCFF:  # the latter stand for bytes that are not UTF-8
        return f"\\x{code & 0xFF:02x}"
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"


def _is_another_file(path: Path, other: Path) -> bool:
    try:
        return not os.path.samestat(path.lstat(), other.lstat())
    except OSError:
        return False


def _other_form(folder: Path, name: str) -> str | None:
    if not name.isascii():
        with suppress(OSError, ValueError):
            forms = os.listdir(folder)
            same = [one for one in forms if composed_name(one) == composed_name(name)]
            return same[0] if len(same) == 1 else None
    return None
