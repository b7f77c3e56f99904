"""An agent's final answer, and the warnings that go with it."""

from collections import defaultdict
from collections.abc import Iterator

from agent.state.clean import one_line
from agent.state.model import AgentState
from agent.state.queries import is_finished, lacks_its_output, last_result
from agent.state.task import Task
from agent.state.words import counted, some_of

BY_THE_MOCK = "No language model worked on this goal: the mock only surveys and searches."


def answering_task(state: AgentState) -> Task | None:
    """Return the review, or else the model's last task, or None if the review added work."""
    for task in _latest_first(state):
        adder = state.tasks.get(task.definition.added_by)
        if task.repair_of or (adder and adder.repair_of) or task.kind != "model":
            continue
        if task.status == "completed" or task.blocks:
            return None if _has_added_work(state, task) else task
    return None


def answer_of(state: AgentState) -> str | None:
    answer = task.result if (task := answering_task(state)) else last_result(state)
    is_the_mocks = answer and task and state.connection and state.connection.provider == "mock"
    return f"{answer}\n{BY_THE_MOCK}" if is_the_mocks else answer


def latest_review(state: AgentState) -> Task | None:
    return next((task for task in _latest_first(state) if task.definition.role == "review"), None)


def failures(state: AgentState) -> list[Task]:
    """Return the failed top-level tasks, including those that the plan allows to fail."""
    top_level = state.tasks.named(state.tasks.graph.top_level)
    return [t for t in top_level if t.status == "failed" and t.definition.role != "repair"]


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
    if review := latest_review(state):
        said = one_line(review.result or "", 300)
        if review.status == "skipped":
            yield f"The review has not passed. {said}"
        elif not answering and _has_added_work(state, review):
            yield f"The review added commands, and no model has seen their results. It said: {said}"
