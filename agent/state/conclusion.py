"""Say what an agent's work came to: its answer, and the warnings and doubts that go with it."""

from collections import defaultdict
from collections.abc import Iterator

from agent.common.text import counted, one_line, some_of
from agent.state.model import AgentState
from agent.state.queries import HELPING, is_finished, lacks_its_output, last_result
from agent.state.task import Task

BY_THE_MOCK = "No language model worked on this goal: the mock only surveys and searches."


def answering_task(state: AgentState) -> Task | None:
    """Return the review, or else the model's last task, or None if the review added work."""
    for task in _latest_first(state):
        adder = state.tasks.get(task.definition.added_by)
        if task.definition.role in HELPING or (adder and adder.repair_of) or task.kind != "model":
            continue
        if task.status == "completed" or task.blocks:
            return None if _has_added_work(state, task) else task
    return None


def answer_of(state: AgentState) -> str | None:
    """Return the answer or, if a deadline or a budget has stopped the work, its account."""
    return state.account or result_of_the_work(state)


def result_of_the_work(state: AgentState) -> str | None:
    answer = task.result if (task := answering_task(state)) else last_result(state)
    is_the_mocks = answer and task and state.connection and state.connection.provider == "mock"
    return f"{answer}\n{BY_THE_MOCK}" if is_the_mocks else answer


def _latest_review(state: AgentState) -> Task | None:
    return next((task for task in _latest_first(state) if task.definition.role == "review"), None)


def failures(state: AgentState) -> list[Task]:
    """Return the failed top-level tasks, including those that the plan allows to fail."""
    top_level = state.tasks.named(state.tasks.graph.top_level)
    return [t for t in top_level if t.status == "failed" and t.definition.role not in HELPING]


def warnings_of(state: AgentState) -> list[str]:
    return [*state.watched.warnings, *_skips(state), *state.recovery.warnings, *_caveats(state)]


def _latest_first(state: AgentState) -> list[Task]:
    """Sort the current goal's tasks by their start, since an added one may run out of order."""
    tasks = state.tasks.named(reversed(state.tasks.graph.top_level))
    begun = (task for task in tasks if task.turn >= state.recovery.first_turn)
    return sorted(begun, key=lambda task: -task.turn)


def _has_added_work(state: AgentState, task: Task) -> bool:
    is_a_review = task.definition.role == "review" and task.status == "completed"
    return is_a_review and bool(state.tasks.graph.added.get(task.id))


def _skips(state: AgentState) -> Iterator[str]:
    skipped = defaultdict[tuple[str, str], list[str]](list)
    for task in state.tasks.values() if state.tasks.count("skipped") else ():
        if task.status == "skipped" and task.skipped_by and not task.repair_of:
            reason = (task.result or "").partition("\n")[0]
            skipped[task.parent or task.id, one_line(reason, 300)].append(task.id)
    for (_, reason), names in skipped.items():
        what = f"{counted(len(names), 'item')} ({some_of(names)})"
        if len(names) == 1:
            what = f"{names[0]} ({one_line(state.tasks[names[0]].description, 100)})"
        yield f"The model skipped {what}: {reason}"


def _caveats(state: AgentState) -> Iterator[str]:
    if state.recovery.output_asked and lacks_its_output(state) and is_finished(state):
        yield "There is no typed result: the task that was to give it was skipped."
    stale = dict.fromkeys(t.parent or t.id for t in state.tasks.values() if t.stale and t.done)
    if stale:
        yield f"These results are out of date: {some_of(stale)}."
    answering = answering_task(state)
    if answering and answering.unchecked:
        yield f"The answer could not be checked: {answering.unchecked}."
    if review := _latest_review(state):
        said = one_line(review.result or "", 300)
        if review.status == "skipped":
            yield f"The review has not passed. {said}"
        elif not answering and _has_added_work(state, review):
            yield f"The review added commands, and no model has seen their results. It said: {said}"


def doubts_of(state: AgentState) -> list[str]:
    """Return the unaccepted doubts about finished work. With any, the run is `unverified`."""
    return [doubt for doubt in _doubts(state) if doubt not in state.recovery.accepted]


def _doubts(state: AgentState) -> Iterator[str]:
    for change in state.watched.script_changes:
        if change.by_model:
            yield (
                f"The check `{one_line(change.check, 80)}` passed after the agent changed "
                f"{change.path}, which it runs. If that file is the work, name it with --edit."
            )
    if (review := _latest_review(state)) and review.status == "completed":
        if review is not answering_task(state):
            if (state.options.review is None or review.unchecked) and state.recovery.unreviewed:
                yield f"{review.id} found more to do, and no review has confirmed that work."
        elif review.unchecked:
            yield f"{review.id} has not confirmed the answer: {review.unchecked}."
    if not state.options.check:  # with the person's own test of the goal, these are only warnings
        yield from _hidden_failures(state)
    if state.changed_inputs:
        yield f"These inputs have changed since their tasks ran: {some_of(state.changed_inputs)}."


def _hidden_failures(state: AgentState) -> Iterator[str]:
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
    """Return whether a model made the task for the current goal, and not as a repair or review."""
    whole = state.tasks.whole(task)
    is_current = not whole.turn or whole.turn >= state.recovery.first_turn
    return task.definition.source == "model" and not whole.definition.role and is_current


def _has_wholly_failed(state: AgentState, task: Task) -> bool:
    return task.status == "failed" or state.tasks.statuses(task.id).keys() == {"failed"}


def _is_replaced(state: AgentState, task: Task) -> bool:
    """Return whether work that its skipper added, or that follows its failure, has completed."""
    graph = state.tasks.graph
    names = graph.added.get(task.skipped_by) if task.skipped_by else graph.followers.get(task.id)
    return any(one.status == "completed" for one in state.tasks.named(names or ()))
