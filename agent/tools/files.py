"""Define the tools read_file, write_file and edit_file.

A read says what it left out. An edit changes the matched text, and no other byte.
"""

import codecs
import io
import json
import os
import re
import threading
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path
from weakref import WeakValueDictionary

from pydantic import NonNegativeInt, PositiveInt

from agent.common import secret_shapes
from agent.common.errors import ToolError
from agent.common.fs import Disk
from agent.common.output import PREFIX
from agent.common.redaction import REDACTED, Redactor
from agent.common.text import counted, fitting, shorten
from agent.tools import documents, file_text, notebooks
from agent.tools.context import STARS, BuiltinContext, refuse_masks, with_stars
from agent.tools.declare import tool
from agent.tools.file_text import Encoding, TextFile, call_text

MOST_COUNTED = 256_000_000  # bytes; past that, the lines that remain are not counted
LARGEST_FILE = 20_000_000  # bytes, to edit, or to compare with what replaces it
LISTED_MATCHES = 20
_ENDING = r"(?:\r\n|(?<!\r)\n)"
_PARSERS: dict[str, Callable[[str], object]] = {".json": json.loads, ".toml": tomllib.loads}
_locks: "WeakValueDictionary[Path, threading.Lock]" = WeakValueDictionary()
_locks_lock = threading.Lock()


@tool(repeatable=True)
def read_file(
    context: BuiltinContext,
    path: str,
    offset: NonNegativeInt = 0,
    start_line: PositiveInt | None = None,
    end_line: PositiveInt | None = None,
    encoding: str | None = None,
    page: PositiveInt = 1,
) -> str:
    """Read a text file, or a PDF from `page`."""
    if offset >= 2**63:
        raise ToolError("No file is as long as that `offset`.")
    if offset and (start_line or end_line):
        raise ToolError("Give `offset`, which counts bytes, or a range of lines, and not both.")
    if start_line and end_line and end_line < start_line:
        raise ToolError(f"`end_line` ({end_line}) is before `start_line` ({start_line}).")
    budget = max(context.outputs.limit - len(path) - 400, 100)
    with file_text.open_file(context, path) as source:
        file = TextFile(source, encoding)
        if documents.is_pdf(file.head, path):
            if start_line or end_line:
                raise ToolError(f"{path} is a PDF: give `page`, and no range of lines.")
            text, following = documents.pages(source, path, page, budget)
            reader = _Reader(TextFile.of(text), path, None, budget, context.redactor, page)
            return reader.page(offset, following)
        if file.size and not (encoding or file.is_image):
            documents.refuse_as_pdf(path, page)
        file = file if encoding else notebooks.as_shown(path, file, context.redactor)
        if file.is_image:
            raise ToolError(f"{path} is an image. Use {call_text('view_image', path=path)}.")
        if file.is_binary and not encoding and not path.startswith(PREFIX):
            raise ToolError(
                f"{path} is binary: read it with a command. If it is text, such as UTF-16 with no "
                "byte order mark, give `encoding`."
            )
        if file.size == file.start:
            return "(the file is empty)"
        reader = _Reader(file, path, encoding, budget, context.redactor)
        if start_line or end_line:
            return reader.lines(start_line or 1, end_line)
        return reader.page(offset)


@tool(repeatable=True)
def write_file(
    context: BuiltinContext,
    path: str,
    content: str,
    encoding: str | None = None,
    append: bool = False,
) -> str:
    """Create a text file, replace all of it, or `append`."""
    file = file_text.path_to_write(context.workspace, path)
    wrote = f"Wrote {len(content)} characters to {path}."
    if path.endswith("/"):
        raise ToolError(f"{path} names a folder. Give a file's name: its folders are created.")
    if not file.exists():
        if file.suffix.lower() == ".pdf" and not content.startswith("%PDF-"):
            raise ToolError(f"{path} would not open: text is no PDF. Make it with a command.")
        refuse_masks("", content, context)
        data = _encoded(content, Encoding.of(b"", encoding, to_write=True))
        file.parent.mkdir(parents=True, exist_ok=True)
        Disk().replace(file, [data], mode=0o666)
        return wrote
    with _changing(file_text.must_be_file(context.workspace, path, file), path) as before:
        chosen = Encoding.of(before, encoding, to_write=True)
        old = before.decode(chosen.name, "replace").removeprefix("\ufeff")
        if append:
            return _append(context, file, path, before, content, encoding)
        refuse_masks(old, content, context)
        data = _encoded(content, chosen)
        notebooks.refuse_to_break(path, before, data, context.redactor)
        if not context.dry_run:
            Disk().rewrite(file, data)
    remarks = _remarks(before, content, chosen, is_given=bool(encoding))
    return " ".join((wrote, *remarks, *_what_is_gone(old, content, context.redactor)))


