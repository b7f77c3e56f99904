"""The reasons why finished work may not be what it seems. With any, a run is `unverified`."""

from collections.abc import Iterator

from agent.state.answer import answering_task, latest_review
from agent.state.clean import one_line
from agent.state.model import AgentState
from agent.state.task import Task
from agent.state.words import some_of


def doubts_of(state: AgentState) -> list[str]:
    """Return the doubts about a finished agent's work that the person has not accepted."""
    found = (*_scripts(state), *_review(state), *_hidden_failures(state), *_changed_inputs(state))
    return [doubt for doubt in found if doubt not in state.recovery.accepted]


def _scripts(state: AgentState) -> Iterator[str]:
    for change in state.watched.script_changes:
        if change.by_model:
            yield (
                f"The check `{one_line(change.check, 80)}` passed after the agent changed "
                f"{change.path}, which it runs. If that file is the work, name it with --edit."
            )


def _review(state: AgentState) -> Iterator[str]:
    if not ((review := latest_review(state)) and review.status == "completed"):
        return
    if review is not answering_task(state):
        if state.options.review is None and state.recovery.unreviewed:
            yield f"{review.id} found more to do, and no review has confirmed that work."
    elif review.unchecked:
        yield f"{review.id} has not confirmed the answer: {review.unchecked}."


def _hidden_failures(state: AgentState) -> Iterator[str]:
    """A check is the person's own test of the goal, so with one these are only warnings."""
    if state.options.check:
        return
    tasks = [task for task in state.tasks.values() if _is_the_models_own(state, task)]
    skipped = (task for task in tasks if task.status == "skipped" and task.skipped_by)
    allowed = (task for task in tasks if not task.parent and _has_wholly_failed(state, task))
    if names := [task.id for task in skipped if task.attempts and not _is_replaced(state, task)]:
        yield f"The model skipped what had failed, and did nothing in its place: {some_of(names)}."
    if names := [task.id for task in allowed if not _is_replaced(state, task)]:
        yield f"The model allowed these to fail, and did nothing in their place: {some_of(names)}."
    if names := [task.id for task in tasks if task.id in state.recovery.masked]:
        yield f"The model changed what had failed, so that a failure cannot show: {some_of(names)}."


def _is_the_models_own(state: AgentState, task: Task) -> bool:
    """Whether a model made it for the current goal, as work and not as a repair or a review."""
    whole = state.tasks.get(task.parent) or task
    is_current = not whole.turn or whole.turn >= state.recovery.first_turn
    return task.definition.source == "model" and not task.definition.role and is_current


def _has_wholly_failed(state: AgentState, task: Task) -> bool:
    return task.status == "failed" or state.tasks.statuses(task.id).keys() == {"failed"}


def _is_replaced(state: AgentState, task: Task) -> bool:
    """Whether work has completed that its skipper added, or that follows an allowed failure."""
    graph = state.tasks.graph
    names = graph.added.get(task.skipped_by) if task.skipped_by else graph.followers.get(task.id)
    return any(one.status == "completed" for one in state.tasks.named(names or ()))


def _changed_inputs(state: AgentState) -> Iterator[str]:
    if state.changed_inputs:
        yield f"These inputs have changed since their tasks ran: {some_of(state.changed_inputs)}."
