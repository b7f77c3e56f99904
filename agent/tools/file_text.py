"""Help the file tools to find a model's path, read a file as text, and make excerpts."""

import codecs
import io
import json
import os
import re
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher, get_close_matches
from functools import cached_property
from heapq import nlargest
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from agent.common.errors import ToolError
from agent.common.output import PREFIX
from agent.common.redaction import REDACTED, Redactor
from agent.common.text import printable, shorten
from agent.state.briefing import DIRECTIONS_PATH, directions_in_full
from agent.state.model import AGENTS_PATH
from agent.tools.context import BuiltinContext
from agent.workspace.access import Workspace, located_path, unseen_difference, visible_name

MOST_COMPARED = 2000  # names, for a suggestion
HEAD = 8192  # bytes
CHUNK = 1 << 18  # bytes
LONGEST_LINE = 32_000_000  # characters, for `blocks`
LINE = 200  # characters shown, as are the next two
LONGEST_MATCH = 500
PASSAGE = 2000
# These bound the search for the closest passage, whatever the sizes of the file and of `old`.
FRAGMENTS = 40
PLACES = 2000
CANDIDATES = 20
COMPARED = 400
# A home folder, a variable, a drive or a URL: nobody wants a folder with such a name.
_NOT_A_FOLDER = re.compile(r"(~[\w.-]*|\$\w+|\$\{\w+\}|%\w+%|[A-Za-z]:)[/\\]|[a-z][\w+]*://")
_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_WRITES_A_MARK = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}
# In these the meaning of a byte depends on earlier ones, so a file cannot be read in parts.
_STATEFUL = re.compile("iso2022.*|hz|utf-7|idna|punycode|.*escape")
_IMAGE = re.compile(rb"\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP", re.DOTALL)
_CONTROL = re.compile(rb"\0+|[\x01-\x06\x0e-\x1a\x1c-\x1f]")


class LineTooLongError(Exception):
    """A line is over LONGEST_LINE, and the message is its number."""


@dataclass(frozen=True)
class Encoding:
    name: str = "utf-8"
    mark: bytes = b""

    @classmethod
    def of(cls, head: bytes, given: str | None, *, to_write: bool = False) -> "Encoding":
        """Choose the encoding by the byte order mark in `head`, or else `given`, or else UTF-8."""
        for mark, name in _MARKS.items():
            if head.startswith(mark):
                return cls(name, mark)
        name = _codec(given)
        if to_write and (plain := _WRITES_A_MARK.get(name)):
            return cls(plain, "\ufeff".encode(plain))
        if name in ("utf-16", "utf-32"):
            raise ToolError(
                f"The file has no byte order mark, so `encoding` must be {name}-le or {name}-be."
            )
        return cls(_WRITES_A_MARK.get(name, name))

    @property
    def width(self) -> int:
        """Count the bytes of one code unit."""
        return len("\n".encode(self.name))

    def encode(self, text: str, errors: str = "strict") -> bytes:
        try:
            return self.mark + text.encode(self.name, errors)
        except UnicodeEncodeError as error:
            character = error.object[error.start]
            raise ToolError(f"{self.name} has no {character!r}. Nothing was written.") from None


