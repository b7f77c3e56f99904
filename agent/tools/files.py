"""The file tools."""

import codecs
import io
import stat
from collections.abc import Callable
from contextlib import suppress
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from pydantic import NonNegativeInt

from agent.fs import Disk
from agent.state import directions
from agent.state.clean import one_line
from agent.state.words import counted
from agent.tools.context import BuiltinContext
from agent.tools.declare import ToolError, tool
from agent.tools.outputs import PREFIX

MOST_FILES = 20_000
LARGEST_FILE = 20_000_000  # to edit or search
LISTED_FILES, FOUND_FILES, LINES_PER_FILE = 200, 30, 3


@tool(repeatable=True)
def read_file(context: BuiltinContext, path: str, offset: NonNegativeInt = 0) -> str:
    """Read a text file. A long one comes in parts."""
    page = context.outputs.limit - len(path) - 200
    margin = max((len(secret.encode()) for secret in context.cleaner.secrets), default=0)
    before = min(offset, margin)
    with _open(context, path) as source:
        size = source.seek(0, io.SEEK_END)
        source.seek(offset - before)
        data = source.read(before + page + margin)
    for secret in map(str.encode, context.cleaner.secrets):  # even where a page cuts through one
        data = data.replace(secret, b"*" * len(secret))
    data = data[before : before + page]
    if b"\0" in data and not path.startswith(PREFIX):
        raise ToolError(f"{path} is not UTF-8 text: it is binary, or UTF-16.")
    decoder = codecs.getincrementaldecoder("utf-8-sig")(errors="replace")
    text = decoder.decode(data, final=offset + len(data) >= size)
    end = offset + len(data) - len(decoder.getstate()[0])
    if end < size:
        return f'{text}\n[{size - end:,} more bytes: read_file(path="{path}", offset={end})]'
    return text or ("(the file is empty)" if size == 0 else f"(the file ends at byte {size})")


@tool(repeatable=True)
def write_file(context: BuiltinContext, path: str, content: str) -> str:
    """Create a text file, or replace all of it."""
    _write(context.workspace.to_write(path), content.encode())
    return f"Wrote {len(content)} characters to {path}."


@tool
def edit_file(context: BuiltinContext, path: str, old: str, new: str) -> str:
    """Replace the one place in a file where the text `old` stands."""
    file = _existing(context, path, context.workspace.to_write(path))
    if file.stat().st_size > LARGEST_FILE:
        raise ToolError(f"{path} is over {LARGEST_FILE:,} bytes, too large to edit.")
    data, was, becomes = file.read_bytes(), old.encode(), new.encode()
    dos = [text.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n") for text in (was, becomes)]
    if b"\r\n" in data and dos[0] in data:
        was, becomes = dos
    if not was or data.count(was) != 1:
        raise ToolError(f"`old` must stand once in {path}, and stands {data.count(was)} times.")
    _write(file, data.replace(was, becomes))
    return f"Edited {path}."


@tool(repeatable=True)
def list_files(context: BuiltinContext, path: str = ".") -> str:
    """List the files in the workspace, or in one of its folders."""
    files = _under(context, path)
    count = f"{'at least ' if len(files) == MOST_FILES else ''}{counted(len(files), 'file')}"
    shallow_first = sorted(files, key=lambda file: len(file.parts))[:LISTED_FILES]
    lines = [f"{count}.", *map(context.workspace.name_of, shallow_first)]
    if len(files) > LISTED_FILES:
        lines.append(f"[{len(files) - LISTED_FILES} more: list one folder to see them]")
    return "\n".join(lines)


@tool(repeatable=True)
def search_files(context: BuiltinContext, text: str, path: str = ".") -> str:
    """Find the lines that hold some text, in any letter case."""
    files, wanted = _under(context, path), text.casefold()
    found = []
    for file in files:
        count, first = 0, []
        for number, line in enumerate(_lines(file), 1):
            if wanted in line.casefold():
                count += 1
                if count <= LINES_PER_FILE:
                    first.append(f"  line {number}: {one_line(context.cleaner.text(line), 200)}")
        if count:
            found.append((count, context.workspace.name_of(file), first))
    found.sort(key=lambda match: -match[0])
    lines = [f"found in {len(found)} of {counted(len(files), 'file')}."]
    if named := [
        name for name in map(context.workspace.name_of, files) if name.casefold() == wanted
    ]:
        lines.append(f"{named[0]} is a file's name. To see what it holds, use read_file.")
    for count, name, first in found[:FOUND_FILES]:
        lines += [f"{name}: {counted(count, 'matching line')}", *first]
    return "\n".join(lines)


def existing_file(context: BuiltinContext, path: str) -> Path:
    """The regular file that a workspace path or a `stayer:` reference names."""
    saved = context.outputs.path_of(path.removeprefix(PREFIX)) if path.startswith(PREFIX) else None
    return _existing(context, path, saved or context.workspace.to_read(path))


def _open(context: BuiltinContext, path: str) -> BinaryIO:
    if path == directions.PATH:
        return io.BytesIO(directions.in_full(context.state).encode())
    saved = context.outputs.path_of(path.removeprefix(PREFIX)) if path.startswith(PREFIX) else None
    if saved:
        with suppress(FileNotFoundError):
            return context.outputs.open(path.removeprefix(PREFIX))
    return existing_file(context, path).open("rb")


def _under(context: BuiltinContext, path: str) -> list[Path]:
    start = context.workspace.to_read(path)
    if start.is_dir():
        return list(islice(context.workspace.files(start), MOST_FILES))
    return [_existing(context, path, start)]


def _existing(context: BuiltinContext, given: str, path: Path) -> Path:
    if path.is_file():
        return path
    if path.exists():
        raise ToolError(f"{given} is not a file.")
    some = islice(context.workspace.files(context.workspace.root), 2000)
    near = get_close_matches(given, list(map(context.workspace.name_of, some)), cutoff=0.3)
    raise ToolError(f"{given} does not exist." + (f" There is: {', '.join(near)}" if near else ""))


TOOLS: tuple[Callable[..., str], ...] = (read_file, write_file, edit_file, list_files, search_files)


def _write(path: Path, data: bytes) -> None:
    if path.exists() and not path.is_file():
        raise ToolError(f"{path.name} is not a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else None
    Disk().replace(path, [data], mode=0o666 if mode is None else mode)
    if mode is not None:
        path.chmod(mode)  # the umask has no say over a file that was there


def _lines(file: Path) -> list[str]:
    with suppress(OSError):
        if file.stat().st_size <= LARGEST_FILE and b"\0" not in (data := file.read_bytes()):
            return data.decode("utf-8-sig", errors="replace").split("\n")
    return []
