"""What an undo is to write and remove, and what it must leave alone."""

from dataclasses import dataclass, field

from agent.file_history.edits import Edit, edits_since
from agent.file_history.entry import OMISSIONS, OVER_BUDGET, Entry, ancestors, is_same
from agent.file_history.history import History
from agent.file_history.restore import CHANGED_SINCE


@dataclass
class UndoPlan:
    wanted: dict[str, Entry | None] = field(default_factory=dict)  # None is for a removal
    left: dict[str, str] = field(default_factory=dict)  # each with the cause
    task_ids: set[str] = field(default_factory=set)  # whose work it takes back


def not_yet_stored(history: History, number: int) -> list[str]:
    """The agent's files that the budgets left out. Once stored, they can be removed."""
    entries = ((path, history.tree.get(path)) for path in edits_since(history, number))
    return [path for path, entry in entries if entry and entry.omitted in OVER_BUDGET]


def plan_undo(history: History, number: int) -> UndoPlan:
    plan, tree = UndoPlan(), history.tree
    for path, all_edits in edits_since(history, number).items():
        plan.task_ids.update(name for edit in all_edits for name in edit.step.task_ids)
        edits, now = _outstanding(all_edits), tree.get(path)
        if not edits or is_same(before := edits[0].before, now):
            continue
        are_folders = before and now and before.is_folder and now.is_folder
        omitted = next((one.omitted for one in (before, now) if one and one.omitted), "")
        if any(edit.step.author != "agent" for edit in edits):
            plan.left[path] = CHANGED_SINCE
        elif omitted and not are_folders:
            plan.left[path] = f"not covered: {OMISSIONS[omitted]}"
        else:
            plan.wanted[path] = before
    _leave_what_is_blocked(plan, history)
    return plan


def _outstanding(edits: list[Edit]) -> list[Edit]:
    """Those since the path was last as the agent found it."""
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
