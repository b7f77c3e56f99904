"""The folder that the file tools are confined to."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from agent.tools.declare import ToolError

_CLUTTER = ("__pycache__", "node_modules")


@dataclass(frozen=True)
class Workspace:
    root: Path
    is_stored_state: Callable[[Path], bool]
    read_only: tuple[Path, ...] = ()

    def to_read(self, given: str) -> Path:
        path = Path(os.path.realpath(self.root / given))
        if not path.is_relative_to(self.root):
            raise ToolError(f"{given} is outside the workspace. Use a path that list_files shows.")
        if _is_env_file(path) or _is_env_file(Path(given)) or self._is_private(path):
            raise ToolError(f"{given} is private: the file tools do not reach it.")
        return path

    def can_read(self, given: str) -> bool:
        try:
            self.to_read(given)
        except (ToolError, OSError, ValueError):
            return False
        return True

    def to_write(self, given: str) -> Path:
        path = self.to_read(given)
        in_git = ".git" in (part.lower() for part in path.relative_to(self.root).parts)
        if in_git or any(_same_file(path, other) for other in self.read_only):
            raise ToolError(f"{given} is read-only.")
        return path

    def files(self, folder: Path) -> Iterator[Path]:
        """What a person would think of as the files here: no hidden ones, no virtualenvs."""
        for parent, folders, names in os.walk(folder):
            folders[:] = sorted(name for name in folders if self._shows(Path(parent, name)))
            for path in (Path(parent, name) for name in sorted(names)):
                if self._shows(path) and path.is_file():
                    yield path

    def name_of(self, path: Path) -> str:
        return str(path.relative_to(self.root))

    def _shows(self, path: Path) -> bool:
        if path.name.startswith(".") or path.name in _CLUTTER:
            return False
        return self.can_read(str(path)) and not os.access(path / "pyvenv.cfg", os.F_OK)

    def _is_private(self, path: Path) -> bool:
        return self.is_stored_state(path) or _same_file(path, self.root / ".env")


def _is_env_file(path: Path) -> bool:
    name = path.name.lower()
    return name == ".env" or (name.startswith(".env.") and name != ".env.example")


def _same_file(one: Path, other: Path) -> bool:
    try:
        return one == other or one.samefile(other)
    except OSError:
        return False
