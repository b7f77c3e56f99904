"""What an undo is to write and remove, and what it must leave alone."""

from dataclasses import dataclass, field

from agent.file_history.edits import Edit, edits_since
from agent.file_history.entry import OMISSIONS, OVER_BUDGET, Entry, Tree, ancestors, is_same
from agent.file_history.history import History
from agent.file_history.restore import CHANGED_SINCE


@dataclass
class UndoPlan:
    wanted: dict[str, Entry | None] = field(default_factory=dict)  # None is for a removal
    left: dict[str, str] = field(default_factory=dict)  # each with the cause
    task_ids: set[str] = field(default_factory=set)  # whose work it takes back


def not_yet_stored(history: History, number: int) -> list[str]:
    """List the agent's files that the budgets left out. Once stored, they can be removed."""
    entries = ((path, history.tree.get(path)) for path in edits_since(history, number))
    return [path for path, entry in entries if entry and entry.omitted in OVER_BUDGET]


def plan_undo(history: History, number: int) -> UndoPlan:
    plan, tree, every = UndoPlan(), history.tree, edits_since(history, number)
    changed = {path: edits for path, own in every.items() if (edits := _outstanding(own))}
    plan.task_ids.update(
        name for own in every.values() for one in own for name in one.step.task_ids
    )
    only_copies = _only_copies(changed, tree)
    for path, edits in changed.items():
        if is_same(before := edits[0].before, now := tree.get(path)):
            continue
        if cause := _why_not(edits, now) or only_copies.get(path):
            if before and before.is_stored_file:
                cause += "; --fork --with-files can write the earlier one"
            plan.left[path] = cause
        else:
            plan.wanted[path] = before
    _leave_what_is_blocked(plan, history)
    return plan


def _why_not(edits: list[Edit], now: Entry | None) -> str:
    before, authors = edits[0].before, [edit.step.author for edit in edits]
    if "unsure" in authors:
        return "it changed after the run's last sign of life"
    if "either" in authors:
        return "another agent was at work at the same time"
    if "other" in authors:
        return CHANGED_SINCE if authors[-1] == "other" else "somebody else has changed it too"
    if before and now and before.is_folder and now.is_folder:
        return ""
    if before and before.omitted:
        return f"{'not covered' if now else 'gone, and not covered'}: {OMISSIONS[before.omitted]}"
    can_be_moved_aside = before and now and now.omitted == "size"
    return (
        f"not covered: {OMISSIONS[now.omitted]}"
        if now and now.omitted and not can_be_moved_aside
        else ""
    )


def _only_copies(changed: dict[str, list[Edit]], tree: Tree) -> dict[str, str]:
    """Paths that may be the new names of what is gone, and cannot be restored."""
    files, folders = dict[object, str](), dict[int, str]()
    for path, edits in changed.items():
        if (before := edits[0].before) and before.omitted and not is_same(before, tree.get(path)):
            if not before.is_folder:
                files[before.size, before.mtime] = path
            elif before.omitted != "environment" and path not in tree:
                folders[edits[-1].step.number] = path
    found, moved = {}, {}
    for path, edits in changed.items():  # a folder comes before what it holds
        if not (now := tree.get(path)):
            continue
        if now.is_folder and not edits[0].before and edits[0].step.number in folders:
            moved[path] = folders[edits[0].step.number]
        within = (moved[one] for one in (path, *ancestors(path)) if one in moved)
        if lost := next(within, None) or files.get((now.size, now.mtime)):
            found[path] = f"it may be all that is left of {lost}"
    return found


def _outstanding(edits: list[Edit]) -> list[Edit]:
    """Select the edits since the path was last as the agent found it."""
    kept: list[Edit] = []
    for edit in edits:
        if kept or edit.step.task_ids:
            kept.append(edit)
        if kept and is_same(kept[0].before, edit.after):
            kept.clear()
    return kept


def _leave_what_is_blocked(plan: UndoPlan, history: History) -> None:
    staying = (path for path in history.tree if path not in plan.wanted)
    for folder in {one for path in staying for one in ancestors(path)} & plan.wanted.keys():
        if not ((entry := plan.wanted[folder]) and entry.is_folder):
            del plan.wanted[folder]
            plan.left[folder] = "it holds files that stay"
    for path in [path for path, entry in plan.wanted.items() if entry]:
        for folder in ancestors(path):
            if (entry := plan.wanted.get(folder, history.tree.get(folder))) and not entry.is_folder:
                plan.wanted.pop(path, None)
                plan.left[path] = f"{folder} is no longer a folder"