@tool
def edit_file(
    context: BuiltinContext,
    path: str,
    old: str,
    new: str,
    all: bool = False,
    encoding: str | None = None,
) -> str:
    """Replace the one place in a file where the text `old` stands.
    With `all`, replace each."""
    file = file_text.path_to_write(context.workspace, path)
    file_text.must_be_file(context.workspace, path, file)
    if not old:
        raise ToolError("`old` is empty. Give the text to replace, or `append` with write_file.")
    with _changing(file, path) as data:
        if len(data) > LARGEST_FILE:
            raise _too_large(f"{path} is")
        source = TextFile(io.BytesIO(data), encoding)
        text = _decoded(source, path, old, new, is_given=bool(encoding))
        notebook = None if encoding else notebooks.parsed(path, data, context.redactor)
        text = notebook.editable if notebook else text
        flat = _flat(text).replace(source.newline, "\n")
        searched, newline = (text, source.newline) if "\r" in old else (flat, "\n")
        if not (count := searched.count(old)):
            has_a_mask = REDACTED in old or "****" in old
            if has_a_mask and context.redactor.secret_in(text, by_shape=True):
                advice = "If it has a secret's mask, leave that out."
            else:
                shown = file_text.redacted(flat, context.redactor)
                advice = file_text.closest_passage(shown, _flat(old))
            raise ToolError(f"`old` is not in {path}. {advice}")
        if not all:
            _refuse_several(path, searched, newline, old)
        if len(text) + count * (len(new) - len(old)) > LARGEST_FILE:
            raise _too_large("The result would be")
        result = _replaced(text, source.newline, old, new)
        parse = _PARSERS.get(file.suffix.lower()) if context.state.quirks.small else None
        if parse and (fault := _fault(parse, result)) and not _fault(parse, text):
            raise ToolError(f"{path} would no longer parse: {fault}. `new` replaces all of `old`.")
        refuse_masks(text, result, context)
        result = notebook.edited(result) if notebook else result
        edited = source.encoding.encode(result, "surrogateescape")
        notebooks.refuse_to_break(path, data, edited, context.redactor)
        if edited == data:
            return f"{path} is unchanged: `new` is the same as `old`."
        if not context.dry_run:
            Disk().rewrite(file, edited)
    return f"Edited {path} in {counted(count, 'place')}." if all else f"Edited {path}."


