"""The folder that the file tools are confined to."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Literal

from agent.protection.patterns import Patterns
from agent.settings import is_env_file
from agent.tools import names
from agent.tools.declare import ToolError

_GENERATED = ("__pycache__", "node_modules")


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
class Entry:
    path: Path
    kind: Kind
    size: int = 0
    aside: Literal["", "hidden", "generated"] = ""  # why it is left out unless it is asked for


@dataclass(frozen=True)
class Workspace:
    root: Path
    is_stored_state: Callable[[Path], bool]
    read_only: tuple[Path, ...] = ()
    protected: Patterns = field(default_factory=Patterns)

    def to_read(self, given: str, located: Path | None = None) -> Path:
        """`located` is the path that `given` stands for, where it is not meant literally."""
        located = located or self.root / given
        path = Path(os.path.realpath(located))
        if not path.is_relative_to(self.root):
            raise ToolError(f"{given} is outside the workspace. Use a path that list_files shows.")
        if is_env_file(path.name) or is_env_file(located.name) or self._is_private(path):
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
        if in_git or any(_is_within(path, other) for other in self.read_only):
            raise ToolError(f"{given} is read-only.")
        for one in (path, Path(os.path.normpath(located or self.root / given))):  # if it is a link
            if self.protected.covers(os.path.relpath(one, self.root)):
                raise ToolError(f"{given} is read-only: the person has protected it.")
        return path

    def files(self, folder: Path) -> Iterator[Path]:
        """What a person would think of as the files here: no hidden ones, no virtualenvs."""
        return (one.path for one in self.walk(folder) if one.kind is Kind.FILE and not one.aside)

    def walk(
        self, folder: Path, enters: Callable[[Entry], bool] = lambda entry: not entry.aside
    ) -> Iterator[Entry]:
        """Every entry, the shallowest first. Links to folders are not followed."""
        waiting = deque([folder])
        while waiting:
            parent = waiting.popleft()
            try:
                with os.scandir(parent) as scan:
                    found = sorted(scan, key=lambda one: one.name)
            except OSError:
                yield Entry(parent, Kind.UNREADABLE)
                continue
            for entry in (self._entry(parent / one.name, one) for one in found):
                yield entry
                if entry.kind is Kind.FOLDER and enters(entry):
                    waiting.append(entry.path)

    def name_of(self, path: Path) -> str:
        return names.shown(self.root, path)

    def _entry(self, path: Path, found: os.DirEntry[str]) -> Entry:
        try:
            kind = self._kind(path, found)
            size = found.stat().st_size if kind is Kind.FILE else 0
        except OSError:
            return Entry(path, Kind.UNREADABLE)
        if found.name in _GENERATED or (
            kind is Kind.FOLDER and os.access(path / "pyvenv.cfg", os.F_OK)
        ):
            return Entry(path, kind, size, "generated")
        return Entry(path, kind, size, "hidden" if found.name.startswith(".") else "")

    def _kind(self, path: Path, found: os.DirEntry[str]) -> Kind:
        target = Path(os.path.realpath(path)) if found.is_symlink() else path
        if target is not path and not target.is_relative_to(self.root):
            return Kind.OUTSIDE_LINK
        if is_env_file(path.name) or is_env_file(target.name) or self._is_private(target):
            return Kind.PRIVATE
        if found.is_symlink() and not os.access(target, os.F_OK):
            return Kind.BROKEN_LINK
        if found.is_dir():
            if found.is_symlink():
                return Kind.FOLDER_LINK
            return Kind.FOLDER if os.access(path, os.R_OK | os.X_OK) else Kind.UNREADABLE
        return Kind.FILE if found.is_file() else Kind.SPECIAL

    def _is_private(self, path: Path) -> bool:
        return self.is_stored_state(path) or _same_file(path, self.root / ".env")


def _is_within(path: Path, other: Path) -> bool:
    return path.is_relative_to(os.path.realpath(other)) or _same_file(path, other)


def _same_file(one: Path, other: Path) -> bool:
    try:
        return one == other or one.samefile(other)
    except OSError:
        return False
