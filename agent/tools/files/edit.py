"""edit_file: the matched text changes, and no other byte."""

import io
import re
from array import array
from bisect import bisect_left
from collections.abc import Iterator
from itertools import chain, islice, repeat

from agent.errors import ToolError
from agent.fs import Disk
from agent.state.clean import REDACTED
from agent.state.words import counted
from agent.tools.context import BuiltinContext
from agent.tools.declare import tool
from agent.tools.files import paths
from agent.tools.files.excerpts import closest_passage, redacted
from agent.tools.files.syntax import new_fault
from agent.tools.files.text import TextFile
from agent.tools.files.write import LARGEST_FILE, changing
from agent.tools.masks import refuse_masks

LISTED_MATCHES = 20
_ENDING = re.compile("\r\n|\n")


@tool
def edit_file(
    context: BuiltinContext,
    path: str,
    old: str,
    new: str,
    all: bool = False,
    encoding: str | None = None,
) -> str:
    """Replace the exact text `old` in a file. It must occur once, unless `all` is true."""
    file = paths.must_be_file(context.workspace, path, paths.to_write(context.workspace, path))
    if not old:
        raise ToolError("`old` is empty. Give the text to replace, or use write_file.")
    with changing(file, path) as data:
        if len(data) > LARGEST_FILE:
            raise _too_large(f"{path} is")
        source = TextFile(io.BytesIO(data), encoding)
        needs_no_guess = _is_the_same_in_any_encoding(data, old, new)
        text = _decoded(source, path, is_given=bool(encoding), needs_no_guess=needs_no_guess)
        edit = _Edit(text, source.newline, old, new)
        if not edit.count:
            has_a_mask = REDACTED in old or "****" in old
            if has_a_mask and context.cleaner.secret_in(text, by_shape=True):
                advice = "If it has a secret's mask, leave that out."
            else:
                advice = closest_passage(redacted(edit.flat, context.cleaner), _flat(old))
            raise ToolError(f"`old` is not in {path}. {advice}")
        if not all and (several := edit.ambiguity()):
            raise ToolError(
                f"`old` stands {several} of {path}. Give more of the text around the one that you "
                "mean, or set `all` to replace each."
            )
        if len(text) + edit.count * (len(new) - len(old)) > LARGEST_FILE:
            raise _too_large("The result would be")
        if context.state.quirks.small and (fault := new_fault(file, text, edit.result())):
            raise ToolError(f"{path} would no longer parse: {fault}. `new` replaces all of `old`.")
        refuse_masks(text, edit.result(), context)
        edited = source.encoding.encode(edit.result(), "surrogateescape")
        if edited == data:
            return f"{path} is unchanged: `new` is the same as `old`."
        if not context.dry_run:
            Disk().rewrite(file, edited)
    return f"Edited {path} in {counted(edit.count, 'place')}." if all else f"Edited {path}."


class _Edit:
    """A line feed in `old` matches any line ending, and one in `new` takes the ending there."""

    def __init__(self, text: str, newline: str, old: str, new: str) -> None:
        self._text, self._newline, self._old, self._new = text, newline, old, new
        self.flat = _flat(text).replace(newline, "\n")
        self._is_exact = "\r" in old or "\r" not in text
        self._searched = text if self._is_exact else self.flat
        self.count = self._searched.count(old)

    def ambiguity(self) -> str:
        starts = list(islice(self._starts(step=1), LISTED_MATCHES))  # they may overlap
        if len(starts) == 1:
            return ""
        newline = self._newline if self._is_exact else "\n"
        lines = dict.fromkeys(self._searched.count(newline, 0, start) + 1 for start in starts)
        count = max(self.count, len(starts))
        which = f"the first {len(starts)} " if count > len(starts) else ""
        listed = ", ".join(map(str, lines))
        return f"{count:,} times, {which}at {'lines' if len(lines) > 1 else 'line'} {listed}"

    def result(self) -> str:
        text, old, new = self._text, self._old, self._new
        if "\r" not in text or "\n" not in old + new or _flat(old) == _flat(new) != old:
            return text.replace(old, new)
        # Where the searched text lacks a carriage return.
        dropped = array("q")
        if not self._is_exact:
            dropped.extend(one.start() - n for n, one in enumerate(re.finditer("\r\n", text)))
        result, done, line_end, ending = io.StringIO(newline=""), 0, -1, ""
        for found in self._starts(step=len(old)):
            start, end = (at + bisect_left(dropped, at) for at in (found, found + len(old)))
            if line_end < end:
                line_end = text.find("\n", end) % (len(text) + 1)
                ending = self._ending_at(line_end)
            result.write(text[done:start] + self._with_endings(start, end, ending))
            done = end
        return result.getvalue() + text[done:]

    def _with_endings(self, start: int, end: int, of_the_line: str) -> str:
        if "\r" in self._new:
            return self._new
        if self._newline == "\r":
            return self._new.replace("\n", "\r")
        endings = _ENDING.findall(self._text, start, end) or [of_the_line]
        *lines, last = self._new.split("\n")
        return "".join(map(str.__add__, lines, chain(endings, repeat(endings[-1])))) + last

    def _ending_at(self, line_end: int) -> str:
        """A last line that has none takes that of the line before it."""
        feed = self._text.rfind("\n", 0, line_end + 1)
        return "\r\n" if self._text[feed - 1 : feed] == "\r" else "\n"

    def _starts(self, step: int) -> Iterator[int]:
        start = self._searched.find(self._old)
        while start >= 0:
            yield start
            start = self._searched.find(self._old, start + step)


def _is_the_same_in_any_encoding(data: bytes, old: str, new: str) -> bool:
    """True of ASCII, except after a high byte: there Shift-JIS and GBK take it for a trail byte."""
    if not (old + new).isascii():
        return False
    first_line = re.escape(old.splitlines()[0].encode())
    return old < "0" or not re.search(rb"[\x80-\xff]" + first_line, data)


def _decoded(source: TextFile, path: str, *, is_given: bool, needs_no_guess: bool) -> str:
    name, data = source.encoding.name, source.read(source.start, source.size)
    if source.is_binary and not is_given:
        raise ToolError(f"{path} is binary. If it is text, such as UTF-16, give its `encoding`.")
    is_safe = name == "utf-8" and (needs_no_guess or bool(source.encoding.mark))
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
