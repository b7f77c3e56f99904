"""write_file, and what any change to an existing file must respect."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from weakref import WeakValueDictionary

from agent.errors import ToolError
from agent.fs import Disk
from agent.tools.context import BuiltinContext
from agent.tools.declare import tool
from agent.tools.files import paths
from agent.tools.files.text import Encoding, is_utf8
from agent.tools.masks import refuse_masks

LARGEST_FILE = 20_000_000  # bytes, to edit, or to compare with what replaces it

_locks: "WeakValueDictionary[Path, threading.Lock]" = WeakValueDictionary()
_locks_lock = threading.Lock()


@tool(repeatable=True)
def write_file(
    context: BuiltinContext, path: str, content: str, encoding: str | None = None
) -> str:
    """Create a text file, or replace all of it."""
    file = paths.to_write(context.workspace, path)
    wrote = f"Wrote {len(content)} characters to {path}."
    if path.endswith("/"):
        raise ToolError(f"{path} names a folder. Give a file's name: its folders are created.")
    if not file.exists():
        refuse_masks("", content, context)
        data = _encoded(content, Encoding.of(b"", encoding, to_write=True))
        file.parent.mkdir(parents=True, exist_ok=True)
        Disk().replace(file, [data], mode=0o666)
        return wrote
    with changing(paths.must_be_file(context.workspace, path, file), path) as before:
        chosen = Encoding.of(before, encoding, to_write=True)
        refuse_masks(before.decode(chosen.name, "replace"), content, context)
        data = _encoded(content, chosen)
        if not context.dry_run:
            Disk().rewrite(file, data)
    return " ".join((wrote, *_remarks(before, content, chosen, is_given=bool(encoding))))


@contextmanager
def changing(file: Path, given: str) -> Iterator[bytes]:
    """Lock a file against other tasks, and give its content, up to one byte past the limit."""
    if not (file.stat().st_mode & 0o222 and os.access(file, os.W_OK)):  # root has access to all
        raise ToolError(f"{given} is read-only: its permissions do not allow writing.")
    with _locks_lock:
        lock = _locks.setdefault(file, threading.Lock())
    with lock:
        with file.open("rb") as source:
            data = source.read(LARGEST_FILE + 1)
        yield data


def _encoded(content: str, encoding: Encoding) -> bytes:
    return encoding.encode(content.removeprefix("\ufeff") if encoding.mark else content)


def _remarks(before: bytes, content: str, encoding: Encoding, *, is_given: bool) -> Iterator[str]:
    if encoding.mark and before.startswith(encoding.mark):
        yield f"It keeps its byte order mark, and is {encoding.name.upper()}."
    elif not is_given and (b"\0" in before or not is_utf8(before)):
        yield "It was not UTF-8 text, and now it is. For another encoding, give `encoding`."
    if "\r\n".encode(encoding.name) in before and "\n" in content and "\r\n" not in content:
        yield "Its lines ended in CRLF, and now end in LF."
