"""What has happened to each path that the agent has changed, less what was undone."""

from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

from agent.file_history.entry import Entry, Step, Tree, apply_changes, is_same
from agent.file_history.history import History


class Edit(NamedTuple):
    step: Step
    before: Entry | None
    after: Entry | None


@dataclass(frozen=True)
class Change:
    """The sum of some tasks' edits of one path."""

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


def _as_shown(entry: Entry | None) -> Entry | None:
    return None if entry and entry.is_folder and not entry.omitted else entry
