"""Define the tools that steer the run, search_history, and the checks of a result's evidence.

The tools change nothing themselves: they return what is to happen.
"""

import heapq
import re
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from difflib import get_close_matches
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, Field, JsonValue, WithJsonSchema

from agent.common.errors import Pause, ToolError
from agent.common.search import best_matches, excerpt, keywords, words
from agent.common.text import as_text, one_line, shorten, some_of
from agent.common.times import format_time
from agent.state import events as ev
from agent.state.attempt import Ending, Evidence
from agent.state.model import AgentState, Call, Message
from agent.state.queries import INSPECTING, gives_the_output, messages_of, open_calls, unused_id
from agent.state.task import Definition, Task
from agent.tools.context import BuiltinContext, Excerpt
from agent.tools.declare import Functions, tool

WRONG_SHAPE = "`result` has the wrong shape"
REFUSED = "that result is not accepted"
MOST_WRONG_SHAPES = 8
LONGEST_WAIT = 366 * 86400
LONGEST_TIMEOUT = 10 * LONGEST_WAIT  # a longer one, such as infinity, means none
HOURLY_NOTIFICATIONS = 10
HOUR = timedelta(hours=1)
LONGEST_EXCERPT = 200
MOST_SOURCES = 10
MOST_REFUSALS = 2
MOST_HITS = 8  # of search_history
LONGEST_HIT = 600
SHORTEST_STEM = 5
Seconds = Annotated[float, Field(ge=0, le=LONGEST_WAIT)]
Key = Annotated[str, Field(min_length=1, max_length=300)]
# Any JSON is taken. The schema says string, since some servers need a type.
Value = Annotated[JsonValue, WithJsonSchema({"type": "string"})]
# The results of these tools are not evidence.
BOOKKEEPING = frozenset(
    "mark_task_complete mark_task_failed remember_finding forget_finding save_checkpoint "
    "notify_user add_task edit_task skip_task redo_task reject_work".split()
)
_NUMBER = re.compile(r"(?<![\w.])(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?(?![\d])")
_FILE_NAME = re.compile(r"\b[\w-]+\.(?:txt|md|csv|tsv|dat|log|json|ya?ml|toml|ini|cfg|py|sh)\b")
_ANY_NUMBER = re.compile(r"\d+(?:\.\d+)?(?:[eE][-+]?\d+)?")
_CALL_ID = re.compile(r"c\d{8,}")


def _check_text(text: str) -> str:
    if not text.strip() or "\0" in text:
        raise ValueError("it has a NUL character" if text.strip() else "it is empty")
    return text


Description = Annotated[str, Field(max_length=4000), AfterValidator(_check_text)]
CommandLine = Annotated[str, Field(max_length=20_000), AfterValidator(_check_text)]


@dataclass(frozen=True)
class StateChange:
    text: str
    events: Sequence[ev.Event]
    notice: str = ""  # for the user
    pause: Pause | None = None
    comes_last: bool = False  # after the call's result, since it ends the task's attempt


@dataclass(frozen=True)
class WaitRequest:
    seconds: float


@dataclass(frozen=True)
class Question:
    text: str


class _Doubt(NamedTuple):
    """Says why a result may not rest on evidence, and what would settle it."""

    cause: str
    advice: str


class _ToolOutput(NamedTuple):
    call: Call
    text: str
    failed: bool

    def as_evidence(self, excerpt: str, *, has_value: bool = False) -> Evidence:
        arguments = one_line(", ".join(map(as_text, self.call.arguments.values())), 100)
        return Evidence(
            step=self.call.id,
            call=f"{self.call.name}({arguments})",
            excerpt=one_line(excerpt, LONGEST_EXCERPT),
            has_value=has_value,
        )


def ask_user(question: Description) -> Question:
    """Ask the person what you cannot find out. It may take days."""
    return Question(question)


def wait(seconds: Seconds) -> WaitRequest:
    """Wait, at no cost, between looks at something slow."""
    return WaitRequest(seconds)


