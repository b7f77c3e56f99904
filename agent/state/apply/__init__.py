"""State changes in one way: through `apply`, a pure function of the state and an event.

The events of runs, cycles, the user and the files are here. `plan` and `tasks` have the others.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import reduce

from agent.common.text import shorten
from agent.state import events as ev
from agent.state.apply import plan, tasks  # noqa: F401  (they register the changes of their events)
from agent.state.apply.tasks import RECENT, change, with_attempt, with_conversation, with_incident
from agent.state.attempt import Attempt, CycleAnswer, Recovery, Sleeping
from agent.state.conclusion import answer_of
from agent.state.model import AgentState, Cycle, Notification, Request
from agent.state.options import Quirks
from agent.state.queries import OWN_COMMANDS, is_finished, messages_of, to_retry
from agent.state.readiness import QUEUED
from agent.state.task import Task, Tasks

_HistoryNote = ev.WorkEnded | ev.ProcessesLeft | ev.FileSaved | ev.UndoStarted
_Work = ev.Replied | ev.JobStarted | ev.CallFinished | ev.TaskFinished | ev.PlanChange | ev.PlanRead
_TOLD = "The person has just told you: {}"


def apply(state: AgentState, event: ev.Event) -> AgentState:
    if state.goal_checked and _outdates_the_check(event, state):
        state = replace(state, goal_checked=None)
    if state.account and isinstance(event, _Work):
        state = replace(state, account="")
    state = change(event, state)
    if isinstance(event, ev.InboxEvent) and event.mail_id:
        state = replace(state, mail_read=(*state.mail_read, event.mail_id)[-RECENT:])
    return state if state.updated_at == event.at else replace(state, updated_at=event.at)


def replay(state: AgentState, events: Iterable[ev.Event]) -> AgentState:
    return reduce(apply, events, state)


def _outdates_the_check(event: ev.Event, state: AgentState) -> bool:
    """Return whether a pass of --check no longer counts, since work or a change follows it."""
    match event:
        case ev.JobStarted() | ev.ProtectedChanged() | ev.Redone():
            return True
        case ev.FilesAccepted(watched=now) if state.watched.is_a_script_restored_in(now):
            return True
        case ev.RunStarted() if state.stop and state.stop.status == "failed":
            return True  # an earlier release kept the pass through a failure and its skip
    left = len(state.tasks) - state.tasks.count_done
    if left == 1:  # a review, or the task for the typed result, only reads until it starts a job
        last = state.tasks[state.tasks.ids[-1]]
        return last.done or last.definition.role not in ("review", "output")
    return left > 1


@change.register
def _on_state_snapshot(event: ev.StateSnapshot, state: AgentState) -> AgentState:
    return event.state


@change.register
def _on_run_started(event: ev.RunStarted, state: AgentState) -> AgentState:
    connection = event.connection or state.connection
    if state.stop is None and state.tool_names:
        state = with_incident(state, event, "Recovered: the last process died without a word.")
    elif state.stop and state.stop.status != "sleeping" and state.stop != QUEUED:
        state = with_incident(state, event, " ".join(("Resumed.", *event.changes)))
    same_model = connection and state.connection and connection.origin == state.connection.origin
    if same_model and connection and connection.price and not state.usage.cost:
        state = replace(state, usage=state.usage.at(connection.price))  # it was not known before
    if not state.options.history:
        state = replace(state, history=replace(state.history, unrecorded_turns=state.tasks_started))
    if state.stop and state.stop.status == "completed" and event.options.review is None:
        state = replace(state, recovery=replace(state.recovery, unreviewed=False))  # not afterwards
    same_schedule = event.options.every == state.options.every
    return replace(
        state,
        stop=None,
        account=state.account if event.options.until == state.options.until else "",
        cycle=state.cycle if same_schedule else state.cycle.reopened(),
        options=event.options,
        connection=connection,
        quirks=state.quirks if same_model else Quirks(),
        instructions=event.instructions,
        context_files=event.context_files,
        tool_names=event.tool_names,
    )


@change.register
def _on_stopped(event: ev.Stopped, state: AgentState) -> AgentState:
    stop = event.stop
    if stop.status not in ("completed", "sleeping") and stop != QUEUED:
        text = f"{stop.status.capitalize()} ({stop.reason}). {stop.detail}"
        state = with_incident(state, event, text)
    return replace(state, stop=stop)


@change.register
def _on_accounted(event: ev.Accounted, state: AgentState) -> AgentState:
    return replace(state, account=event.text, usage=state.usage + event.usage)


@change.register
def _on_repaired(event: ev.Repaired, state: AgentState) -> AgentState:
    return with_incident(state, event, event.note)


@change.register
def _on_quirks_learnt(event: ev.QuirksLearnt, state: AgentState) -> AgentState:
    return replace(state, quirks=event.quirks)


@change.register
def _on_cycle_ended(event: ev.CycleEnded, state: AgentState) -> AgentState:
    if event.fault:
        state = with_incident(state, event, f"Cycle {state.cycle.number}: {event.fault}")
    number, answers = state.cycle.number, state.answers
    if event.answer is not None:
        answer, warnings = shorten(event.answer, 2000), (*event.doubts, *event.warnings)[:RECENT]
        new = CycleAnswer(
            cycle=number, at=event.at, answer=answer, fault=event.fault, warnings=warnings
        )
        answers = (*(one for one in answers if one.cycle != number), new)[-RECENT:]
    return replace(state, cycle=replace(state.cycle, next_at=event.next_at), answers=answers)


@change.register
def _on_cycle_started(event: ev.CycleStarted, state: AgentState) -> AgentState:
    """A plan file's tasks run again, and a goal is planned anew. Nothing else of a cycle stays."""
    kept = (t.latest for t in state.tasks.values() if t.revised != "removed")
    cycle = Cycle(
        number=state.cycle.number + 1,
        began_at=event.at,
        failed_before=0 if is_finished(state) else state.cycle.failed_before + 1,
        last_result=shorten(answer_of(state) or "", 2000),
    )
    return replace(
        state,
        cycle=cycle,
        tasks=Tasks(Task(one) for one in kept if one.source == "plan" and not one.parent),
        goals_planned=int(state.plan_source is not None),
        transcript=(),
        recovery=Recovery(),
        revisions=(),
    )


