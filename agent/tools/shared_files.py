"""Tools files in a worker, whose agents share one process and so one module of each name."""

import ast
import importlib.util
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from agent.errors import UsageError
from agent.tools.declare import Tool
from agent.tools.user_files import load_tools, tool_folders

_loaded: dict[Path, tuple[bytes, list[Tool]]] = {}
_locks = defaultdict[Path, threading.Lock](threading.Lock)


def load_shared_tools(path: Path) -> list[Tool]:
    """Again only if it has changed: a new module would break the pickles of a running tool."""
    with _locks[path]:
        source = path.read_bytes() if path.is_file() else b""
        if not (path in _loaded and _loaded[path][0] == source):
            tools = load_tools(path)
            _check_neighbours(path)
            _loaded[path] = source, tools
        return _loaded[path][1]


def _check_neighbours(path: Path) -> None:
    """Those that it imports, at any depth, must not resolve to another tools file's."""
    files, seen = [path], set[str]()
    for name in (name for file in files for name in _imports(file) if name not in seen):
        seen.add(name)
        candidates = (path.parent / name / "__init__.py", path.parent / f"{name}.py")
        if not (own := next(filter(Path.is_file, candidates), None)):
            continue
        files += own.parent.rglob("*.py") if own.name == "__init__.py" else [own]
        spec = importlib.util.find_spec(name)
        other = Path(spec.origin) if spec and spec.origin else own
        folder = other.parents[1] if other.name == "__init__.py" else other.parent
        if other != own and folder in tool_folders and not _is_the_same(own, other):
            raise UsageError(
                f"{own} has the name of {other}, which this worker has for another agent. "
                "Rename one of them, or let both agents use one tools file."
            )


def _is_the_same(own: Path, other: Path) -> bool:
    """Copies of one module are, unless it looks for files beside itself."""
    source = own.read_bytes()
    is_plain = own.name != "__init__.py" and b"__file__" not in source
    return is_plain and other.is_file() and other.read_bytes() == source


def _imports(file: Path) -> Iterator[str]:
    with suppress(OSError, SyntaxError, ValueError):  # importing it reports these
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]
