"""These functions put state into words: events, answers, doubts, plans and directions."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from agent.common.text import as_text, counted, one_line, section, sections, some_of, tally
from agent.state import events as ev
from agent.state.attempt import handle_of
from agent.state.model import ENDING_TOOLS, AgentState
from agent.state.queries import is_finished, lacks_its_output, last_result
from agent.state.task import Task, Tasks

BY_THE_MOCK = "No language model worked on this goal: the mock only surveys and searches."
NEIGHBOURS = 10  # on each side
PATH = "stayer:directions.txt"  # read_file serves `in_full` under this name
READ_ON = f'read_file(path="{PATH}") has the whole'
SHORTEST_EXCERPT = 200
LONGEST_RANGE = 100_000


class Remark(NamedTuple):
    text: str
    style: str = ""  # on a terminal
    longest: int | None = 300  # None if it is never cut

    @property
    def brief(self) -> str:
        return one_line(self.text, self.longest) if self.longest else self.text


def describe(event: ev.Event) -> Iterator[Remark]:
    """Say what happened, for every display, without naming the task. Routine events are silent."""
    match event:
        case ev.Replied(message=message):
            for call in message.calls:
                if call.name not in ENDING_TOOLS:  # the task's result is shown instead
                    yield Remark(call_line(call.name, call.arguments), "dim")
        case ev.CallFinished(outcome=outcome, content=content) if outcome != "ok":
            yield Remark(content, "yellow")
        case ev.CallFinished(name=name, images=images) if images:
            yield Remark(f"{name} returned {counted(len(images), 'image')}.", "dim")
        case ev.CutOff(what=what, repeating=True):
            yield Remark(f"{what} was cut off; running it again.", "yellow", None)
        case ev.JobStarted(job=job):
            yield Remark(f"$ {job.command}", "dim", 200)
        case ev.JobClaimed(native_id=native_id) if native_id:
            yield Remark(f"Submitted as job {native_id}.", "dim")
        case ev.BackgroundStarted(job=job):
            yield Remark(f"In the background as {handle_of(job)}.", "dim")
        case ev.BackgroundClosed(note=note) if note:
            yield Remark(note, "yellow", 600)
        case ev.Notified(text=text):
            yield Remark(f"Message from the model: {text}", "bold yellow", None)
        case ev.Checked(command=command, passed=True):
            yield Remark(f"The check `{one_line(command, 80)}` passed.", "dim")
        case ev.Checked(command=command, output=output):
            yield Remark(f"The check `{one_line(command, 80)}` failed: {output}", "yellow")
        case ev.Compacted(dropped=count):
            yield Remark(f"Compacted {count} messages to make room.", "dim")
        case ev.Masked(results=results):
            yield Remark(f"Masked {counted(len(results), 'old result')} in the prompt.", "dim")
        case ev.TaskStarted(dropped=names) if names:
            yield Remark(f"Removed what the last attempt added: {some_of(names, 10)}", "yellow")
        case ev.TaskRetried(result=result):
            yield Remark(f"Failed, and will be retried: {result}", "yellow")
        case ev.Swept(items=items, withdrawn=keys):
            yield Remark(f"Listed {counted(len(items), 'item')}.", "dim")
            if keys:
                text = f"Withdrew the findings of changed items: {some_of(keys, 10)}"
                yield Remark(text, "yellow", None)
        case ev.TaskEdited() | ev.TaskSkipped() | ev.Redone() | ev.FindingForgotten():
            yield Remark(event.account, "yellow", 600)
        case ev.Planned(tasks=tasks):
            yield Remark(f"Planned {counted(len(tasks), 'task')}.")
        case ev.TasksReopened(task_ids=names, revised=False):
            yield Remark(f"Retrying what failed: {some_of(names, 10)}", "yellow", None)
        case ev.CycleEnded(fault=fault, doubts=doubts):
            colour = "red" if fault else "yellow" if doubts else "green"
            yield Remark(" ".join(("The cycle has ended.", *doubts, fault)).strip(), colour, None)
        case ev.Told(text=text):
            yield Remark(f"Told: {text}", "bold")
        case ev.Untold(text=text):
            yield Remark(f"Withdrawn: {text}", "bold")


def notice_in(event: ev.Event) -> str:
    """Return the warning that is shown even where no progress is, or the empty string."""
    match event:
        case ev.Notice(text=note) | ev.Repaired(note=note) | ev.QuirksLearnt(note=note):
            return note
        case ev.CheckScriptsChanged(first=changes):
            return "\n".join(f"Warning: {one.warning}" for one in changes)
    return ""


def worker_notice_in(event: ev.Event) -> str:
    """Return what a worker, which shows no progress, says of an event, or the empty string."""
    if isinstance(event, ev.RunStarted):
        return one_line(" ".join(event.changes), 1000)
    if isinstance(event, ev.CallFinished) and event.outcome == "unknown":
        return f"{event.name} was cut off: outcome unknown."
    if isinstance(event, ev.Notified | ev.CutOff):
        return " ".join(remark.brief for remark in describe(event))
    return notice_in(event)


def with_calls(content: str, calls: Iterable[dict[str, Any]]) -> str:
    """Return the text of a transcript's entry, followed by each of its calls in full."""
    lines = (f"{call['name']}({as_text(call['arguments'])})" for call in calls)
    return "\n".join(filter(None, (content, *lines)))