@change.register
def _on_notified(event: ev.Notified, state: AgentState) -> AgentState:
    sent = Notification(at=event.at, task_id=event.task_id, text=event.text)
    return replace(state, notifications=(*state.notifications, sent)[-RECENT:])


@change.register
def _on_approval_asked(event: ev.ApprovalAsked, state: AgentState) -> AgentState:
    request = event.request
    return replace(state, requests=(*state.requests, request), requests_made=request.number)


@change.register
def _on_answered(event: ev.Answered, state: AgentState) -> AgentState:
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
        for task in tasks.in_conversation(state):
            if task.id != request.task_id:  # that one has it as its call's result
                notes = (*task.conversation.notes, f"The person has answered. {answer}")
                state = with_conversation(state, task, replace(task.conversation, notes=notes))
    elif event.approved and event.reason:
        note = f"The person approved, and said: {event.reason}"
        state = replace(state, notes=(*state.notes, note))
    return replace(state, requests=tuple(requests), always_allowed=(*state.always_allowed, *scopes))


@change.register
def _on_answer_used(event: ev.AnswerUsed, state: AgentState) -> AgentState:
    for request in state.requests:
        task = state.tasks.get(request.task_id)
        if request.number == event.number and task and task.attempt:
            state = with_attempt(state, *_after_answer(task, task.attempt, request))
    return replace(state, requests=tuple(r for r in state.requests if r.number != event.number))


@change.register
def _on_hosts_granted(event: ev.HostsGranted, state: AgentState) -> AgentState:
    return replace(state, granted_hosts=(*state.granted_hosts, *event.hosts))