@dataclass(frozen=True)
class _Reader:
    """Gives a page of a file, from a byte offset or by line numbers."""

    file: TextFile
    path: str
    encoding: str | None
    budget: int  # bytes
    redactor: Redactor
    pdf_page: int | None = None  # offsets count from its start

    def page(self, offset: int, next_pdf_page: int | None = None) -> str:
        if offset >= self.file.size:
            return f"(the file ends at byte {self.file.size})"
        start = self._start_of_character(max(offset, self.file.start))
        text, end = self._text(start, start + self.budget)
        if end == self.file.size:
            return f"{text}\n[Read on: {self._call(page=next_pdf_page)}]" if next_pdf_page else text
        lines = f", in {counted(count, 'line')}" if (count := self._lines_after(end)) else ""
        return f"{text}\n[{self.file.size - end:,} more bytes{lines}: {self._call(offset=end)}]"

    def lines(self, first: int, last: int | None) -> str:
        file = self.file
        start = file.after_lines(file.start, first - 1)
        if start == file.size:
            return f"(the file has only {counted(file.lines(file.start, file.size), 'line')})"
        limit = min(start + self.budget, file.size)
        fitting = file.lines(start, limit) if limit == file.size else file.newlines(start, limit)
        if not fitting:
            text, end = self._text(start, limit)
            rest = self._remaining(file.after_lines(start, 1))
            return f"{text}\n[Line {first} is cut short, {rest}. Read on: {self._call(offset=end)}]"
        count = min(fitting, last - first + 1) if last else fitting
        text, end = self._text(start, file.after_lines(start, count))
        reached = first + count - 1
        note = f"Lines {first} to {reached}, {self._remaining(end)}"
        if end < file.size:
            unread = last if last and last > reached else None
            note += f": {self._call(start_line=reached + 1, end_line=unread)}"
        return text.removesuffix("\n") + f"\n[{note}]"

    def _remaining(self, offset: int) -> str:
        if offset == self.file.size:
            return "and no lines remain"
        if count := self._lines_after(offset):
            return f"with {counted(count, 'more line')} after"
        return f"with {self.file.size - offset:,} more bytes after, too many to count their lines"

    def _lines_after(self, offset: int) -> int | None:
        size = self.file.size
        return self.file.lines(offset, size) if size - offset <= MOST_COUNTED else None

    def _call(self, **where: int | None) -> str:
        where = {"page": self.pdf_page} | where
        return call_text("read_file", path=self.path, encoding=self.encoding, **where)

    def _start_of_character(self, offset: int) -> int:
        name, width = self.file.encoding.name, self.file.encoding.width
        offset -= offset % width
        for start in range(offset, max(offset - 4, self.file.start - 1), -width):
            first = self.file.read(start, start + 4).decode(name, "replace")[:1]
            if first != "\ufffd" and start + len(first.encode(name)) > offset:
                return start
        return offset

    def _text(self, start: int, end: int) -> tuple[str, int]:
        """Decode a page, and return the offset that it reaches, never inside a character."""
        name = self.file.encoding.name
        data, note = self._masked(start, end)
        is_last = start + len(data) >= self.file.size
        try:
            text = (decoder := codecs.getincrementaldecoder(name)()).decode(data, is_last)
        except UnicodeDecodeError as error:
            if not (self.file.encoding.mark or self.path.startswith(PREFIX)):
                raise self._undecodable(start + error.start) from None
            text = (decoder := codecs.getincrementaldecoder(name)("replace")).decode(data, is_last)
            note += f"\n[Bytes that are not {name.upper()} are shown as \ufffd.]"
        text = re.sub("\0{32,}", lambda run: f"[{len(run[0]):,} NUL characters]", text)
        return text + note, start + len(data) - len(decoder.getstate()[0])

    def _masked(self, start: int, end: int) -> tuple[bytes, str]:
        """Return a page with stars for each secret, even one that it cuts, and a note on those."""
        reach = 4 * max([secret_shapes.REACH, *map(len, self.redactor.secrets)])  # in bytes
        before = min(start, reach)
        stored = self.file.read(start - before, end + reach)
        data = with_stars(stored, self.file.encoding.name, self.redactor)
        page = slice(before, before + end - start)
        return data[page], "" if data[page] == stored[page] else STARS

    def _undecodable(self, offset: int) -> ToolError:
        file = self.file
        place = f"offset {offset}"
        if offset <= MOST_COUNTED:
            place = f"line {file.newlines(file.start, offset) + 1}"
        return ToolError(
            f"{self.path} is not {file.encoding.name.upper()}: it has the byte "
            f"0x{file.read(offset, offset + 1).hex()} at {place}. Give its `encoding`, such as "
            "latin-1 or cp1252. If it is not text, read it with a command."
        )


@contextmanager
def _changing(file: Path, given: str) -> Iterator[bytes]:
    """Lock a file against other tasks, and give its content, up to one byte past the limit."""
    if not (file.stat().st_mode & 0o222 and os.access(file, os.W_OK)):  # root has access to all
        raise ToolError(f"{given} is read-only: its permissions do not allow writing.")
    with _locks_lock:
        lock = _locks.setdefault(file, threading.Lock())
    with lock:
        with file.open("rb") as source:
            data = source.read(LARGEST_FILE + 1)
        if documents.is_pdf(data, given):
            raise ToolError(f"{given} is a PDF, which this would break. Change it with a command.")
        yield data


def _append(
    context: BuiltinContext, file: Path, path: str, before: bytes, lines: str, encoding: str | None
) -> str:
    """Add lines on a line of their own, with the file's encoding and line endings."""
    if len(before) > LARGEST_FILE:
        raise _too_large(f"{path} is")
    source = TextFile(io.BytesIO(before), encoding)
    text = _decoded(source, path, "\n", lines, is_given=bool(encoding))
    opening = "\n" if text and not text.endswith(("\n", "\r")) else ""
    added = opening + _flat(lines).removesuffix("\n") + "\n"
    result = text + added.replace("\n", "\r\n" if "\r\n" in text else source.newline)
    refuse_masks(text, result, context)
    data = source.encoding.encode(result, "surrogateescape")
    notebooks.refuse_to_break(path, before, data, context.redactor)
    if not context.dry_run:
        Disk().rewrite(file, data)
    return f"Appended {counted(len(lines.splitlines()), 'line')} to {path}."


def _what_is_gone(old: str, new: str, redactor: Redactor) -> Iterator[str]:
    kept, lines = set(new.splitlines()), file_text.redacted(old, redactor).splitlines()
    if "\0" not in old and (gone := [line for line in lines if line.strip() and line not in kept]):
        shown = "\n".join(fitting((shorten(line, 200) for line in gone), 1000, "…"))
        yield f"That removed {counted(len(gone), 'line')}, which it held before:\n{shown}"


