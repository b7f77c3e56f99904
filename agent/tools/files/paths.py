"""From the path that a model gives to a file, or to an error that says what there is."""

import io
import json
import os
import re
import unicodedata
from contextlib import suppress
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from agent.errors import ToolError
from agent.state import directions
from agent.tools import names
from agent.tools.context import BuiltinContext
from agent.tools.outputs import PREFIX
from agent.tools.workspace import Workspace

MOST_COMPARED = 2000  # names, for a suggestion
# A home folder, a variable, a drive or a URL: nobody wants a folder with such a name.
_NOT_A_FOLDER = re.compile(r"(~[\w.-]*|\$\w+|\$\{\w+\}|%\w+%|[A-Za-z]:)[/\\]|[a-z][\w+]*://")


def to_read(workspace: Workspace, given: str) -> Path:
    return workspace.to_read(given, _located(workspace, given))


def to_write(workspace: Workspace, given: str) -> Path:
    if given.startswith(PREFIX):
        raise ToolError(f"{given} is read-only.")
    return workspace.to_write(given, _located(workspace, given))


def file_to_change(workspace: Workspace, given: str) -> Path | None:
    """Return the file that a tool would write, or None if it will refuse the path."""
    with suppress(ToolError, OSError, ValueError):
        return None if (path := to_write(workspace, given)).is_dir() else path
    return None


def open_file(context: BuiltinContext, path: str) -> BinaryIO:
    """Open the file that a workspace path or a `stayer:` reference names."""
    if path == directions.PATH:
        return io.BytesIO(directions.in_full(context.state).encode())
    if path.startswith(PREFIX) and context.outputs.path_of(name := path.removeprefix(PREFIX)):
        try:
            return context.outputs.open(name)
        except FileNotFoundError:
            raise ToolError(f"{path} does not exist.") from None
    file = context.outputs.image_at(path) or to_read(context.workspace, path)
    return must_be_file(context.workspace, path, file).open("rb")


def must_be_file(workspace: Workspace, given: str, path: Path) -> Path:
    if path.is_file():
        return path
    if path.is_dir():
        raise ToolError(f"{given} is not a file: it is a folder, which list_files shows.")
    if path.exists():
        raise ToolError(f"{given} is not a file: it is a pipe, socket or device.")
    raise missing(workspace, given, path)


def missing(workspace: Workspace, given: str, path: Path) -> ToolError:
    if path.is_symlink() or _located(workspace, given).is_symlink():
        return ToolError(f"{given} is a broken link.")
    said = f"{names.visible(given)} does not exist."
    if not path.is_relative_to(workspace.root) or given.startswith(PREFIX):
        return ToolError(said)
    if not (near := _nearest(workspace, path)):
        return ToolError(f"{said} list_files shows what there is.")
    difference = names.unseen_difference(str(path), str(near[0]))
    listed = ", ".join(map(workspace.name_of, near[:1] if difference else near))
    return ToolError(f"{said} There is: {listed}\n{difference}".strip())


def call_text(tool: str, **arguments: object) -> str:
    """Write a call for the model to copy, without the arguments that are empty."""
    given = (f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in arguments.items() if v)
    return f"{tool}({', '.join(given)})"


def _located(workspace: Workspace, given: str) -> Path:
    expanded = os.path.expanduser(given)  # noqa: PTH111 (pathlib raises for an unknown user)
    found = _NOT_A_FOLDER.match(expanded)
    if found and not (workspace.root / Path(expanded).parts[0]).exists():
        raise ToolError(f"{found[0]} is not expanded here. Give a path inside the workspace.")
    return names.located(workspace.root, expanded)


def _nearest(workspace: Workspace, path: Path) -> list[Path]:
    folder = next(parent for parent in path.parents if parent.is_dir())
    name, *rest = path.relative_to(folder).parts
    beside: list[Path] = []
    with suppress(OSError):
        beside = sorted(folder.iterdir())
    alike = [one for one in beside if _folded(one.name) == _folded(name)]
    others = (one.joinpath(*rest) for one in alike or beside[:MOST_COMPARED])
    known = [one for one in others if os.path.lexists(one) and workspace.can_read(str(one))]
    if alike and known:
        return known[:3]
    known += islice(workspace.files(workspace.root), MOST_COMPARED)
    by_name = {str(one.relative_to(workspace.root)): one for one in known}
    wanted = str(path.relative_to(workspace.root))
    return [by_name[one] for one in get_close_matches(wanted, by_name, cutoff=0.3)]


def _folded(name: str) -> str:
    plain = unicodedata.normalize("NFKD", name).casefold()
    return "".join(filter(str.isalnum, plain))