@change.register
def _on_told(event: ev.Told, state: AgentState) -> AgentState:
    if is_finished(state) and not state.options.every:
        return replace(state, goals=(*state.goals, event.text))
    for task in state.tasks.in_progress():
        if task.attempt and isinstance(phase := task.phase, Sleeping):  # it ends a wait
            awake = replace(phase, wake_at=min(phase.wake_at, event.at))
            state = with_attempt(state, task, replace(task.attempt, phase=awake))
    failed = state.tasks.named(to_retry(state))  # a command cannot read it, but its repair can
    state = tasks.with_repairs_due(state, (task for task in failed if task.definition.run))
    return replace(
        _with_direction(state, event.text),
        unheard=(*state.unheard, event.text),
        notes=(*state.notes, _TOLD.format(event.text)),
    )


@change.register
def _on_untold(event: ev.Untold, state: AgentState) -> AgentState:
    text, first_unplanned = event.text, max(state.goals_planned, 1)
    if state.goals_planned and messages_of(state, None):  # its planning is under way
        first_unplanned += 1
    unplanned = (goal for goal in state.goals[first_unplanned:] if goal != text)
    goals, told = (*state.goals[:first_unplanned], *unplanned), _TOLD.format(text)
    for task in tasks.in_conversation(state):  # its system prompt is made anew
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
def _on_goals_added(event: ev.GoalsAdded, state: AgentState) -> AgentState:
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
    """Add a direction. A system prompt that was sent stays the same, so its cache still hits."""
    prompted = {message.task_id for message in state.transcript}
    for task in tasks.in_conversation(state):
        if task.id in prompted and task.conversation.directions is None:
            fixed = replace(task.conversation, directions=len(state.directions))
            state = with_conversation(state, task, fixed)
    return replace(state, directions=(*state.directions, text))


@change.register
def _on_files_accepted(event: ev.FilesAccepted, state: AgentState) -> AgentState:
    return replace(state, watched=event.watched)


@change.register
def _on_protected_changed(event: ev.ProtectedChanged, state: AgentState) -> AgentState:
    for task in state.tasks.in_progress():
        if task.attempt:
            state = with_attempt(state, task, replace(task.attempt, checks_passed=()))
    note = (
        f"The run was paused because these protected files had been changed: {event.files}. The "
        "person has dealt with that. Do not change a protected file."
    )
    watched = replace(state.watched, changed=event.changed, changed_files=event.files)
    return replace(state, watched=watched, notes=(*state.notes, note))


@change.register
def _on_check_scripts_changed(event: ev.CheckScriptsChanged, state: AgentState) -> AgentState:
    watched = state.watched
    scripts, changes = watched.scripts | event.digests, (*watched.script_changes, *event.first)
    return replace(state, watched=replace(watched, scripts=scripts, script_changes=changes))


@change.register
def _on_files_recorded(event: ev.FilesRecorded, state: AgentState) -> AgentState:
    history = replace(state.history, head=event.head, number=event.number, until=None)
    history = replace(history, active=event.active, written=event.written)
    if event.first:
        history = replace(history, unrecorded_turns=state.tasks_started)
    return replace(tasks.with_warnings(state, *event.warnings), history=history)


@change.register
def _on_history_note(event: _HistoryNote, state: AgentState) -> AgentState:
    history = state.history
    match event:
        case ev.WorkEnded(until=until):
            history = replace(history, until=until)
        case ev.ProcessesLeft(task_id=name):
            names = dict.fromkeys((*history.left_running, state.tasks[name].recorded_as))
            history = replace(history, left_running=tuple(names)[-RECENT:])
        case ev.FileSaved(head=head, number=number, written=written):
            history = replace(history, head=head, number=number, written=history.written | written)
        case ev.UndoStarted(undoing=undoing):
            history = replace(history, undoing=undoing)
    return replace(state, history=history)


@change.register
def _on_undo_finished(event: ev.UndoFinished, state: AgentState) -> AgentState:
    kept = tuple(one for one in state.watched.script_changes if one.path not in event.scripts)
    state = replace(state, watched=replace(state.watched, script_changes=kept))
    return replace(state, history=replace(state.history, undoing=None))