class TextFile:
    """Reads a file as text in parts, by byte offsets, in constant memory."""

    def __init__(self, file: BinaryIO, encoding: str | None = None) -> None:
        self._file = file
        self.size = file.seek(0, io.SEEK_END)
        self.head = self.read(0, HEAD)
        self.encoding = Encoding.of(self.head, encoding)
        self.start = len(self.encoding.mark)

    @classmethod
    def of(cls, text: str) -> "TextFile":
        return cls(io.BytesIO(text.encode(errors="replace")))

    @property
    def is_image(self) -> bool:
        return bool(_IMAGE.match(self.head)) and (b"\0" in self.head or not is_utf8(self.head))

    @property
    def is_binary(self) -> bool:
        """Return whether the file is binary. A log with a few runs of NULs counts as text."""
        if self.encoding.mark or (b"\0" not in self.head and is_utf8(self.head)):
            return False
        rest, controls = _CONTROL.subn(b"", self.head)
        return controls > max(2, len(rest) / 25)

    @cached_property
    def newline(self) -> str:
        """Return the line ending: a line feed, unless the file has only carriage returns."""
        if self._code("\r") not in self._units(self.head):
            return "\n"
        feed = self._code("\n")
        return "\n" if any(feed in units for _, units in self._chunks(0, self.size)) else "\r"

    def read(self, start: int, end: int) -> bytes:
        self._file.seek(start)
        return self._file.read(max(min(end, self.size) - start, 0))

    def newlines(self, start: int, end: int) -> int:
        code = self._code(self.newline)
        return sum(units.count(code) for _, units in self._chunks(start, end))

    def lines(self, start: int, end: int) -> int:
        """Count the lines between two offsets, with a last one that has no newline."""
        last = max(end - self.encoding.width, start)
        return self.newlines(start, last) + 1 if start < end else 0

    def after_lines(self, start: int, count: int) -> int:
        code = self._code(self.newline)
        for offset, units in self._chunks(start, self.size):
            if (here := units.count(code)) >= count:
                index = 0
                for _ in range(count):
                    index = units.index(code, index) + 1
                return offset + index * self.encoding.width
            count -= here
        return self.size

    def blocks(self) -> Iterator[tuple[int, str]]:
        """Yield blocks of whole lines joined by line feeds, each with the number of its first.

        Bytes that are not UTF-8 become lone surrogates.
        """
        errors = "surrogateescape" if self.encoding.width == 1 else "replace"
        chunks = (self.read(at, at + CHUNK) for at in range(self.start, self.size, CHUNK))
        number, unfinished = 1, io.StringIO()
        for text in codecs.iterdecode(chunks, self.encoding.name, errors):
            whole, newline, rest = text.rpartition(self.newline)
            if newline:
                block = unfinished.getvalue() + whole + newline
                block = block.replace("\r\n", "\n").replace(newline, "\n")
                yield number, block[:-1]
                number, unfinished = number + block.count("\n"), io.StringIO()
            unfinished.write(rest)
            if unfinished.tell() > LONGEST_LINE:
                raise LineTooLongError(number)
        if unfinished.tell():
            yield number, unfinished.getvalue()

    def _chunks(self, start: int, end: int) -> Iterator[tuple[int, "bytes | array[int]"]]:
        for offset in range(start, end, CHUNK):
            yield offset, self._units(self.read(offset, min(offset + CHUNK, end)))

    def _units(self, data: bytes) -> "bytes | array[int]":
        if (width := self.encoding.width) == 1:
            return data
        return array("H" if width == 2 else "I", data[: len(data) - len(data) % width])

    def _code(self, character: str) -> int:
        return self._units(character.encode(self.encoding.name))[0]


def path_to_read(workspace: Workspace, given: str) -> Path:
    return workspace.to_read(given, _located(workspace, given))


def path_to_write(workspace: Workspace, given: str) -> Path:
    if given.startswith(PREFIX):
        raise ToolError(f"{given} is read-only.")
    return workspace.to_write(given, _located(workspace, given))


def file_to_change(workspace: Workspace, given: str) -> Path | None:
    """Return the file that a tool would write, or None if it will refuse the path."""
    with suppress(ToolError, OSError, ValueError):
        return None if (path := path_to_write(workspace, given)).is_dir() else path
    return None


def open_file(context: BuiltinContext, path: str) -> BinaryIO:
    """Open the file that a workspace path or a `stayer:` reference names."""
    if path == DIRECTIONS_PATH:
        return io.BytesIO(directions_in_full(context.state).encode())
    if path == AGENTS_PATH:
        return io.BytesIO(context.state.context_files.instructions.encode())
    if path.startswith(PREFIX) and context.outputs.path_of(name := path.removeprefix(PREFIX)):
        try:
            return context.outputs.open(name)
        except FileNotFoundError:
            raise ToolError(f"{path} does not exist.") from None
    file = context.outputs.image_at(path) or path_to_read(context.workspace, path)
    return must_be_file(context.workspace, path, file).open("rb")


def must_be_file(workspace: Workspace, given: str, path: Path) -> Path:
    if path.is_file():
        return path
    if path.is_dir():
        raise ToolError(f"{given} is not a file: it is a folder, which list_files shows.")
    if path.exists():
        raise ToolError(f"{given} is not a file: it is a pipe, socket or device.")
    raise missing_file(workspace, given, path)


def missing_file(workspace: Workspace, given: str, path: Path) -> ToolError:
    """Make the error for a path that does not exist, with the nearest ones that do."""
    if path.is_symlink() or _located(workspace, given).is_symlink():
        return ToolError(f"{given} is a broken link.")
    said = f"{visible_name(given)} does not exist."
    if not path.is_relative_to(workspace.root) or given.startswith(PREFIX):
        return ToolError(said)
    if not (near := _nearest(workspace, path)):
        return ToolError(f"{said} list_files shows what there is.")
    difference = unseen_difference(str(path), str(near[0]))
    listed = ", ".join(map(workspace.name_of, near[:1] if difference else near))
    return ToolError(f"{said} There is: {listed}\n{difference}".strip())


