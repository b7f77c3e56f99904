"""Tell what the agent has changed and not undone, as edits or as a diff that git can apply."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from agent.common.git import ask_git
from agent.common.redaction import Redactor
from agent.common.text import printable, some_of
from agent.workspace.history import OMISSIONS, Entry, History, Step, Tree, apply_changes, is_same

LARGEST_SHOWN = 5_000_000  # bytes
CONTEXT = 3
ESCAPED = "Control characters and bytes that are not UTF-8 are escaped"
REDACTED = "A secret is redacted"
MOST_COMPARISONS = 5_000_000  # about a second of difflib's, whose cost can be cubic
CACHE = re.compile(
    r"(^|/)(__pycache__|\.\w*cache|\.parcel-cache|\.hypothesis|\.ipynb_checkpoints)/|\.py[co]$"
)
_Opcode = tuple[str, int, int, int, int]


class _Inexact(str):
    """This line of a diff says why the others would not make the change."""


class Edit(NamedTuple):
    step: Step
    before: Entry | None
    after: Entry | None


@dataclass(frozen=True)
class Change:
    """Sums up some tasks' edits of one path."""

    path: str
    before: Entry | None
    after: Entry | None
    task_ids: tuple[str, ...]  # the last to change it comes last
    is_shared: bool  # several tasks were at work, and any of them may have done it
    is_mixed: bool  # somebody else has changed it too, between those edits
    is_contested: bool  # another agent was at work too, and may have done it

    @property
    def kind(self) -> str:
        return "added" if not self.before else "modified" if self.after else "deleted"


def edits_since(history: History, number: int) -> dict[str, list[Edit]]:
    """List each path's edits after a snapshot, from the first that may be the agent's."""
    tree: Tree = {}
    edits: dict[str, list[Edit]] = {}
    for step in history.steps:
        for path, after in step.changes.items() if step.number > number else ():
            if step.author == "undo":
                edits[path] = [e for e in edits.get(path, ()) if e.step.number <= step.back_to]
            elif step.task_ids or (step.author == "other" and edits.get(path)):
                edits.setdefault(path, []).append(Edit(step, tree.get(path), after))
        apply_changes(tree, step.changes)
    return {path: own for path, own in sorted(edits.items()) if own}


def changed_by_others(history: History, number: int) -> list[str]:
    """List the files that differ from a snapshot, and that no task has changed since."""
    steps = [step for step in history.steps if step.number > number]
    theirs = {path for step in steps if step.author == "other" for path in step.changes}
    theirs -= {path for step in steps if step.task_ids for path in step.changes}
    then, now = history.tree_at(max(number, history.steps[0].number)), history.tree
    return sorted(
        path for path in theirs if not is_same(_as_shown(then.get(path)), _as_shown(now.get(path)))
    )


def changes_by(history: History, task_ids: Container[str] | None) -> list[Change]:
    """List the changes by these tasks, or by all. A folder counts only if it was not listed."""
    changes = []
    for path, edits in edits_since(history, 0).items():
        own = [
            place
            for place, edit in enumerate(edits)
            if any(task_ids is None or name in task_ids for name in edit.step.task_ids)
        ]
        if not own:
            continue
        before, after = _as_shown(edits[own[0]].before), _as_shown(edits[own[-1]].after)
        steps = [edits[place].step for place in own]
        names = [name for step in steps for name in step.task_ids]
        is_mixed = own[-1] - own[0] >= len(own) or any(s.author == "unsure" for s in steps)
        is_shared = any(len(step.task_ids) > 1 for step in steps)
        is_contested = any(step.author == "either" for step in steps)
        if not is_same(before, after):
            ids = tuple(reversed(dict.fromkeys(reversed(names))))
            changes.append(Change(path, before, after, ids, is_shared, is_mixed, is_contested))
    return changes


def in_the_way(changes: list[Change]) -> dict[str, list[Change]]:
    """Map each new path to the deletions that make room for it, as when a file becomes a folder."""
    added = {one.path for one in changes if not one.before}
    deleted = {one.path: one for one in changes if not one.after}
    found = defaultdict[str, list[Change]](list)
    for change in changes:
        for above in map(str, PurePosixPath(change.path).parents):
            if change.path in added and above in deleted:
                found[change.path].append(deleted[above])
            elif change.path in deleted and above in added:
                found[above].append(change)
    return found


