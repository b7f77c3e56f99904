"""A plan of any size in a few lines: a sweep is one line, with a count of its members."""

from agent.state.clean import one_line
from agent.state.task import Task
from agent.state.tasks import Tasks
from agent.state.words import tally

NEIGHBOURS = 10  # on each side


def outline(tasks: Tasks, around: Task, *, results: bool = False) -> list[str]:
    """List the tasks near this one, which is all that a model is shown of a long plan."""
    ids, name = tasks.graph.top_level, around.parent or around.id
    place = ids.index(name) if name in ids else 0
    lines = []
    for task in tasks.named(ids[max(place - NEIGHBOURS, 0) : place + NEIGHBOURS + 1]):
        line = f"- [{task.status}] {task.id}: {one_line(task.description, 160)}"
        if task.is_sweep and (members := tasks.statuses(task.id)):
            line += f" ({tally(members)})"
        elif results and task.result:
            line += f" -> {one_line(task.result, 200)}"
        lines.append(line)
    if len(lines) < len(ids):
        lines.append(f"(and {len(ids) - len(lines)} more tasks)")
    return lines