def notify_user(context: BuiltinContext, message: Description) -> StateChange:
    """Tell the person something urgent, not progress. The work goes on."""
    now, latest = context.state.updated_at, context.state.notifications[-HOURLY_NOTIFICATIONS:]
    if len(latest) == HOURLY_NOTIFICATIONS and latest[0].at <= now < latest[0].at + HOUR:
        raise ToolError(
            f"it was not sent: the limit is {HOURLY_NOTIFICATIONS} an hour, so the next can go at "
            f"{format_time(latest[0].at + HOUR)}. Until then, store it with remember_finding."
        )
    event = ev.Notified(task_id=context.task.id, text=message)
    return StateChange("Posted for the person.", [event])


def save_checkpoint(reason: str) -> StateChange:
    """Write a checkpoint. Every step is saved anyway."""
    return StateChange("Checkpoint saved.", [ev.CheckpointAsked(reason=one_line(reason, 300))])


def remember_finding(context: BuiltinContext, key: Key, value: Value) -> StateChange:
    """Store a fact for later tasks and the final report."""
    state, task = context.state, context.task
    step, source = open_calls(state, task.id)[0].id, _source_of(state, task, as_text(value))
    stored = ev.FindingStored(task_id=task.id, key=key, value=value, step=step, source=source)
    return StateChange(f"Stored {key}.", [stored])


def recall_finding(context: BuiltinContext, key: Key) -> str:
    """Look up a finding by its key or words."""
    findings = context.state.findings
    if key in findings:
        return as_text(findings[key].value)
    if not findings:
        return "No findings are stored yet."
    names = list(findings)
    fitting = best_matches((f"{name} {as_text(findings[name].value)}" for name in names), key, 5)
    nearest = [names[place] for place in fitting] or get_close_matches(key, names, 5, cutoff=0)
    lines = (f"- {name}: {one_line(as_text(findings[name].value), 400)}" for name in nearest)
    return "\n".join([f"There is no finding {key!r}. The nearest are:", *lines])


def mark_task_complete(
    context: BuiltinContext, result: Value, confirmed: bool = True
) -> StateChange:
    """End the current task, once it is done, and give its result."""
    if context.task.conversation.call_failed:
        raise ToolError("an earlier call in this reply failed. Look at its result first.")
    state, task, text, output = context.state, context.task, as_text(result), None
    if context.output_type and gives_the_output(state, task):
        try:
            output = context.output_type.accepted(result)
        except ValueError as error:
            return _wrong_shape(context, error)
    doubt, is_a_review = _doubt_about(state, task, text), task.definition.role == "review"
    refusals = sum(map(is_refusal, messages_of(state, task.id)))
    if doubt and refusals < MOST_REFUSALS:
        raise ToolError(f"{REFUSED}: {doubt.cause}. {doubt.advice}")
    if doubt and not is_a_review:
        return mark_task_failed(context, f"Not accepted, since {doubt.cause}: {text}")
    sources = _sources_of_review(state, task) if is_a_review else ()
    unchecked = "" if confirmed else "the model says that it could not confirm it"
    unchecked = doubt.cause if doubt else unchecked
    ending = Ending(status="completed", result=text, evidence=sources, unchecked=unchecked)
    return _ending(context, replace(ending, output=output))


def mark_task_failed(context: BuiltinContext, reason: str) -> StateChange:
    """Give up the current task, if it cannot be done."""
    return _ending(context, Ending(status="failed", result=reason))


def reject_work(context: BuiltinContext, reason: Description) -> StateChange:
    """End the review, if the work is wrong or incomplete. It is tried again, with your `reason`."""
    state, review = context.state, context.task
    if review.definition.role != "review":
        raise ToolError("only a review can reject work.")
    again = Definition(
        id=unused_id(state),
        description=f"{shorten(state.goals[-1], 2000)}\nA review rejected the last try: {reason}",
        after=(review.id,),
        source="model",
        added_by=review.id,
    )
    ending = Ending(status="completed", result=f"Rejected: {reason}", unchecked=reason)
    change = _ending(context, ending)
    return replace(change, events=[ev.TaskAdded(task=again), *change.events])