def unified_diff(
    history: History, change: Change, redactor: Redactor, *, is_blocked: bool = False
) -> str:
    """Write a patch that makes exactly this change, or else comments, which git passes over."""
    before, after = change.before, change.after
    is_replaced = before and after and before.is_link != after.is_link
    pairs = [(before, None), (None, after)] if is_replaced else [(before, after)]
    lines = [line for pair in pairs for line in _lines(history, change.path, *pair, redactor)]
    causes: list[str] = [line for line in lines if isinstance(line, _Inexact)]
    if is_blocked:  # git would fail halfway, after it has removed the files that it changes
        causes.append("It takes the place of a file whose deletion is not in the patch")
    text = "".join(f"{line}\n" for line in lines if not isinstance(line, _Inexact))
    escaped = "\r\n".join(map(printable, text.split("\r\n")))
    shown = redactor.text(escaped)
    if shown == text and not causes:
        return text
    cause = causes[0] if causes else REDACTED if escaped == text else ESCAPED
    lines = [f"Not in the patch. {cause}.", *shown.split("\n")[:-1]]
    return "".join(f"# {line}\n" for line in lines)


def branches(root: Path) -> tuple[str, ...]:
    """List each branch with its commit. The one that is checked out begins with a star."""
    printed = ask_git(root, "branch", "--format=%(HEAD)%(refname:short) at %(objectname:short)")
    return tuple(line.strip() for line in printed.splitlines())


def what_stays(root: Path, before: tuple[str, ...] | None) -> str:
    """Describe how the branches have moved since `before`, which an undo does not take back."""
    if before is None or (now := branches(root)) == before:
        return ""

    def listed(lines: tuple[str, ...], others: tuple[str, ...]) -> str:
        moved = (line for line in lines if line not in others)
        return some_of(re.sub(r"^\*(.*)", r"\1 (checked out)", line) for line in moved) or "none"

    return (
        "An undo does not take back git's commits or a change of branch, so `git status` may show "
        f"the undone files as changes. Branches before: {listed(before, now)}. "
        f"Now: {listed(now, before)}."
    )


def ignored_caches(root: Path, paths: Iterable[str]) -> set[str]:
    """Select the paths that are in a cache and that git ignores. Ignored results are no cache."""
    if not (caches := [os.fsencode(f"./{path}") for path in paths if CACHE.search(path)]):
        return set()
    printed = ask_git(root, "check-ignore", "--stdin", "-z", given=b"\0".join(caches))
    return {path.removeprefix("./") for path in printed.split("\0") if path}


def _as_shown(entry: Entry | None) -> Entry | None:
    return None if entry and entry.is_folder and not entry.omitted else entry


def _lines(
    history: History, path: str, before: Entry | None, after: Entry | None, redactor: Redactor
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
        yield _Inexact(f"Not covered by the file history ({OMISSIONS[omitted]}){size}")
    elif before and after and before.content == after.content:
        return
    elif any(entry.size > LARGEST_SHOWN for entry in entries):
        yield _Inexact(f"Too large to show, {sizes} bytes")
    else:
        try:
            texts = [_content(history, entry) for entry in (before, after)]
            yield from _body(texts, old, new, redactor)
        except BlockingIOError:
            yield _Inexact("It is being written")


def _body(texts: list[bytes], old: str, new: str, redactor: Redactor) -> Iterator[str]:
    if any(b"\0" in text for text in texts):
        yield _Inexact("Binary files differ")
        return
    a, b = (re.findall(r".*\n|.+", text.decode(errors="surrogateescape")) for text in texts)
    # Whole files are redacted, since a hunk may hold only the middle of a private key.
    shown_a, shown_b = (re.findall(r".*\n|.+", redactor.by_shape("".join(one))) for one in (a, b))
    groups = list(_groups(a, b))
    hunks = [line for group in groups for line in _hunk(shown_a, shown_b, group)]
    if hunks != [line for group in groups for line in _hunk(a, b, group)]:
        yield _Inexact(REDACTED)
    for mark, name in (("---", old), ("+++", new)) if hunks else ():
        yield f"{mark} {name}\t" if " " in name else f"{mark} {name}"  # `patch` needs that tab
    yield from hunks


def _content(history: History, entry: Entry | None) -> bytes:
    if entry and entry.is_link:
        return os.fsencode(entry.content[0])
    return b"".join(history.read(entry)) if entry else b""


def _groups(a: list[str], b: list[str]) -> Iterator[list[_Opcode]]:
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


def _hunk(a: list[str], b: list[str], group: list[_Opcode]) -> Iterator[str]:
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
