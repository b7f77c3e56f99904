"""What a model is told and replies, and its calls."""

import zlib
from dataclasses import replace

from agent.state import events as ev
from agent.state.apply.shared import (
    IDLE,
    change,
    in_conversation,
    task_of,
    with_attempt,
    with_conversation,
    with_incident,
    with_phase,
    with_unknown,
)
from agent.state.attempt import Idle, InTool, Sleeping
from agent.state.clean import as_text
from agent.state.model import AgentState, Message
from agent.state.queries import INSPECTING, WRITING, messages_of, open_calls

RECENT_CALLS = 12


@change.register
def _(event: ev.Looked, state: AgentState) -> AgentState:
    result = Message(task_id=None, role="tool", content=event.content, call_id=event.call_id)
    return _with_message(state, result)


@change.register
def _(event: ev.Prompted, state: AgentState) -> AgentState:
    if event.filtered and (task := state.tasks.get(event.task_id)):
        count = task.conversation.filtered_replies + 1
        state = with_conversation(state, task, replace(task.conversation, filtered_replies=count))
    return _with_message(state, Message(task_id=event.task_id, role="user", content=event.text))


@change.register
def _(event: ev.Noted, state: AgentState) -> AgentState:
    return replace(state, notes=(*state.notes, event.text))


@change.register
def _(event: ev.NotesDelivered, state: AgentState) -> AgentState:
    for task in in_conversation(state) if state.notes else ():  # the others get theirs in turn
        own = task.conversation
        notes, unheard = (*own.notes, *state.notes), own.unheard or bool(state.unheard)
        state = with_conversation(state, task, replace(own, notes=notes, unheard=unheard))
    task = state.tasks[event.task_id]
    state = with_conversation(state, task, replace(task.conversation, notes=(), unheard=False))
    message = Message(task_id=event.task_id, role="user", content=event.text)
    return replace(_with_message(state, message), notes=(), unheard=(), briefed_at=event.at)


@change.register
def _(event: ev.Replied, state: AgentState) -> AgentState:
    message = event.message
    if message.task_id is not None:
        task = state.tasks[message.task_id]
        conversation = replace(
            task.conversation,
            idle_replies=0 if message.calls else task.conversation.idle_replies + 1,
            filtered_replies=0,
            call_failed=False,
            seconds=task.conversation.seconds + event.seconds,
        )
        state = with_conversation(state, task, conversation)
    return replace(
        state,
        transcript=(*state.transcript, message),
        usage=state.usage + event.usage,
        briefed_at=event.at,
        calls_made=state.calls_made + len(message.calls),
    )


@change.register
def _(event: ev.Compacted, state: AgentState) -> AgentState:
    own = messages_of(state, event.task_id)
    others = (message for message in state.transcript if message.task_id != event.task_id)
    opening = Message(task_id=event.task_id, role="user", content=event.text)
    task = state.tasks[event.task_id]
    conversation = replace(task.conversation, summary=event.summary, directions=None)
    return replace(
        with_conversation(state, task, conversation),
        transcript=(*others, opening, *own[event.dropped :]),
        usage=state.usage + event.usage,
    )


@change.register
def _(event: ev.Masked, state: AgentState) -> AgentState:
    def masked(message: Message) -> Message:
        text = event.results.get(message.call_id or "")
        return message if text is None else replace(message, content=text, images=())

    return replace(state, transcript=tuple(map(masked, state.transcript)))


@change.register
def _(event: ev.CallStarted, state: AgentState) -> AgentState:
    if not (state.model_acted_at or event.name in INSPECTING):
        state = replace(state, model_acted_at=event.at)
    return with_phase(state, event, InTool())


@change.register
def _(event: ev.CallAbandoned, state: AgentState) -> AgentState:
    return with_phase(state, event, InTool(abandoned=True) if event.began else IDLE)


@change.register
def _(event: ev.CutOff, state: AgentState) -> AgentState:
    task, attempt = task_of(state, event.task_id)
    if task.kind == "command" and not event.repeating:
        task = with_unknown(task, event.what)
    phase, crashes = Idle(repeating=isinstance(task.phase, InTool)), attempt.crashes + event.crashed
    state = with_incident(state, event, f"{event.what} was cut off in task {task.id}.")
    return with_attempt(state, task, replace(attempt, phase=phase, crashes=crashes))


@change.register
def _(event: ev.CallFinished, state: AgentState) -> AgentState:
    task, attempt = task_of(state, event.task_id)
    own, failed = attempt.conversation, event.outcome != "ok"
    asked = [c.arguments for c in open_calls(state, task.id) if c.id == event.call_id]
    checksum = zlib.crc32(f"{event.name}{asked}{'' if task.wake_at else event.content}".encode())
    repeated = checksum in own.recent_calls
    # Polling with waits is no loop, unless the waits are too short to matter.
    if isinstance(attempt.phase, Sleeping) and attempt.phase.seconds:
        repeated = (checksum,) == own.recent_calls[-1:] and attempt.phase.seconds < 1
    conversation = replace(
        own,
        call_failed=own.call_failed or failed,
        recent_calls=(*own.recent_calls, checksum)[-RECENT_CALLS:],
        repeats=own.repeats + 1 if repeated else 0,
        seconds=own.seconds + event.seconds,
    )
    has_acted = isinstance(attempt.phase, InTool) and event.outcome != "error"
    if has_acted and event.name not in (*INSPECTING, *WRITING, *task.called):
        task = replace(task, called=(*task.called, event.name))
    ending = None if failed and attempt.is_completing else attempt.ending
    attempt = replace(attempt, phase=IDLE, crashes=0, ending=ending, conversation=conversation)
    if event.outcome == "unknown":
        text = f"{event.name} was cut off in task {task.id}: outcome unknown."
        state = with_incident(state, event, text)
        task = with_unknown(task, f"{event.name}({''.join(map(as_text, asked))})")
    result = Message(
        task_id=task.id,
        role="tool",
        content=event.content,
        call_id=event.call_id,
        images=event.images,
        failed=failed,
    )
    return replace(
        state,
        tasks=state.tasks.with_task(replace(task, attempt=attempt)),
        transcript=(*state.transcript, result),
        requests=tuple(request for request in state.requests if request.call_id != event.call_id),
    )


def _with_message(state: AgentState, message: Message) -> AgentState:
    return replace(state, transcript=(*state.transcript, message))
