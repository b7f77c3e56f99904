"""The moment that an undo goes back to, from the journal."""

from typing import NamedTuple

from agent.errors import UsageError, no_such_task
from agent.file_history.history import History
from agent.state import events as ev
from agent.state.file_history import Undoing
from agent.state.task import Task
from agent.store.history import events_in_order
from agent.store.layout import Home
from agent.store.recovery import Loaded


class _Start(NamedTuple):
    number: int  # of the snapshot
    branches: tuple[str, ...] | None


def undo_point(home: Home, loaded: Loaded, history: History, at: str | None) -> Undoing:
    """Find the moment before the task, or the cycle's first, and the tasks begun since."""
    state, starts = loaded.state, _starts(home, loaded)
    if at is not None:
        if (task := state.tasks.get(at)) is None:
            raise no_such_task(home.id, at)
        check_is_recorded_alone(task)
        if at not in starts:
            lost = "has been undone, or is lost from the journal"
            cause = lost if task.attempts else "has not come yet"
            raise UsageError(f"The start of task {at} {cause}, so there is nothing to go back to.")
    names = list(starts)[list(starts).index(at) if at else 0 :]
    is_everything = at is None and state.cycle.number == 1
    number, branches = starts[names[0]] if names else (history.number, None)
    number = 0 if is_everything else number
    if history.is_trimmed and number < (oldest := history.steps[0].number):
        reached = (t for t in state.tasks.named(starts) if starts[t.id].number >= oldest)
        earliest = next((t.id for t in reached if t.recorded_as == t.id), None)
        advice = f"The earliest that it reaches is --at {earliest}." if earliest else ""
        raise UsageError(
            f"The file history no longer reaches back so far: it had grown past --history-mb. "
            f"{advice}".strip()
        )
    return Undoing(before=at, number=number, task_ids=tuple(names), branches=branches)


def check_is_recorded_alone(task: Task) -> None:
    if task.recorded_as != task.id:
        raise UsageError(f"A sweep of commands is recorded as a whole: give --at {task.parent}.")


def _starts(home: Home, loaded: Loaded) -> dict[str, _Start]:
    """List each task in order, with the snapshot before its first attempt since any reset."""
    starts, begun, number = dict[str, _Start](), set[str](), 0
    branches = None
    for event in events_in_order(home.journal, loaded.end):
        match event:
            case ev.FilesRecorded() if event.branches is not None:
                number, branches = event.number, event.branches
            case ev.FilesRecorded() | ev.FileSaved():
                number = event.number
            case ev.StateSnapshot(state=state):
                number = state.history.number
            case ev.CycleStarted():
                starts, begun = {}, set()
            case ev.Redone():
                begun -= {*event.reset, *event.dropped}
                if event.undo:
                    starts = {name: at for name, at in starts.items() if name in begun}
            case ev.TaskStarted(task_id=name) if name not in begun:
                begun.add(name)
                starts.pop(name, None)
                starts[name] = _Start(number, branches)
    return starts