@tool(repeatable=True)
def search_history(context: BuiltinContext, text: str) -> str:
    """Search all your earlier steps, also those no longer shown."""
    if _CALL_ID.fullmatch(call_id := text.strip()):  # as a masked result gives it
        for event in context.past(lambda line: call_id in line):
            if isinstance(event, ev.CallFinished) and event.call_id == call_id:
                return Excerpt(event.content)
    given = text.casefold().split()
    telling = [word for word in given if keywords(word) or not words(word)]
    wanted = [_stem(word.strip(string.punctuation) or word) for word in (telling or given)[:12]]

    def fit(said: str) -> int:
        folded = said.casefold()
        return sum(word in folded for word in wanted)

    best: list[tuple[int, int, ev.Event, str]] = []  # a heap, with the worst hit first

    def may_beat_the_worst(line: str) -> bool:
        worst = best[0][0] if len(best) == MOST_HITS else 0
        return fit(line.replace('\\"', '"').replace("\\\\", "\\")) > worst

    for age, event in enumerate(context.past(may_beat_the_worst)):
        said = _text_of(event)
        if (score := fit(said)) and all(said != hit[3] for hit in best):
            push = heapq.heappush if len(best) < MOST_HITS else heapq.heappushpop
            push(best, (score, -age, event, said))
    lines = []
    for _, _, event, said in sorted(best, reverse=True):
        part = one_line(excerpt(said, text, LONGEST_HIT), LONGEST_HIT)
        lines.append(f"- {event.at:%Y-%m-%d %H:%M} UTC: {part}")
    return "\n".join(lines) or "Nothing in your history has those words."


TOOLS: Functions = (
    remember_finding,
    recall_finding,
    wait,
    ask_user,
    notify_user,
    save_checkpoint,
    mark_task_complete,
    mark_task_failed,
    reject_work,
)


def is_refusal(message: Message) -> bool:
    return message.failed and REFUSED in message.content


def _wrong_shape(context: BuiltinContext, error: ValueError) -> StateChange:
    """Pause after every MOST_WRONG_SHAPES such results: they are a loop even if they differ."""
    text, task = f"{WRONG_SHAPE}: {error}. Correct it.", context.task
    count = 1 + sum(WRONG_SHAPE in one.content[:50] for one in messages_of(context.state, task.id))
    if count % MOST_WRONG_SHAPES:
        raise ToolError(text)
    stuck = Pause(
        "stuck",
        f"The model has given {count} results of the wrong shape in task {task.id} ({error}). "
        "Steer it with --tell, or resume with another --model.",
    )
    return StateChange(f"Error: {text}", [], pause=stuck)


def _ending(context: BuiltinContext, ending: Ending) -> StateChange:
    if context.state.unheard or context.task.conversation.unheard:
        raise ToolError("the task has not ended, since the person has just told you something.")
    replies = [one for one in messages_of(context.state, context.task.id) if one.calls]
    if any(call.name == "ask_user" for one in replies[-1:] for call in one.calls):
        raise ToolError("the task has not ended, since this reply asks the person something.")
    return StateChange("Noted.", [ev.EndingProposed(task_id=context.task.id, ending=ending)])


def _outputs_seen(state: AgentState, task: Task) -> list[_ToolOutput]:
    """List the outputs that the model has read, newest first. It has yet to read the latest."""
    messages = messages_of(state, task.id)
    calls = {c.id: c for calls in [m.calls for m in messages if m.calls][:-1] for c in calls}
    return [
        _ToolOutput(calls[one.call_id], one.content, one.failed)
        for one in reversed(messages)
        if one.call_id in calls and calls[one.call_id].name not in BOOKKEEPING
    ]


def _source_of(state: AgentState, task: Task, value: str) -> Evidence | None:
    """Find the newest output with the value, or with all its numbers; or else the newest of all."""
    outputs = _outputs_seen(state, task)
    numbers = sorted(set(_NUMBER.findall(value)), key=lambda one: (-len(one), one))
    for parts in filter(any, ([value.strip()], numbers)):
        for output in outputs:
            if (start := _find(parts[0], output.text)) is not None and all(
                _find(part, output.text) is not None for part in parts[1:]
            ):
                start = max(output.text.rfind("\n", 0, start) + 1, start - 80)
                return output.as_evidence(output.text[start:].partition("\n")[0], has_value=True)
    return outputs[0].as_evidence(outputs[0].text) if outputs else None


def _sources_of_review(state: AgentState, task: Task) -> tuple[Evidence, ...]:
    outputs = _outputs_seen(state, task)
    seen = [one for one in outputs if one.call.name in INSPECTING and not one.failed]
    return tuple(one.as_evidence(one.text) for one in reversed(seen[:MOST_SOURCES]))


