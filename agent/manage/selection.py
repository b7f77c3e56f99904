"""Which tasks a `--redo` or `--undo` resets or removes, and which findings it withdraws."""

from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from agent.errors import UsageError
from agent.plan.sweeps import outdated_members, read_items
from agent.state import events as ev
from agent.state.clean import Cleaner
from agent.state.dependencies import downstream
from agent.state.model import AgentState
from agent.state.task import Task
from agent.store.findings import withdrawn_with
from agent.store.layout import Home
from agent.store.records import Position


def redone(home: Home, end: Position, state: AgentState, pattern: str, root: Path) -> ev.Redone:
    matched = [task.id for task in state.tasks.values() if _matches(task, pattern)]
    if not matched and pattern not in _SETS:
        raise UsageError(f"No task of {home.id} matches {pattern!r}. --show lists its tasks.")
    relisted = set(matched) if pattern == "@stale" else ()  # a stale member matches by itself
    changed, unlisted = _by_their_lists(state, root) if pattern == "@stale" else ([], [])
    return reset_of(home, end, state, matched + changed, relisted, unlisted)


def reset_of(
    home: Home,
    end: Position,
    state: AgentState,
    matched: Sequence[str],
    relisted: Container[str] = (),
    unlisted: Sequence[str] = (),
) -> ev.Redone:
    void = {*unlisted, *matched, *downstream(state.tasks, matched, relisted)}
    # A task that is redone adds its tasks anew, and one that has left the plan does not come back.
    added = {task.id for task in state.tasks.values() if task.definition.added_by in void}
    gone = {*added, *unlisted} | {name for name in void if state.tasks[name].revised == "removed"}
    gone |= {task.id for task in state.tasks.values() if task.parent in gone}
    begun = (task for task in state.tasks.values() if task.status != "pending" or task.result)
    return ev.Redone(
        reset=tuple(task.id for task in begun if task.id in void and task.id not in gone),
        dropped=tuple(name for name in state.tasks.ids if name in gone),
        withdrawn=withdrawn_with(void | gone, home, end, state),
    )


def _by_their_lists(state: AgentState, root: Path) -> tuple[list[str], list[str]]:
    """The members of the plan's sweeps whose items have changed, and those that have left."""
    changed: list[str] = []
    planned = {t.id for t in state.tasks.values() if t.revised != "removed"}
    unlisted = [t.id for t in state.tasks.values() if t.parent in planned and t.id not in planned]
    for sweep in filter(_is_to_be_relisted, state.tasks.values()):
        with suppress(UsageError, ValueError):  # the sweep will fail with the cause
            items = read_items(sweep.latest, state.tasks, root, Cleaner())
            changed += outdated_members(state.tasks, sweep.id, items)
            unlisted += (one.id for one in state.tasks.members_of(sweep.id) if one.id not in items)
    return [name for name in changed if name not in unlisted], unlisted


def _is_to_be_relisted(task: Task) -> bool:
    is_a_sweep = task.definition.source == "plan" and task.latest.foreach is not None
    return is_a_sweep and bool(task.stale or (task.attempts and task.status == "pending"))


_SETS: dict[str, Callable[[Task], bool]] = {
    "@stale": lambda task: task.stale is not None,
    "@failed": lambda task: task.status == "failed" and not task.is_sweep,
}


def _matches(task: Task, pattern: str) -> bool:
    if pattern in _SETS:
        return _SETS[pattern](task)
    return task.id == pattern or fnmatchcase(task.id, pattern)