def _encoded(content: str, encoding: Encoding) -> bytes:
    return encoding.encode(content.removeprefix("\ufeff") if encoding.mark else content)


def _remarks(before: bytes, content: str, encoding: Encoding, *, is_given: bool) -> Iterator[str]:
    if encoding.mark and before.startswith(encoding.mark):
        yield f"It keeps its byte order mark, and is {encoding.name.upper()}."
    elif not is_given and (b"\0" in before or not file_text.is_utf8(before)):
        yield "It was not UTF-8 text, and now it is. For another encoding, give `encoding`."
    if "\r\n".encode(encoding.name) in before and "\n" in content and "\r\n" not in content:
        yield "Its lines ended in CRLF, and now end in LF."


def _refuse_several(path: str, text: str, newline: str, old: str) -> None:
    starts = [text.find(old)]  # they may overlap
    while len(starts) < LISTED_MATCHES and (start := text.find(old, starts[-1] + 1)) >= 0:
        starts.append(start)
    if len(starts) == 1:
        return
    lines = dict.fromkeys(str(text.count(newline, 0, start) + 1) for start in starts)
    count = max(text.count(old), len(starts))
    which = f"the first {len(starts)} " if count > len(starts) else ""
    where = f"{'lines' if len(lines) > 1 else 'line'} {', '.join(lines)}"
    raise ToolError(
        f"`old` stands {count:,} times, {which}at {where} of {path}. Give more of the text around "
        "the one that you mean, or set `all` to replace each."
    )


def _replaced(text: str, newline: str, old: str, new: str) -> str:
    """Replace text. A line feed in `old` matches any ending, and one in `new` copies it."""
    if "\r" not in text or "\n" not in old + new or _flat(old) == _flat(new) != old:
        return text.replace(old, new)
    *lines, last = [new] if "\r" in new else new.split("\n")
    if newline == "\r":
        return text.replace(old.replace("\n", "\r"), "\r".join([*lines, last]))
    line_end, of_the_line = -1, ""

    def with_endings(found: re.Match[str]) -> str:
        nonlocal line_end, of_the_line
        if line_end < found.end():  # a last line with no ending takes that of the line before it
            line_end = text.find("\n", found.end()) % (len(text) + 1)
            feed = text.rfind("\n", 0, line_end + 1)
            of_the_line = "\r\n" if text[feed - 1 : feed] == "\r" else "\n"
        endings = re.findall(_ENDING, found[0]) or [of_the_line]
        return "".join(map(str.__add__, lines, chain(endings, repeat(endings[-1])))) + last

    old_lines = [old] if "\r" in old else old.split("\n")
    return re.sub(_ENDING.join(map(re.escape, old_lines)), with_endings, text)


def _fault(parse: Callable[[str], object], text: str) -> str:
    try:
        parse(text)
    except (ValueError, RecursionError) as error:
        return str(error)
    return ""


def _is_the_same_in_any_encoding(data: bytes, old: str, new: str) -> bool:
    """Return whether an edit is ASCII and follows no high byte, as it may in Shift-JIS or GBK."""
    if not (old + new).isascii():
        return False
    first_line = re.escape(old.splitlines()[0].encode())
    return old < "0" or not re.search(rb"[\x80-\xff]" + first_line, data)


def _decoded(source: TextFile, path: str, old: str, new: str, *, is_given: bool) -> str:
    name, data = source.encoding.name, source.read(source.start, source.size)
    if source.is_binary and not is_given:
        raise ToolError(f"{path} is binary. If it is text, such as UTF-16, give its `encoding`.")
    is_safe = name == "utf-8" and (
        source.encoding.mark or _is_the_same_in_any_encoding(data, old, new)
    )
    errors = "surrogateescape" if is_safe else "strict"
    try:
        text = data.decode(name, errors)
    except UnicodeDecodeError as error:
        line = source.newlines(source.start, source.start + error.start) + 1
        advice = "Use a command" if source.encoding.mark else "Give its `encoding`, such as latin-1"
        raise ToolError(
            f"{path} is not {name.upper()}: it has the byte {data[error.start]:#04x} at line "
            f"{line}. Nothing was changed. {advice}."
        ) from None
    if text.encode(name, errors) != data:
        raise ToolError(f"Saving {path} as {name} would change other bytes too. Use a command.")
    return text


def _flat(text: str) -> str:
    return text.replace("\r\n", "\n")


def _too_large(subject: str) -> ToolError:
    return ToolError(f"{subject} over {LARGEST_FILE:,} bytes, too large to edit. Use a command.")
