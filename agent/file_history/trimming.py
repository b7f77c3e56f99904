"""Keep the history within its budget: drop needless versions, and then the oldest changes."""

from collections.abc import Callable
from itertools import groupby

from agent.file_history.entry import Entry, Step, Tree, apply_changes
from agent.file_history.history import History
from agent.file_history.unrestorable import Unrestorable
from agent.state.options import Options

MOST_PACKS = 1000
KEPT = 0.75  # of a limit, so that the next snapshot does not reach it again
LEAST_CHANGES = 150_000  # the limit on changes held in memory is never lower
ENTRY_BYTES = 60  # the size of one entry in an index


def is_past_a_limit(history: History, options: Options) -> bool:
    budget, most = _limits(options)
    return len(history.packs) > MOST_PACKS or history.later_changes > most or history.size > budget


def trimmed(history: History, options: Options, is_needed: Callable[[int], bool]) -> list[Step]:
    """Return the steps that the history is to be rewritten as.

    `is_needed` says whether an undo or a fork may go back to the snapshot with a given number.
    """
    budget, most = _limits(options)
    seen, size, count = set[str](), 0, -len(history.tree)
    steps = _without_drafts(history.steps, is_needed)
    numbers = sorted({step.number for step in steps})
    first = numbers[-1]  # the oldest snapshot that stays
    current: list[Entry | None] = list(history.tree.values())
    for number, entries in [(first, current), *reversed(_replaced(steps))]:
        new = {digest for entry in entries if entry for digest in entry.blocks} - seen
        size += sum(history.places[digest].length for digest in new) + ENTRY_BYTES * len(entries)
        seen |= new
        count += len(entries)
        is_newest_change = first == numbers[-1]
        if not is_newest_change and (size > budget * KEPT or count > most * KEPT):
            break
        first = number
    earlier = Unrestorable(step for step in steps if step.number <= first)
    # What the agent had made by then stays its own, though no longer that of any task.
    own = Step(first, "agent", (), {path: earlier.tree.pop(path) for path in sorted(earlier.made)})
    start = Step(first, "nobody", (), dict(earlier.tree))
    return [start, own, *(step for step in steps if step.number > first)]


def _limits(options: Options) -> tuple[float, int]:
    """Return the most bytes on disk, and the most changes in memory."""
    return options.history_mb * 1e6, max(LEAST_CHANGES, 5 * options.history_files)


def _without_drafts(steps: list[Step], is_needed: Callable[[int], bool]) -> list[Step]:
    """Drop each version of a path that the same author replaced before any task began."""
    next_author: dict[str, object] = {}
    kept = []
    for step in reversed(steps):
        if is_needed(step.number):
            next_author.clear()
        author = step.author, step.task_ids
        changes = {k: entry for k, entry in step.changes.items() if next_author.get(k) != author}
        next_author |= dict.fromkeys(step.changes, author)
        if changes:
            kept.append(step._replace(changes=changes))
    return kept[::-1]


def _replaced(steps: list[Step]) -> list[tuple[int, list[Entry | None]]]:
    """List each snapshot but the last, with those of its entries that the next replaced."""
    tree: Tree = {}
    found, previous = [], None
    for number, group in groupby(steps, lambda step: step.number):
        changes = {path: entry for step in group for path, entry in step.changes.items()}
        if previous is not None:
            found.append((previous, list(map(tree.get, changes))))
        apply_changes(tree, changes)
        previous = number
    return found