def call_line(name: str, arguments: dict[str, Any]) -> str:
    return f"{name}({one_line(', '.join(map(as_text, arguments.values())), 90)})"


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


def _latest_review(state: AgentState) -> Task | None:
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
            if state.options.review is None and state.recovery.unreviewed:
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
    whole = state.tasks.get(task.parent) or task
    is_current = not whole.turn or whole.turn >= state.recovery.first_turn
    return task.definition.source == "model" and not task.definition.role and is_current


def _has_wholly_failed(state: AgentState, task: Task) -> bool:
    return task.status == "failed" or state.tasks.statuses(task.id).keys() == {"failed"}


def _is_replaced(state: AgentState, task: Task) -> bool:
    """Return whether work that its skipper added, or that follows its failure, has completed."""
    graph = state.tasks.graph
    names = graph.added.get(task.skipped_by) if task.skipped_by else graph.followers.get(task.id)
    return any(one.status == "completed" for one in state.tasks.named(names or ()))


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


def directions_in_full(state: AgentState) -> str:
    return sections(*_sections(state.goals[1:], state.directions))


def directions_for_a_prompt(state: AgentState, budget: int, count: int | None) -> list[str]:
    """Return the further goals and `count` directions, cut to fit two fifths of the budget."""
    goals, directions, share = state.goals[1:], state.directions[:count], _share(budget)
    if _size(goals) + _size(directions) > share:
        goals = _fitted(goals, max(share - _size(directions), share // 2))
        directions = _fitted(directions, share - _size(goals))
    return _sections(goals, directions)


def directions_as_notes(texts: Sequence[str], budget: int) -> str:
    """Fit what the user says during a task into the same share of the budget."""
    return "\n\n".join(_fitted(texts, _share(budget)))


def directions_fit(state: AgentState, budget: int) -> bool:
    return _size(state.goals[1:]) + _size(state.directions) <= _share(budget)


def direction_excerpt(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    half = max(most - 100, 100) // 2
    return f"{text[:half]} [… shortened: {READ_ON}] {text[-half:]}"


def _fitted(texts: Sequence[str], budget: int) -> tuple[str, ...]:
    """Fit the texts into the budget by shortening or dropping the oldest first."""
    kept: list[str] = []
    for text in reversed(texts):
        if len(text) > budget:
            text = direction_excerpt(text, SHORTEST_EXCERPT if kept else budget * 3 // 4)
        if kept and len(text) > budget:
            kept.append(f"({len(texts) - len(kept):,} earlier ones are left out: {READ_ON})")
            break
        kept.append(text)
        budget -= _size([text])
    return tuple(reversed(kept))


def _share(budget: int) -> int:
    # Rounded, since the budget is a moving estimate, and the prompt should stay the same bytes.
    return max(budget * 2 // 5 // 500 * 500, 500)


def _size(texts: Sequence[str]) -> int:
    return sum(len(text) + 3 for text in texts)


def _sections(goals: Sequence[str], directions: Sequence[str]) -> list[str]:
    return [
        section("Further goals", (f"- {goal}" for goal in goals)),
        section("The person has also said", (f"- {text}" for text in directions)),
    ]


def as_one_question(requests: list[dict[str, Any]], text: str | None = None) -> str | None:
    """If all that wait are members of one sweep, one answer serves for them all.

    It starts with `text`, or else with the first request's question.
    """
    batches = {request["batch"] for request in requests}
    if len(requests) < 2 or len(batches) > 1 or None in batches:
        return None
    names = some_of((request["task_id"] for request in requests), 20)
    fate = "were cut off" if requests[0]["kind"] == "rerun" else "wait"
    return (
        f"{text or requests[0]['question']}\n{len(requests):,} commands of {batches.pop()} "
        f"{fate}, and one answer serves for all: {names}"
    )


def as_ranges(numbers: Iterable[int]) -> str:
    """Write numbers in the form `3-6,9`."""
    runs = groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    ranges = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{one[0]}-{one[-1]}" if one[1:] else str(one[0]) for one in ranges)


def from_ranges(text: str) -> set[int]:
    if not re.fullmatch(r"\d{1,9}(-\d{1,9})?(,\d{1,9}(-\d{1,9})?)*", text):
        raise ValueError("it takes a number, or several as in 3-6,9")
    ends = [list(map(int, part.split("-"))) for part in text.split(",")]
    if not all(0 <= one[-1] - one[0] < LONGEST_RANGE for one in ends):
        raise ValueError(f"a range goes upward, over {LONGEST_RANGE:,} numbers at most")
    return {number for one in ends for number in range(one[0], one[-1] + 1)}


def is_among(number: int, given: int | Collection[int] | None) -> bool:
    """Return whether a request is one that `--request` names. Without that flag, any is."""
    return number in given if isinstance(given, Collection) else given in (None, number)
