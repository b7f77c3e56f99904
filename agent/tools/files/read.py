"""read_file: a page of a file, from a byte offset or by line numbers."""

import codecs
import re
from dataclasses import dataclass

from pydantic import NonNegativeInt, PositiveInt

from agent.errors import ToolError
from agent.state.clean import Cleaner
from agent.state.words import counted
from agent.tools.context import BuiltinContext
from agent.tools.declare import tool
from agent.tools.files.paths import call_text, open_file
from agent.tools.files.text import TextFile
from agent.tools.masks import STARS, margin, with_stars
from agent.tools.outputs import PREFIX

MOST_COUNTED = 256_000_000  # bytes; past that, the lines that remain are not counted


@tool(repeatable=True)
def read_file(
    context: BuiltinContext,
    path: str,
    offset: NonNegativeInt = 0,
    start_line: PositiveInt | None = None,
    end_line: PositiveInt | None = None,
    encoding: str | None = None,
) -> str:
    """Read a text file. A long one comes in parts."""
    if offset >= 2**63:
        raise ToolError("No file is as long as that `offset`.")
    if offset and (start_line or end_line):
        raise ToolError("Give `offset`, which counts bytes, or a range of lines, and not both.")
    if start_line and end_line and end_line < start_line:
        raise ToolError(f"`end_line` ({end_line}) is before `start_line` ({start_line}).")
    with open_file(context, path) as source:
        file = TextFile(source, encoding)
        if file.is_image:
            raise ToolError(f"{path} is an image. Use {call_text('view_image', path=path)}.")
        if file.is_binary and not encoding and not path.startswith(PREFIX):
            raise ToolError(
                f"{path} is binary: read it with a command. If it is text, such as UTF-16 with no "
                "byte order mark, give `encoding`."
            )
        if file.size == file.start:
            return "(the file is empty)"
        budget = max(context.outputs.limit - len(path) - 400, 100)
        reader = _Reader(file, path, encoding, budget, context.cleaner)
        if start_line or end_line:
            return reader.lines(start_line or 1, end_line)
        return reader.page(offset)


@dataclass(frozen=True)
class _Reader:
    file: TextFile
    path: str
    encoding: str | None
    budget: int  # bytes
    cleaner: Cleaner

    def page(self, offset: int) -> str:
        if offset >= self.file.size:
            return f"(the file ends at byte {self.file.size})"
        start = self._start_of_character(max(offset, self.file.start))
        text, end = self._text(start, start + self.budget)
        if end == self.file.size:
            return text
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
        before = min(start, reach := margin(self.cleaner))
        stored = self.file.read(start - before, end + reach)
        data = with_stars(stored, self.file.encoding.name, self.cleaner)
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
