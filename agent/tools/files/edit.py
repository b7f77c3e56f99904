"""edit_file: the matched text changes, and no other byte."""

import io
import json
import re
import tomllib
from collections.abc import Callable
from itertools import chain, repeat

from agent.errors import ToolError
from agent.fs import Disk
from agent.state.clean import REDACTED
from agent.state.words import counted
from agent.tools.context import BuiltinContext
from agent.tools.declare import tool
from agent.tools.files import paths
from agent.tools.files.excerpts import closest_passage, redacted
from agent.tools.files.text import TextFile
from agent.tools.files.write import LARGEST_FILE, changing
from agent.tools.masks import refuse_masks

LISTED_MATCHES = 20
_ENDING = r"(?:\r\n|(?<!\r)\n)"
_PARSERS: dict[str, Callable[[str], object]] = {".json": json.loads, ".toml": tomllib.loads}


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
    file = paths.must_be_file(context.workspace, path, paths.to_write(context.workspace, path))
    if not old:
        raise ToolError("`old` is empty. Give the text to replace, or use write_file.")
    with changing(file, path) as data:
        if len(data) > LARGEST_FILE:
            raise _too_large(f"{path} is")
        source = TextFile(io.BytesIO(data), encoding)
        text = _decoded(source, path, old, new, is_given=bool(encoding))
        flat = _flat(text).replace(source.newline, "\n")
        searched, newline = (text, source.newline) if "\r" in old else (flat, "\n")
        if not (count := searched.count(old)):
            has_a_mask = REDACTED in old or "****" in old
            if has_a_mask and context.cleaner.secret_in(text, by_shape=True):
                advice = "If it has a secret's mask, leave that out."
            else:
                advice = closest_passage(redacted(flat, context.cleaner), _flat(old))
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
        edited = source.encoding.encode(result, "surrogateescape")
        if edited == data:
            return f"{path} is unchanged: `new` is the same as `old`."
        if not context.dry_run:
            Disk().rewrite(file, edited)
    return f"Edited {path} in {counted(count, 'place')}." if all else f"Edited {path}."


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
    """A line feed in `old` matches any line ending, and one in `new` takes the ending there."""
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
    """An ASCII edit needs no encoding, except after a high byte, as in Shift-JIS and GBK."""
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
