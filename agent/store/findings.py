"""Which findings go with a set of tasks, and which earlier values stand again."""

from collections.abc import Iterator, Set

from agent.state import events as ev
from agent.state.model import AgentState, Finding
from agent.store.history import lines_newest_first
from agent.store.layout import Home
from agent.store.records import Position, decode

_MARKS = (b'"finding_stored"', b'"redone"', b'"swept"', b'"cycle_started"')


def withdrawn_with(
    tasks: Set[str], home: Home, end: Position, state: AgentState
) -> dict[str, Finding | None]:
    """The findings of these tasks in this cycle, each with the value that it replaced, if any."""
    began = state.cycle.began_at
    withdrawn: dict[str, Finding | None] = {
        key: None
        for key, finding in state.findings.items()
        if finding.task_id in tasks and not (began and finding.at < began)
    }
    left_the_plan = (task.id for task in state.tasks.values() if task.revised == "removed")
    void, wanted = {*tasks, *left_the_plan}, set(withdrawn)
    for event in _newest_first(home, end) if wanted else ():
        match event:
            case ev.CycleStarted():  # ids are used again in each cycle
                void = set()
            case ev.Redone():
                void |= {*event.reset, *event.dropped}
            case ev.Swept():
                void |= set(event.changed)
            case ev.FindingStored(key=key) if key in wanted and event.task_id not in void:
                withdrawn[key] = Finding(value=event.value, task_id=event.task_id, at=event.at)
                wanted.remove(key)
                if not wanted:
                    break
    return withdrawn


def _newest_first(home: Home, end: Position) -> Iterator[ev.Event]:
    for line in lines_newest_first(home.journal, end):
        if any(head in line for head in _MARKS):
            yield from reversed(decode(line))
