"""A plan of any size in a few lines: a sweep is one line, with a count of its members."""

from collections import Counter
from collections.abc import Iterable

from agent.state.clean import one_line
from agent.state.model import AgentState, Task
from agent.state.words import counted

REACH = 10
_WORDS = {"in_progress": "in progress"}


def members_of(state: AgentState, sweep_id: str) -> list[Task]:
    return [task for task in state.tasks.values() if task.parent == sweep_id]


def tally(statuses: Iterable[str]) -> str:
    counts = Counter(statuses)
    each = (f"{count:,} {_WORDS.get(status, status)}" for status, count in sorted(counts.items()))
    return f"{counted(counts.total(), 'item')}: {', '.join(each)}".removesuffix(": ")


def outline(state: AgentState, around: Task, *, results: bool = False) -> list[str]:
    """The tasks near one, which is all that a model is shown of a long plan."""
    tasks = [task for task in state.tasks.values() if task.parent is None]
    ids, name = [task.id for task in tasks], around.parent or around.id
    place = ids.index(name) if name in ids else 0
    lines = []
    for task in tasks[max(place - REACH, 0) : place + REACH + 1]:
        line = f"- [{task.status}] {task.id}: {one_line(task.description, 160)}"
        if task.foreach is not None and (members := members_of(state, task.id)):
            line += f" ({tally(one.status for one in members)})"
        elif results and task.result:
            line += f" -> {one_line(task.result, 200)}"
        lines.append(line)
    if len(lines) < len(tasks):
        lines.append(f"(and {len(tasks) - len(lines)} more tasks)")
    return lines
