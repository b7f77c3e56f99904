"""The tools that steer the run. They change nothing themselves: they return what is to happen."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from difflib import get_close_matches
from typing import Annotated

from pydantic import Field, JsonValue, WithJsonSchema

from agent.errors import Pause, ToolError
from agent.search.index import best_matches
from agent.state import events as ev
from agent.state.attempt import Ending
from agent.state.clean import as_text, one_line
from agent.state.durations import format_time
from agent.state.queries import gives_the_output, messages_of, open_calls
from agent.tools import evidence
from agent.tools.context import BuiltinContext

WRONG_SHAPE = "`result` has the wrong shape"
MOST_WRONG_SHAPES = 8
LONGEST_WAIT = 366 * 86400
LONGEST_TIMEOUT = 10 * LONGEST_WAIT  # a longer one, such as infinity, means none
HOURLY_NOTIFICATIONS = 10
HOUR = timedelta(hours=1)

Seconds = Annotated[float, Field(ge=0, le=LONGEST_WAIT)]
Key = Annotated[str, Field(min_length=1, max_length=300)]
Description = Annotated[str, Field(pattern=r"\S", max_length=4000)]
CommandLine = Annotated[str, Field(pattern=r"^[^\x00]+$", max_length=20_000)]
# Any JSON is taken. The schema says string, since some servers need a type.
Value = Annotated[JsonValue, WithJsonSchema({"type": "string"})]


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
    return StateChange(
        "Posted for the person.", [ev.Notified(task_id=context.task.id, text=message)]
    )


def save_checkpoint(reason: str) -> StateChange:
    """Write a checkpoint. Every step is saved anyway."""
    return StateChange("Checkpoint saved.", [ev.CheckpointAsked(reason=one_line(reason, 300))])


def remember_finding(context: BuiltinContext, key: Key, value: Value) -> StateChange:
    """Store a fact for later tasks and the final report."""
    state, task = context.state, context.task
    step, source = open_calls(state, task.id)[0].id, evidence.source_of(state, task, as_text(value))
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
    doubt, is_a_review = evidence.doubt_about(state, task, text), task.definition.role == "review"
    refusals = sum(map(evidence.is_refusal, messages_of(state, task.id)))
    if doubt and refusals < evidence.MOST_REFUSALS:
        raise ToolError(f"{evidence.REFUSED}: {doubt.cause}. {doubt.advice}")
    if doubt and not is_a_review:
        return mark_task_failed(context, f"Not accepted, since {doubt.cause}: {text}")
    sources = evidence.sources_of_review(state, task) if is_a_review else ()
    unchecked = "" if confirmed else "the model says that it could not confirm it"
    unchecked = doubt.cause if doubt else unchecked
    ending = Ending(status="completed", result=text, evidence=sources, unchecked=unchecked)
    return _ending(context, replace(ending, output=output))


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


def mark_task_failed(context: BuiltinContext, reason: str) -> StateChange:
    """Give up the current task, if it cannot be done."""
    return _ending(context, Ending(status="failed", result=reason))


def _ending(context: BuiltinContext, ending: Ending) -> StateChange:
    if context.state.unheard or context.task.conversation.unheard:
        raise ToolError("the task has not ended, since the person has just told you something.")
    replies = [one for one in messages_of(context.state, context.task.id) if one.calls]
    if any(call.name == "ask_user" for one in replies[-1:] for call in one.calls):
        raise ToolError("the task has not ended, since this reply asks the person something.")
    return StateChange("Noted.", [ev.EndingProposed(task_id=context.task.id, ending=ending)])


TOOLS: tuple[Callable[..., object], ...] = (
    remember_finding,
    recall_finding,
    wait,
    ask_user,
    notify_user,
    save_checkpoint,
    mark_task_complete,
    mark_task_failed,
)
