"""What an agent has to say at the end: its answer, and what the reader must know beside it."""

from collections import defaultdict

from agent.state.clean import one_line
from agent.state.model import AgentState
from agent.state.queries import last_result
from agent.state.task import ForModel, Task
from agent.state.words import counted, some_of


def answering_task(state: AgentState) -> Task | None:
    """The review, unless it has added more work; or else the last task for a model."""
    for task in state.tasks.named(reversed(state.tasks.graph.top_level)):
        role, has_added = task.definition.role, state.tasks.graph.added.get(task.id)
        if role == "repair" or (role == "review" and has_added and task.status == "completed"):
            continue
        if isinstance(task.kind, ForModel) and task.status in ("completed", "failed"):
            return task
    return None


def answer_of(state: AgentState) -> str | None:
    return task.result if (task := answering_task(state)) else last_result(state)


def failures(state: AgentState) -> list[Task]:
    """At the top level, those that the plan allows included."""
    top_level = state.tasks.named(state.tasks.graph.top_level)
    return [t for t in top_level if t.status == "failed" and t.definition.role != "repair"]


def warnings_of(state: AgentState) -> list[str]:
    skipped = defaultdict[tuple[str | None, str], list[str]](list)
    for task in state.tasks.values() if state.tasks.count("skipped") else ():
        if task.status == "skipped" and task.skipped_by:
            whole = state.tasks.get(task.parent) or task
            skipped[whole.id, one_line(task.result or "", 300)].append(task.id)
    warnings = [
        f"The model skipped {_named(state, names)}: {reason}"
        for (_, reason), names in skipped.items()
    ]
    if (last := answering_task(state)) and last.unchecked:
        warnings.append(f"The answer could not be checked: {last.unchecked}.")
    return [*state.watched.warnings, *warnings]


def _named(state: AgentState, names: list[str]) -> str:
    if len(names) > 1:
        return f"{counted(len(names), 'item')} ({some_of(names)})"
    return f"{names[0]} ({one_line(state.tasks[names[0]].description, 100)})"