def _doubt_about(state: AgentState, task: Task, result: str) -> _Doubt | None:
    """Say why a result may be made up. A model that is not small may round, count or convert."""
    if state.tasks.graph.added.get(task.id) or task.repair_of:  # it has handed the work on
        return None
    if task.definition.role == "chat":  # its reply may rest on the user's memory
        return None
    if task.definition.role == "review" and not _sources_of_review(state, task):
        return _Doubt("the review has looked at nothing", "First read the files, or run a command.")
    if task.definition.role == "review" and not result.strip():
        return _Doubt("it is empty", "Give the answer to the goal.")
    if not state.quirks.small:
        return None
    for last in _outputs_seen(state, task)[:1]:
        if last.failed:
            advice = "Read its error, and correct the call or the file."
            return _Doubt(f"the last call, {last.call.name}, failed", advice)
    if not task.definition.role and (names := _untouched_files(state, task)):
        return _Doubt(f"no call has touched {some_of(names)}", "Use read_file or run_command.")
    if numbers := _unsupported_numbers(state, task, result):
        advice = "Do not work out numbers yourself. Print them with run_command."
        return _Doubt(f"no tool has shown {some_of(numbers)}", advice)
    return None


def _untouched_files(state: AgentState, task: Task) -> list[str]:
    """List the files that the task names, and that no successful call has used or shown."""
    used = " ".join(
        f"{one.call.arguments.get('path')} {one.call.arguments.get('command')} {one.text}"
        for one in _outputs_seen(state, task)
        if not one.failed
    )
    names = dict.fromkeys(_FILE_NAME.findall(task.description))
    return [name for name in names if name not in used]


def _unsupported_numbers(state: AgentState, task: Task, result: str) -> list[str]:
    """List the result's numbers that the task has not been shown, even to more decimals."""
    claimed = dict.fromkeys(_NUMBER.findall(result))
    shown = " ".join(_shown(state, task)) if claimed else ""
    known = set(map(float, _numbers_in(shown)))

    def is_known(number: str) -> bool:
        value, decimals = float(number.replace(",", "")), len(number.partition(".")[2])
        return value in known or any(round(one, decimals) == value for one in known if decimals)

    return [number for number in claimed if not is_known(number)]


def _shown(state: AgentState, task: Task) -> Iterator[str]:
    yield from (*state.goals, *state.directions, state.instructions, task.description)
    yield state.options.system
    yield as_text(task.definition.item)
    yield from (message.content for message in messages_of(state, task.id)[:1])
    for output in _outputs_seen(state, task):
        own = set(_ANY_NUMBER.findall(as_text(output.call.arguments)))  # `echo 42` shows nothing
        yield from (number for number in _numbers_in(output.text) if number not in own)


def _numbers_in(text: str) -> list[str]:
    """Find the numbers in a text, where a comma may stand between two or within one."""
    return _ANY_NUMBER.findall(f"{text} {text.replace(',', '')}")


def _find(part: str, text: str) -> int | None:
    """Return where the part first stands as a whole word or number."""
    found = part in text and re.search(rf"(?<![\w.]){re.escape(part)}(?!\w|\.\d)", text)
    return found.start() if found else None


def _stem(word: str) -> str:
    return word[: max(SHORTEST_STEM, len(word) - 2)] if word.isalpha() else word


def _text_of(event: ev.Event) -> str:
    match event:
        case ev.CallFinished(name=name, content=content) if name != "search_history":
            return f"{name} returned: {content}"
        case ev.Replied(message=message):
            calls = (c for c in message.calls if c.name != "search_history")
            called = " ".join(f"{call.name}({as_text(call.arguments)})" for call in calls)
            return f"{message.content} {called}".strip()
        case ev.TaskFinished(task_id=name, status=status, result=result):
            return f"Task {name} {status}: {result}"
        case ev.Checked(command=command, output=output):
            return f"The check `{command}` printed: {output}"
        case ev.TaskRetried(task_id=name, result=result):
            return f"Task {name} failed: {result}"
        case ev.Told(text=text):
            return f"The person told you: {text}"
    return ""
