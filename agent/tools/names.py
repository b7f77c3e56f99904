"""File names as the model sees them: what it could not read or type is written as an escape."""

import os
import re
import unicodedata
from contextlib import suppress
from pathlib import Path

from agent.output_files import PREFIX

_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5}|U0010[0-9a-f]{4})")
# Of the ASCII that prints: a space at either end, and a backslash that would start an escape.
_AMBIGUOUS = re.compile(rf"(?<![^/]) | (?![^/])|(?={_ESCAPE.pattern})\\")


def shown(root: Path, path: Path) -> str:
    """Name a path under `root`, in a form that `located` turns back into that path."""
    parts = path.parts[len(root.parts) :]
    name = "/".join(parts) or "."
    text = visible(_AMBIGUOUS.sub(lambda found: _escape(found[0]), name))
    if not unicodedata.is_normalized("NFC", name) and _is_another_file(path, root / composed(name)):
        text = "".join(one if one.isascii() else _escape(one) for one in text)
    return f"./{text}" if text.startswith(("~", PREFIX)) else text


def located(root: Path, given: str) -> Path:
    """Find each part on disk: with its escapes undone, as given, or in another Unicode form."""
    path = root
    for part in Path(given).parts:
        meant = unescaped(part)
        exact = (name for name in (meant, part) if os.path.lexists(path / name))
        path /= next(exact, None) or _other_form(path, meant) or part
    return path


def visible(text: str) -> str:
    return "".join(one if one.isprintable() else _escape(one) for one in text)


def unescaped(text: str) -> str:
    def character(found: re.Match[str]) -> str:
        code = int(found[0][2:], 16)
        return os.fsdecode(bytes([code])) if found[0][1] == "x" else chr(code)

    return _ESCAPE.sub(character, text)


def composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def unseen_difference(given: str, actual: str) -> str:
    """Describe the first difference between two names, if a reader could miss it."""
    differing = (pair for pair in zip(given, actual, strict=False) if pair[0] != pair[1])
    wrote, has = next(differing, ("", ""))
    if not wrote or ((wrote + has).isascii() and any("!" <= one <= "~" for one in (wrote, has))):
        return ""
    return f"It has {_described(has)} where you wrote {_described(wrote)}."


def _described(character: str) -> str:
    name = {"\t": "TAB", "\n": "LINE FEED", "\r": "CARRIAGE RETURN"}.get(character)
    return f"{_escape(character)} ({name or unicodedata.name(character, 'no letter')})"


def _escape(character: str) -> str:
    code = ord(character)
    if code < 0x80 or 0xDC80 <= code <= 0xDCFF:  # the latter stand for bytes that are not UTF-8
        return f"\\x{code & 0xFF:02x}"
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"


def _is_another_file(path: Path, other: Path) -> bool:
    try:
        return not os.path.samestat(path.lstat(), other.lstat())
    except OSError:
        return False


def _other_form(folder: Path, name: str) -> str | None:
    if not name.isascii():
        with suppress(OSError, ValueError):
            same = [one.name for one in folder.iterdir() if composed(one.name) == composed(name)]
            return same[0] if len(same) == 1 else None
    return None
