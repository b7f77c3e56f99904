"""One change as a unified diff, in the form that git writes and applies."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import pairwise

from agent.file_history.edits import Change
from agent.file_history.entry import OMISSIONS, Entry
from agent.file_history.history import History
from agent.state.clean import Cleaner, printable

LARGEST_SHOWN = 5_000_000  # bytes
CONTEXT = 3
ESCAPED = "# Control characters and bytes that are not UTF-8 are escaped, so this does not apply.\n"
NOT_A_PATCH = "# A secret is redacted here, so do not apply this as a patch."
MOST_COMPARISONS = 5_000_000  # about a second of difflib's, whose cost can be cubic

Opcode = tuple[str, int, int, int, int]


def unified_diff(history: History, change: Change, cleaner: Cleaner) -> str:
    before, after = change.before, change.after
    is_replaced = before and after and before.is_link != after.is_link
    pairs = [(before, None), (None, after)] if is_replaced else [(before, after)]
    text = "".join(
        f"{line}\n" for pair in pairs for line in _lines(history, change.path, *pair, cleaner)
    )
    shown = "\r\n".join(map(printable, text.split("\r\n")))
    return cleaner.text(shown if shown == text else ESCAPED + shown)


def _lines(
    history: History, path: str, before: Entry | None, after: Entry | None, cleaner: Cleaner
) -> Iterator[str]:
    old, new = _quoted(f"a/{path}"), _quoted(f"b/{path}")
    entries = [entry for entry in (before, after) if entry]
    yield f"diff --git {old} {new}"
    if not (before and after):
        yield f"{'deleted' if before else 'new'} file mode {_mode(entries[0])}"
    elif before.mode != after.mode:
        yield from (f"old mode {_mode(before)}", f"new mode {_mode(after)}")
    old, new = old if before else "/dev/null", new if after else "/dev/null"
    sizes = " -> ".join(f"{entry.size:,}" for entry in entries)
    if omitted := next((entry.omitted for entry in entries if entry.omitted), ""):
        size = "" if entries[0].is_folder else f", {sizes} bytes"
        yield f"Not covered by the file history ({OMISSIONS[omitted]}){size}"
    elif before and after and before.content == after.content:
        return
    elif any(entry.size > LARGEST_SHOWN for entry in entries):
        yield f"Too large to show, {sizes} bytes"
    else:
        try:
            texts = [_content(history, entry) for entry in (before, after)]
            yield from _body(texts, old, new, cleaner)
        except BlockingIOError:
            yield "Not shown: it is being written"


def _body(texts: list[bytes], old: str, new: str, cleaner: Cleaner) -> Iterator[str]:
    if any(b"\0" in text for text in texts):
        yield f"Binary files {old} and {new} differ"
        return
    a, b = (re.findall(r".*\n|.+", text.decode(errors="surrogateescape")) for text in texts)
    # Whole files are redacted, since a hunk may hold only the middle of a private key.
    shown_a, shown_b = (re.findall(r".*\n|.+", cleaner.by_shape("".join(one))) for one in (a, b))
    groups = list(_groups(a, b))
    hunks = [line for group in groups for line in _hunk(shown_a, shown_b, group)]
    if hunks != [line for group in groups for line in _hunk(a, b, group)]:
        yield NOT_A_PATCH
    for mark, name in (("---", old), ("+++", new)) if hunks else ():
        yield f"{mark} {name}\t" if " " in name else f"{mark} {name}"  # `patch` needs that tab
    yield from hunks


def _content(history: History, entry: Entry | None) -> bytes:
    if entry and entry.is_link:
        return os.fsencode(entry.content[0])
    return b"".join(history.read(entry)) if entry else b""


def _groups(a: list[str], b: list[str]) -> Iterator[list[Opcode]]:
    """Yield the hunks. If a shortest diff would take too long, one covers all the changes."""
    head = _common(a, b)
    tail = _common(a[head:][::-1], b[head:][::-1])
    start, spare = max(head - CONTEXT, 0), max(tail - CONTEXT, 0)
    old, new = a[start : len(a) - spare], b[start : len(b) - spare]
    if _comparisons(old, new) <= MOST_COMPARISONS:
        for group in SequenceMatcher(None, old, new).get_grouped_opcodes(CONTEXT):
            yield [(tag, i + start, j + start, k + start, m + start) for tag, i, j, k, m in group]
    else:
        i, j = len(a) - tail, len(b) - tail
        yield [
            ("equal", start, head, start, head),
            ("replace", head, i, head, j),
            ("equal", i, len(a) - spare, j, len(b) - spare),
        ]


def _common(a: list[str], b: list[str]) -> int:
    differing = (n for n, (one, other) in enumerate(zip(a, b, strict=False)) if one != other)
    return next(differing, min(len(a), len(b)))


def _comparisons(a: list[str], b: list[str]) -> int:
    """Estimate a diff's cost: each break between matching runs is a pass over equal pairs."""
    in_a, in_b, popular = Counter(a), Counter(b), len(b) // 100 + 1
    pairs = sum(in_a[line] * count for line, count in in_b.items() if count <= popular)
    kept = {one for one in pairwise(a) if one[1] in in_b}
    return (len(kept - set(pairwise(b))) + 1) * (pairs + len(a))


def _hunk(a: list[str], b: list[str], group: list[Opcode]) -> Iterator[str]:
    first, last = group[0], group[-1]
    yield f"@@ -{_range(first[1], last[2])} +{_range(first[3], last[4])} @@"
    for tag, i, j, k, m in group:
        parts = [(" ", a[i:j])] if tag == "equal" else [("-", a[i:j]), ("+", b[k:m])]
        for sign, line in ((sign, line) for sign, lines in parts for line in lines):
            yield sign + line.removesuffix("\n")
            if not line.endswith("\n"):
                yield "\\ No newline at end of file"


def _range(start: int, end: int) -> str:
    return f"{end}" if end - start == 1 else f"{start + (end > start)},{end - start}"


def _mode(entry: Entry) -> str:
    return "120000" if entry.is_link else f"{entry.mode:06o}"


def _quoted(name: str) -> str:
    escaped = "".join(
        one if one.isprintable() and one not in '"\\' else _in_octal(one) for one in name
    )
    return name if escaped == name else f'"{escaped}"'


def _in_octal(character: str) -> str:
    return "".join(f"\\{byte:03o}" for byte in os.fsencode(character))
