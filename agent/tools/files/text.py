"""A file as text. A byte order mark decides its encoding; otherwise the caller does, or UTF-8."""

import codecs
import io
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import BinaryIO

from agent.errors import ToolError

HEAD = 8192  # bytes
CHUNK = 1 << 18  # bytes
LONGEST_LINE = 32_000_000  # characters, for `blocks`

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
    pass


@dataclass(frozen=True)
class Encoding:
    name: str = "utf-8"
    mark: bytes = b""

    @classmethod
    def of(cls, head: bytes, given: str | None, *, to_write: bool = False) -> "Encoding":
        """Choose the encoding of a file that starts with `head`."""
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
        """The bytes of one code unit."""
        return len("\n".encode(self.name))

    def encode(self, text: str, errors: str = "strict") -> bytes:
        try:
            return self.mark + text.encode(self.name, errors)
        except UnicodeEncodeError as error:
            character = error.object[error.start]
            raise ToolError(f"{self.name} has no {character!r}. Nothing was written.") from None


class TextFile:
    """A file that is read as text in parts, by byte offsets, in constant memory."""

    def __init__(self, file: BinaryIO, encoding: str | None = None) -> None:
        self._file = file
        self.size = file.seek(0, io.SEEK_END)
        self.head = self.read(0, HEAD)
        self.encoding = Encoding.of(self.head, encoding)
        self.start = len(self.encoding.mark)

    @property
    def is_image(self) -> bool:
        return bool(_IMAGE.match(self.head)) and (b"\0" in self.head or not is_utf8(self.head))

    @property
    def is_binary(self) -> bool:
        """A log with a stray NUL, or with a run of them after a crash, still counts as text."""
        if self.encoding.mark or (b"\0" not in self.head and is_utf8(self.head)):
            return False
        rest, controls = _CONTROL.subn(b"", self.head)
        return controls > max(2, len(rest) / 25)

    @cached_property
    def newline(self) -> str:
        """A line feed, as for grep and sed, unless the file has only carriage returns."""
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


def is_utf8(start: bytes) -> bool:
    """Whether the start of a file is UTF-8. Its last character may be cut."""
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return False
    return True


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
