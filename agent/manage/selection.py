"""Which tasks a `--redo` or `--undo` resets or removes, and which findings it withdraws."""

from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from agent.errors import UsageError
from agent.plan.sweeps import outdated_members, read_items
from agent.state import events as ev
from agent.state.clean import Cleaner
from agent.state.dependencies import reset_with, withdrawn_with
from agent.state.model import AgentState
from agent.state.task import Task
from agent.store.history import events_newest_first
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
    reset, dropped = reset_with(state.tasks, matched, relisted, unlisted)
    outdated = sorted(_repairs_and_reviews(state, {*reset, *dropped}))
    if {*reset, *dropped} - set(outdated):  # they go, with what they added, unless named alone
        added = [name for one in outdated for name in state.tasks.graph.added.get(one) or ()]
        _, dropped_with_them = reset_with(state.tasks, added, unlisted=added)
        gone = dict.fromkeys((*dropped, *outdated, *dropped_with_them))
        reset, dropped = tuple(name for name in reset if name not in gone), tuple(gone)
    past = partial(events_newest_first, home.journal, end)
    withdrawn = withdrawn_with(state, {*matched, *reset, *dropped}, past)
    return ev.Redone(reset=reset, dropped=dropped, withdrawn=withdrawn)


def _repairs_and_reviews(state: AgentState, void: set[str]) -> set[str]:
    """The repairs of these tasks, and this goal's reviews. New ones are added where needed."""
    tasks = [
        task for task in state.tasks.named(state.tasks.graph.top_level) if task.definition.role
    ]
    reviews = [task.id for task in tasks if task.definition.role == "review"]
    repairs = {task.id for task in tasks if task.repair_of in void}
    return {*repairs, *reviews[max(len(reviews) - state.recovery.reviews, 0) :]}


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
