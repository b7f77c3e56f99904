"""When a repair, a review or a task for the typed result is added. Each is an ordinary task."""

from itertools import count

from agent.runtime.actions import Record
from agent.state import events as ev
from agent.state.clean import one_line
from agent.state.model import AgentState
from agent.state.queries import (
    WRITING,
    due_for_repair,
    has_a_real_model,
    lacks_its_output,
    messages_of,
    most_reviews,
    successful_calls,
)
from agent.state.task import Definition, Task


def repair(state: AgentState) -> Record | None:
    """For the first failure of a model's task that has not had one."""
    if not (due := due_for_repair(state)):
        return None
    task, defined = due[0], due[0].definition
    followers = state.tasks.graph.followers.get(task.id) or ()
    added = Definition(
        id=_unused_id(state, "repair"),
        description=f"Repair the failed {task.id}: {one_line(task.description, 300)}",
        before=tuple(dict.fromkeys((task.id, *followers, *defined.before))),
        allow_failure=True,  # if it fails, the other task is still the failed one
        executor=defined.executor,
        resources=defined.resources,
        sandbox=defined.sandbox,
        source="model",
        role="repair",
    )
    return Record([ev.TaskAdded(task=added)])


def retry_after_repair(state: AgentState, task: Task) -> list[ev.Event]:
    """A repair that has corrected a file need not also ask for its task to run again."""
    if not ((failed := state.tasks.get(task.repair_of)) and failed.can_be_repaired):
        return []
    if failed.denied:  # no file can have been the cause
        return []
    called = {call.name for call in successful_calls(messages_of(state, task.id))}
    if called.isdisjoint(WRITING):
        return []
    reason = "It has changed files."
    return [ev.TaskEdited(task=failed.definition, changed=(), by=task.id, reason=reason)]


def review(state: AgentState) -> Record | None:
    """Add a review task once the goal's tasks are done and its check has passed."""
    recovery = state.recovery
    is_due = recovery.unreviewed and recovery.reviews < most_reviews(state)
    if not (is_due and has_a_real_model(state)):
        return None
    description = (
        f"Review the work on this goal, and give its answer: {one_line(state.goals[-1], 300)}"
    )
    added = Definition(
        id=_unused_id(state, "review"), description=description, source="model", role="review"
    )
    return Record([ev.TaskAdded(task=added)])


def output(state: AgentState) -> Record | None:
    """Where the last task gave none, since it was a command, was skipped or was allowed to fail."""
    if not lacks_its_output(state) or state.recovery.output_asked:
        return None
    description = (
        f"Give the result of this goal, whose work is done: {one_line(state.goals[-1], 300)}"
    )
    added = Definition(id=_unused_id(state, "output"), description=description, role="output")
    return Record([ev.TaskAdded(task=added)])


def _unused_id(state: AgentState, role: str) -> str:
    return next(name for n in count(1) if (name := f"{role}-{n}") not in state.tasks)
