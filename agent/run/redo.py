"""`--redo`: reset tasks and their dependants, and withdraw their findings."""

from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase

from agent.errors import UsageError
from agent.state import events as ev
from agent.state.model import AgentState, Finding, Task
from agent.state.order import downstream
from agent.store.history import lines_newest_first
from agent.store.layout import Home
from agent.store.records import Position, decode


def redoing(home: Home, end: Position, state: AgentState, pattern: str) -> ev.Redone:
    matched = [task.id for task in state.tasks.values() if _matches(task, pattern)]
    if not matched and pattern not in _SETS:
        raise UsageError(f"No task of {home.id} matches {pattern!r}. --show lists its tasks.")
    relisted = set(matched) if pattern == "@stale" else ()  # a stale member matches by itself
    void = {*matched, *downstream(state, matched, relisted)}
    # A task that is redone adds its tasks anew, and one that has left the plan does not come back.
    added = {task.id for task in state.tasks.values() if task.added_by in void}
    gone = added | {name for name in void if state.tasks[name].revised == "removed"}
    gone |= {task.id for task in state.tasks.values() if task.parent in gone}
    begun = (task for task in state.tasks.values() if task.status != "pending" or task.result)
    return ev.Redone(
        reset=tuple(task.id for task in begun if task.id in void and task.id not in gone),
        dropped=tuple(name for name in state.tasks if name in gone),
        withdrawn=_withdrawn(home, end, state, void | gone),
    )


_SETS: dict[str, Callable[[Task], bool]] = {
    "@stale": lambda task: task.stale is not None,
    "@failed": lambda task: task.status == "failed" and task.foreach is None,
}


def _matches(task: Task, pattern: str) -> bool:
    if pattern in _SETS:
        return _SETS[pattern](task)
    return task.id == pattern or fnmatchcase(task.id, pattern)


def _withdrawn(
    home: Home, end: Position, state: AgentState, void: set[str]
) -> dict[str, Finding | None]:
    """Each with the value that it replaced, if a task that stands had stored one."""
    began = state.cycle.began_at

    def stands(finding: Finding | ev.FindingStored) -> bool:
        return finding.task_id not in void or bool(began and finding.at < began)

    withdrawn: dict[str, Finding | None] = {
        key: None for key, finding in state.findings.items() if not stands(finding)
    }
    for event in _findings_newest_first(home, end) if withdrawn else ():
        if isinstance(event, ev.Redone):
            void = void | {*event.reset, *event.dropped}
        elif event.key in withdrawn and withdrawn[event.key] is None and stands(event):
            withdrawn[event.key] = Finding(value=event.value, task_id=event.task_id, at=event.at)
    return withdrawn


def _findings_newest_first(home: Home, end: Position) -> Iterator[ev.FindingStored | ev.Redone]:
    for line in lines_newest_first(home.journal, end):
        if b'"finding_stored"' in line or b'"redone"' in line:
            yield from (
                e for e in decode(line)[::-1] if isinstance(e, ev.FindingStored | ev.Redone)
            )
