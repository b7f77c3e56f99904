"""When a repair or a review is added. Both are then ordinary tasks."""

from itertools import count

from agent.runtime.actions import Record
from agent.state import events as ev
from agent.state.clean import one_line
from agent.state.flat_task import FlatTask
from agent.state.model import AgentState


def repair(state: AgentState) -> Record | None:
    """For the first failure of a model's task that has not had one."""
    tasks, most = state.tasks, state.options.repairs
    if not (most and tasks.statuses(None)["failed"] and _has_a_real_model(state)):
        return None
    is_being_heard = any(not task.definition.command for task in tasks.in_progress())
    # Or else no model would hear a --tell about a command that keeps failing.
    if state.recovery.repairs >= most and (is_being_heard or not state.unheard):
        return None
    for task in tasks.named(tasks.graph.top_level):
        defined, is_new = task.definition, not (task.done or task.has_had_repair)
        if task.status == "failed" and is_new and defined.source == "model" and not defined.role:
            followers = tasks.graph.followers.get(task.id) or ()
            added = FlatTask(
                id=_unused_id(state, "repair"),
                description=f"Repair the failed {task.id}: {one_line(task.description, 300)}",
                before=tuple(dict.fromkeys((task.id, *followers, *defined.before))),
                allow_failure=True,  # the failure that stands is that of the other task
                executor=defined.executor,
                resources=defined.resources,
                source="model",
                role="repair",
            )
            return Record([ev.TaskAdded(task=added)])
    return None


def review(state: AgentState) -> Record | None:
    """Of a goal whose tasks are done, and whose check has passed."""
    recovery, most = state.recovery, state.options.review
    most = int(recovery.tasks > 1) if most is None else most
    if not (recovery.unreviewed and recovery.reviews < most and _has_a_real_model(state)):
        return None
    description = (
        f"Review the work on this goal, and give its answer: {one_line(state.goals[-1], 300)}"
    )
    added = FlatTask(
        id=_unused_id(state, "review"), description=description, source="model", role="review"
    )
    return Record([ev.TaskAdded(task=added)])


def _has_a_real_model(state: AgentState) -> bool:
    return bool(state.connection and state.connection.provider != "mock")


def _unused_id(state: AgentState, role: str) -> str:
    return next(name for n in count(1) if (name := f"{role}-{n}") not in state.tasks)
