"""Decide what a model is told before a step, and what follows a refusal or a reply with no call."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta

from agent.common.errors import Pause
from agent.llm import interface
from agent.llm.interface import Prompt, Reply
from agent.llm.providers import is_openai_itself
from agent.llm.schema_calls import looks_like_a_call
from agent.runtime.actions import Record
from agent.runtime.prompts import feedback
from agent.runtime.prompts.trimming import already_seen, masks_for_images
from agent.state import events as ev
from agent.state.briefing import directions_as_notes
from agent.state.model import AgentState, Usage
from agent.state.queries import messages_of
from agent.state.task import Task

WARN_AT_REPEATS = 2
MOST_IDLE_REPLIES = 5
MOST_FILTERED_REPLIES = 3
NOTABLE_GAP = timedelta(hours=1)


def before_step(state: AgentState, task: Task, now: datetime, budget: int) -> Iterator[ev.Event]:
    """Append the notes that are due, so that what was sent before stays the same bytes."""
    is_repeating = task.conversation.repeats >= WARN_AT_REPEATS
    if is_repeating and messages_of(state, task.id)[-1].role == "tool":
        yield ev.Prompted(task_id=task.id, text=feedback.REPEATING)
    notes = [*task.conversation.notes, *state.notes]
    if (away := now - (state.briefed_at or now)) >= NOTABLE_GAP:
        notes.append(feedback.gap_note(away, now))
        yield ev.Noted(text=notes[-1])
    if notes:
        yield ev.NotesDelivered(task_id=task.id, text=directions_as_notes(notes, budget))


def after_reply_without_calls(
    state: AgentState, task: Task, prompt: Prompt, reply: Reply
) -> Record:
    """Nudge the model, or pause if it is stuck. `state` has the reply already."""
    is_a_call_as_text = looks_like_a_call(reply.text, prompt.tools)
    text, notice = feedback.WRITTEN_AS_TEXT if is_a_call_as_text else feedback.NO_CALL, ""
    if reply.cut_off:
        text = feedback.TOO_LONG
    if reply.malformed:
        text = feedback.MALFORMED.format(reply.malformed)
        notice = f"The server could not parse the model's tool call in task {task.id}."
    events: list[ev.Event] = [ev.Prompted(task_id=task.id, text=text)]
    if (idle := task.conversation.idle_replies) >= MOST_IDLE_REPLIES:
        stuck = Pause("stuck", f"The model gave {idle} replies in a row without a tool call.")
        return Record(events, notice, stuck)
    native_is_sure = state.connection and is_openai_itself(state.connection.base_url)
    may_switch = state.options.tool_calls == "auto" and not native_is_sure
    # Some servers drop the tools silently. A reply that ran out of tokens is no sign of that.
    has_called = any(message.calls for message in messages_of(state, task.id))
    seems_unable = reply.malformed or not (reply.cut_off or has_called)
    if may_switch and (is_a_call_as_text or (idle >= 2 and seems_unable)):
        events += switch_to_schema(state, "The model is not making native tool calls")
    return Record(events, notice)


def after_filtered_reply(task: Task, usage: Usage) -> Record:
    """Tell the model that a filter stopped its reply, and pause after several in a row."""
    told = ev.Prompted(task_id=task.id, text=feedback.FILTERED, filtered=True)
    notice = f"A content filter stopped the model's reply in task {task.id}."
    count = task.conversation.filtered_replies + 1
    stuck = stuck_pause(f"A content filter stopped {count} replies in a row in task {task.id}.")
    is_stuck = count >= MOST_FILTERED_REPLIES
    return Record([ev.Spent(usage=usage), told], notice, stuck if is_stuck else None)


def after_filtered_prompt(
    state: AgentState, task: Task | None, error: interface.PromptFilteredError
) -> Record:
    looks = (one for one in messages_of(state, None) if one.call_id and not task)
    if ids := [str(one.call_id) for one in looks if one.content != feedback.LOOK_FILTERED]:
        masked = ev.Masked(task_id=None, results=dict.fromkeys(ids, feedback.LOOK_FILTERED))
        return Record([masked], "A content filter refused the planner's request.")
    name, what = state.identity.id, f"task {task.id}" if task else "the plan"
    redo = task and f"--redo {shlex.join((name, task.id))} restarts the task without its steps. "
    detail = (
        f"A content filter refused the request for {what} ({error.said}). A resume sends the same "
        f"text. {redo or ''}To reword a goal, a task, a result or a --tell, edit "
        f"{name}.json. Or resume with another --model or --provider."
    )
    return Record(pause=Pause("model", detail))


def after_rejected_reasoning(task: Task | None) -> Record:
    """Drop one task's reasoning. Another's is bound to other messages, and may still be valid."""
    note = "The server refuses the stored reasoning, as after a new key or prompt; leaving it out."
    return Record([ev.Masked(task_id=task.id if task else None, results={}, reasoning=True)], note)


def after_rejected_images(state: AgentState, task: Task, error: interface.RefusedError) -> Record:
    """Send the request again without its images, which shows whether they were the cause."""
    lacks_vision = isinstance(error, interface.ImagesRejectedError) and not state.quirks.vision
    why = feedback.NO_VISION if lacks_vision else feedback.IMAGE_REFUSED.format(error.said)
    messages = messages_of(state, task.id)
    results = masks_for_images(messages, why)
    if not lacks_vision:
        results |= masks_for_images(already_seen(messages), feedback.IMAGE_REMOVED)
    events: list[ev.Event] = [ev.Masked(task_id=task.id, results=results)]
    if lacks_vision:
        events.append(ev.QuirksLearnt(quirks=replace(state.quirks, vision=False)))
    return Record(events, f"A request with images was refused ({error.said}); leaving them out.")


def after_rejected_tools(state: AgentState) -> Record:
    why = "The model has no native tool calls"
    if state.options.tool_calls == "native":
        return Record(pause=Pause("model", f"{why}. Try --tool-calls auto."))
    return Record(switch_to_schema(state, why))


def too_large(state: AgentState) -> Record:
    """Pause the run, and forget a learnt window, so that a resume sees if it has grown."""
    forgotten = [ev.QuirksLearnt(quirks=replace(state.quirks, window=None))]
    detail = (
        "The request does not fit the model's context, however much is left out. Use a model with "
        "a larger window, or shorten the instructions or the list of tools."
    )
    return Record(forgotten if state.quirks.window else (), pause=Pause("model", detail))


def switch_to_schema(state: AgentState, why: str) -> list[ev.Event]:
    if state.quirks.schema_calls:
        return []
    quirks = replace(state.quirks, schema_calls=True)
    return [ev.QuirksLearnt(quirks=quirks, note=f"{why}; using JSON-schema tool calling.")]


def stuck_pause(why: str) -> Pause:
    return Pause("stuck", f"{why} Steer it with --tell, or resume with another --model.")
