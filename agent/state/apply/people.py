"""What the user is asked and told, and says."""

from dataclasses import replace

from agent.state import events as ev
from agent.state.apply.shared import (
    RECENT,
    change,
    in_conversation,
    with_attempt,
    with_conversation,
    with_repairs_due,
)
from agent.state.attempt import Attempt, Sleeping
from agent.state.clean import shorten
from agent.state.model import AgentState, Notification, Request
from agent.state.queries import is_finished, messages_of, to_retry
from agent.state.sandbox_policy import OWN_COMMANDS
from agent.state.task import Task

_TOLD = "The person has just told you: {}"


@change.register
def _(event: ev.Notified, state: AgentState) -> AgentState:
    sent = Notification(at=event.at, task_id=event.task_id, text=event.text)
    return replace(state, notifications=(*state.notifications, sent)[-RECENT:])


@change.register
def _(event: ev.ApprovalAsked, state: AgentState) -> AgentState:
    request = event.request
    return replace(state, requests=(*state.requests, request), requests_made=request.number)


@change.register
def _(event: ev.Answered, state: AgentState) -> AgentState:
    shown = (event.number, event.question, None)
    request = next((r for r in state.requests if (r.number, r.question, r.approved) == shown), None)
    if request is None:
        return state
    is_for_good = event.always or (event.approved and request.scope == OWN_COMMANDS)
    scopes = [request.scope] if is_for_good and request.scope else []
    requests = []
    for one in state.requests:
        is_covered = (one.batch or one.kind == "own_command") and one.scope in scopes
        if one is request:
            one = replace(one, approved=event.approved, reason=event.reason)
        elif is_covered and one.approved is None:
            one = replace(one, approved=True)
        requests.append(one)
    if request.kind == "question" and event.reason:  # no summary may lose it
        answer = f"To “{shorten(request.question, 200)}”: {event.reason}"
        state = _with_direction(state, answer)
        for task in in_conversation(state):
            if task.id != request.task_id:  # that one has it as its call's result
                notes = (*task.conversation.notes, f"The person has answered. {answer}")
                state = with_conversation(state, task, replace(task.conversation, notes=notes))
    elif event.approved and event.reason:
        note = f"The person approved, and said: {event.reason}"
        state = replace(state, notes=(*state.notes, note))
    return replace(state, requests=tuple(requests), always_allowed=(*state.always_allowed, *scopes))


@change.register
def _(event: ev.AnswerUsed, state: AgentState) -> AgentState:
    for request in state.requests:
        task = state.tasks.get(request.task_id)
        if request.number == event.number and task and task.attempt:
            state = with_attempt(state, *_after_answer(task, task.attempt, request))
    return replace(state, requests=tuple(r for r in state.requests if r.number != event.number))


@change.register
def _(event: ev.Told, state: AgentState) -> AgentState:
    if is_finished(state) and not state.options.every:
        return replace(state, goals=(*state.goals, event.text))
    for task in state.tasks.in_progress():
        if task.attempt and isinstance(phase := task.phase, Sleeping):  # it ends a wait
            awake = replace(phase, wake_at=min(phase.wake_at, event.at))
            state = with_attempt(state, task, replace(task.attempt, phase=awake))
    failed = state.tasks.named(to_retry(state))  # a command cannot read it, but its repair can
    state = with_repairs_due(state, (task for task in failed if task.definition.run))
    return replace(
        _with_direction(state, event.text),
        unheard=(*state.unheard, event.text),
        notes=(*state.notes, _TOLD.format(event.text)),
    )


@change.register
def _(event: ev.Untold, state: AgentState) -> AgentState:
    text, first_unplanned = event.text, max(state.goals_planned, 1)
    if state.goals_planned and messages_of(state, None):  # its planning is under way
        first_unplanned += 1
    unplanned = (goal for goal in state.goals[first_unplanned:] if goal != text)
    goals, told = (*state.goals[:first_unplanned], *unplanned), _TOLD.format(text)
    for task in in_conversation(state):  # its system prompt is made anew
        notes = tuple(one for one in task.conversation.notes if one != told)
        if text in state.directions and text not in state.unheard:
            notes += (f"The person has withdrawn this, so no longer follow it: {text}",)
        conversation = replace(task.conversation, directions=None, notes=notes)
        state = with_conversation(state, task, conversation)
    return replace(
        state,
        goals=goals,
        directions=tuple(one for one in state.directions if one != text),
        unheard=tuple(one for one in state.unheard if one != text),
        notes=tuple(one for one in state.notes if one != told),
    )


@change.register
def _(event: ev.GoalsAdded, state: AgentState) -> AgentState:
    goals = (*state.goals, *state.unheard)
    directions = tuple(text for text in state.directions if text not in state.unheard)
    return replace(state, goals=goals, directions=directions, unheard=(), notes=())


def _after_answer(task: Task, attempt: Attempt, request: Request) -> tuple[Task, Attempt]:
    if request.approved is None:  # it is withdrawn, since the sandbox has come to serve instead
        return task, replace(attempt, sandboxed=attempt.sandboxed or request.sandbox_would_do)
    if request.approved and request.call_id is None:
        task = replace(task, denied=False)
        if request.kind == "rerun" and task.definition.run:
            task = replace(task, outcome_unknown=())
    return task, replace(attempt, crashes=0) if request.kind == "rerun" else attempt


def _with_direction(state: AgentState, text: str) -> AgentState:
    """A system prompt that has been sent stays as it is, so that the prompt cache still hits."""
    prompted = {message.task_id for message in state.transcript}
    for task in in_conversation(state):
        if task.id in prompted and task.conversation.directions is None:
            fixed = replace(task.conversation, directions=len(state.directions))
            state = with_conversation(state, task, fixed)
    return replace(state, directions=(*state.directions, text))