def call_text(tool: str, **arguments: object) -> str:
    """Write a call for the model to copy, without the arguments that are empty."""
    given = (f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in arguments.items() if v)
    return f"{tool}({', '.join(given)})"


def is_utf8(start: bytes) -> bool:
    """Return whether the start of a file is UTF-8. Its last character may be cut."""
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return False
    return True


def redacted(text: str, redactor: Redactor, after: str = "") -> str:
    """Redact secrets before an excerpt can split one. Lines keep their numbers."""
    for secret in redactor.secrets:
        text = text.replace(secret, REDACTED + "\n" * secret.count("\n"))
    return redactor.by_shape(text, after)


def around(line: str, start: int = 0, end: int = 0) -> str:
    """Cut a long line down to the part with the match from `start` to `end`."""
    if end - start > LONGEST_MATCH:
        half = LONGEST_MATCH // 2
        line, end = f"{line[: start + half]}…{line[end - half :]}", start + LONGEST_MATCH + 1
    spare = max(LINE - (end - start), 0)
    first = max(min(start - spare // 2, len(line) - (end - start) - spare), 0)
    last = first + (end - start) + spare
    return ("…" if first else "") + _legible(line[first:last]) + ("…" if last < len(line) else "")


def closest_passage(text: str, old: str) -> str:
    found = _closest(_lowered(text), _lowered(old))
    if found is None:
        return "Nothing there is like it. Read the file, and copy the text exactly."
    end = min(found + len(old), len(text))
    first = max(text.rfind("\n", 0, found) + 1, found - LINE)
    last = min(text.find("\n", end - 1) % (len(text) + 1), end + LINE)
    line = text.count("\n", 0, first) + 1
    passage = _legible(shorten(text[first:last], PASSAGE))
    difference = unseen_difference(old, text[found : end + 1])
    return f"The closest passage starts at line {line}:\n{passage}\n{difference}".rstrip("\n")


def _located(workspace: Workspace, given: str) -> Path:
    expanded = os.path.expanduser(given)  # noqa: PTH111 (pathlib raises for an unknown user)
    found = _NOT_A_FOLDER.match(expanded)
    if found and not (workspace.root / Path(expanded).parts[0]).exists():
        raise ToolError(f"{found[0]} is not expanded here. Give a path inside the workspace.")
    return located_path(workspace.root, expanded)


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


def _codec(given: str | None) -> str:
    try:
        name = codecs.lookup(given or "utf-8").name
        "\n".encode(name)  # refuses what is no text encoding, such as base64
    except (LookupError, ValueError):
        raise ToolError(
            f"`encoding` cannot be {given!r}. Use a name such as latin-1, cp1252 or utf-16-le."
        ) from None
    if _STATEFUL.fullmatch(name):
        raise ToolError(f"`encoding` cannot be {given!r}. A command such as iconv can convert it.")
    return name


def _closest(text: str, old: str) -> int | None:
    """Return where the text is most like `old`. Its fragments vote, and rare ones count more."""
    size = min(max(len(old) // 4, 3), 12, len(old))
    votes: defaultdict[int, float] = defaultdict(float)
    for offset in range(0, len(old) - size + 1, len(old) // FRAGMENTS + 1):
        places: list[int] = []
        place = -1
        while len(places) < PLACES and (place := text.find(old[offset:][:size], place + 1)) >= 0:
            places.append(place)
        for place in places:
            votes[max(place - offset, 0)] += 1 / len(places)
    wanted = old[:COMPARED]

    def likeness(start: int) -> tuple[float, bool]:
        there = text[start : start + len(wanted)]
        return SequenceMatcher(None, wanted, there, autojunk=False).ratio(), there[:1] == old[0]

    best = max(nlargest(CANDIDATES, votes, key=votes.__getitem__), key=likeness, default=None)
    return best if best is not None and likeness(best)[0] >= 0.5 else None


def _lowered(text: str) -> str:
    return text.replace("İ", "I").lower()  # the one letter that would change the length


def _legible(text: str) -> str:
    return printable(text.encode(errors="surrogateescape").decode(errors="backslashreplace"))
