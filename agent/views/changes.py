"""What the agent changed in the workspace, for --diff and the reports."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from agent.errors import UsageError, no_such_task
from agent.file_history.authors import Authors, last_sign_of_work
from agent.file_history.compare import Comparer
from agent.file_history.coverage import not_covered
from agent.file_history.edits import Change, changes_by
from agent.file_history.git import ignored_caches
from agent.file_history.history import History, stored_history
from agent.file_history.unified import unified_diff
from agent.settings import workspace_secrets
from agent.state.clean import Cleaner, printable
from agent.state.model import AgentState
from agent.state.words import counted, some_of
from agent.store.layout import Home
from agent.store.lease import holder_of, live_holder
from agent.views.sections import ReportItem

MOST_LISTED, LONGEST_DIFF, MOST_CHARACTERS = 200, 20_000, 150_000  # in a report


class ChangedFiles:
    def __init__(
        self,
        home: Home,
        state: AgentState,
        cleaner: Cleaner,
        task: str | None = None,
        history: History | None = None,
    ) -> None:
        history = history or _current_history(home, state, cleaner)
        self._history, self._state, self._cleaner = history, state, cleaner
        changes = changes_by(history, None if task is None else _authors(history, state, task))
        self._caches = ignored_caches(state.options.root, (one.path for one in changes))
        self.all = [one for one in changes if one.path not in self._caches]

    def shown(self, change: Change) -> dict[str, Any]:
        return {
            "path": change.path,
            "change": change.kind,
            "task_id": change.task_ids[-1],
            "task_ids": list(change.task_ids),
            "shared": change.is_shared,
            "covered": not any(one and one.omitted for one in (change.before, change.after)),
            "note": _note(change),
        }

    def diff(self, change: Change) -> str:
        return unified_diff(self._history, change, self._cleaner)

    def caveats(self) -> Iterator[str]:
        if words := not_covered(self._history.tree):
            yield self._cleaner.text(f"The file history does not cover: {words}.")
        if self._caches:
            yield f"Left out, in caches that git ignores: {counted(len(self._caches), 'file')}."
        if warning := self._state.history.warning:
            yield warning
        if self._history.is_trimmed:
            yield "The oldest changes are left out: the file history had reached --history-mb."
        if self._state.history.unrecorded_turns or not self._state.options.history:
            yield "Some of its work was done while no file history was kept, and is left out."


def reported(
    home: Home, state: AgentState, cleaner: Cleaner, history: History | None = None
) -> list[ReportItem]:
    """List as many changes as fit in a report. A run passes its own `history`, to save memory."""
    if not state.history.head:
        return []
    items, budget, whole = [], MOST_CHARACTERS, f"--diff {home.id} has"
    try:
        changes = ChangedFiles(home, state, cleaner, history=history)
        for change in changes.all[:MOST_LISTED]:
            diff = changes.diff(change) if budget > 0 else f"[No room is left here; {whole} it.]"
            budget -= len(diff)  # its whole length, so that the time is bounded too
            if len(diff) > LONGEST_DIFF:
                diff = f"{diff[:LONGEST_DIFF]}\n[Cut short; {whole} all of it.]"
            path = cleaner.text(printable(change.path))
            title = f"{path} ({change.kind}, {change.task_ids[-1]})"
            items.append(ReportItem(title, diff.rstrip("\n"), _note(change), is_diff=True))
    except UsageError as error:
        return [ReportItem(str(error))]
    if (more := len(changes.all) - MOST_LISTED) > 0:
        items.append(ReportItem(f"Left out here: {counted(more, 'more file')}; {whole} them all."))
    return [*items, *map(ReportItem, changes.caveats())]


def changed_files(home: Home, state: AgentState, cleaner: Cleaner) -> list[str]:
    """List the changed files for a review, one to a line."""
    if not state.history.head:
        return ["(no file history is kept)"]
    try:
        changes = ChangedFiles(home, state, cleaner).all
    except UsageError as error:
        return [f"({error})"]
    return [f"{printable(one.path)} ({one.kind})" for one in changes] or ["(none)"]


def _current_history(home: Home, state: AgentState, cleaner: Cleaner) -> History:
    """Return the stored history, plus what running or interrupted tasks have changed so far."""
    history, recorded = stored_history(home, state), state.history
    cleaner.learn_all(workspace_secrets(state.options.root))
    if recorded.active or recorded.written:
        until = None if live_holder(home) else last_sign_of_work(home, state, holder_of(home))
        with suppress(FileNotFoundError):  # the workspace is gone, or on another machine
            comparer = Comparer(history, state.options, home, cleaner)
            history.assume(comparer.workspace(Authors.of(recorded, until)))
    return history


def _authors(history: History, state: AgentState, name: str) -> set[str]:
    task = state.tasks.get(name)
    if not (task or any(name in step.task_ids for step in history.steps)):
        raise no_such_task(state.identity.id, name)
    if task and task.recorded_as != name:
        raise UsageError(f"A sweep of commands is recorded as a whole: give --task {task.parent}.")
    return {name, *(one.id for one in state.tasks.members_of(name))}


def _note(change: Change) -> str:
    notes = []
    if change.is_shared:
        names = some_of(change.task_ids)
        notes.append(f"Several tasks were at work, and any may have done this: {names}.")
    if change.is_mixed:
        notes.append("Part of this may be the work of another task, or of somebody else.")
    if change.is_contested:
        notes.append("Another agent was at work at the same time, and may have done this.")
    return " ".join(notes)
