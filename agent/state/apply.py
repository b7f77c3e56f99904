"""The one way in which state changes: a pure function of the state and an event."""

import zlib
from collections.abc import Iterable
from dataclasses import replace
from functools import reduce, singledispatch

from agent.state import events as ev
from agent.state import revision
from agent.state.attempt import (
    Attempt,
    Conversation,
    Idle,
    InJob,
    InTool,
    Listed,
    Phase,
    Sleeping,
)
from agent.state.background import Background
from agent.state.clean import as_text, one_line, shorten
from agent.state.file_history import FileHistory
from agent.state.model import AgentState, Cycle, Finding, Incident, Message, Notification
from agent.state.options import Quirks
from agent.state.queries import is_finished, last_result, may_have_acted, open_calls
from agent.state.task import Command, ForModel, Task
from agent.state.tasks import Tasks

PAST_MESSAGES, PAST_SIZE = 60, 100_000  # what the transcript keeps of tasks that have ended
RECENT_CALLS = 12
RECENT = 20  # incidents, notifications, cut-off calls and the ids of inbox messages
_IDLE, _NEW = Idle(), Attempt()


def apply(state: AgentState, event: ev.Event) -> AgentState:
    state = _change(event, state)
    if isinstance(event, ev.InboxEvent) and event.mail_id:
        state = replace(state, mail_read=(*state.mail_read, event.mail_id)[-RECENT:])
    return state if state.updated_at == event.at else replace(state, updated_at=event.at)


def replay(state: AgentState, events: Iterable[ev.Event]) -> AgentState:
    return reduce(apply, events, state)


@singledispatch
def _change(event: ev.Event, state: AgentState) -> AgentState:
    return state  # such as CheckpointAsked, which is in the journal as history alone


@_change.register
def _(event: ev.Snapshot, state: AgentState) -> AgentState:
    return event.state


@_change.register
def _(event: ev.RunStarted, state: AgentState) -> AgentState:
    connection = event.connection or state.connection
    if state.stop is None and state.tool_names:
        state = _with_incident(state, event, "Recovered: the last process died without a word.")
    elif state.stop and state.stop.status != "sleeping":
        state = _with_incident(state, event, " ".join(("Resumed.", *event.changes)))
    same_model = connection and state.connection and connection.origin == state.connection.origin
    if same_model and connection and connection.price and not state.usage.cost:
        state = replace(state, usage=state.usage.at(connection.price))  # it was not known before
    if not state.options.history:
        state = _with_history(state, replace(state.history, unrecorded_turns=state.tasks_started))
    same_schedule = event.options.every == state.options.every
    return replace(
        state,
        stop=None,
        cycle=state.cycle if same_schedule else _still_open(state.cycle),
        options=event.options,
        connection=connection,
        quirks=state.quirks if same_model else Quirks(),
        instructions=event.instructions,
        context_files=event.context_files,
        tool_names=event.tool_names,
    )


@_change.register
def _(event: ev.Stopped, state: AgentState) -> AgentState:
    stop = event.stop
    if stop.status not in ("completed", "sleeping"):
        text = f"{stop.status.capitalize()} ({stop.reason}). {stop.detail}"
        state = _with_incident(state, event, text)
    return replace(state, stop=stop)


@_change.register
def _(event: ev.Repaired, state: AgentState) -> AgentState:
    return _with_incident(state, event, event.note)


@_change.register
def _(event: ev.QuirksLearnt, state: AgentState) -> AgentState:
    return replace(state, quirks=event.quirks)


@_change.register
def _(event: ev.Planned, state: AgentState) -> AgentState:
    return replace(
        _with_tasks(state, *(task.to_task() for task in event.tasks)),
        goals_planned=state.goals_planned + 1,
        goal_checked=None,
        transcript=tuple(message for message in state.transcript if message.task_id is not None),
    )


@_change.register
def _(event: ev.Looked, state: AgentState) -> AgentState:
    result = Message(task_id=None, role="tool", content=event.content, call_id=event.call_id)
    return _with_message(state, result)


@_change.register
def _(event: ev.PlanRead, state: AgentState) -> AgentState:
    tasks = revision.following(state, [task.to_definition() for task in event.tasks])
    begun = {task.id for task in tasks.values() if task.attempt}
    follows_plan = state.plan_source is not None and state.goals[0] == state.plan_source.goal
    return replace(
        state,
        goals=(event.source.goal, *state.goals[1:]) if follows_plan else state.goals,
        goals_planned=max(state.goals_planned, 1),
        goal_checked=None,
        plan_source=event.source,
        tasks=tasks,
        requests=tuple(r for r in state.requests if r.kind == "unrecorded" or r.task_id in begun),
    )


@_change.register
def _(event: ev.Swept, state: AgentState) -> AgentState:
    sweep = replace(state.tasks[event.task_id], read=event.read)
    tasks = revision.listed(state.tasks, sweep, event.items)
    return replace(_without_findings(state, event.withdrawn), tasks=tasks)


@_change.register
def _(event: ev.Released, state: AgentState) -> AgentState:
    task, attempt = _task_of(state, event.task_id)
    attempt = replace(attempt, phase=Listed(released=True), sandboxed=state.options.sandbox)
    return _with_attempt(state, task, attempt)


@_change.register
def _(event: ev.StaleFound, state: AgentState) -> AgentState:
    changed = (task for task in state.tasks.values() if task.stale != event.causes.get(task.id))
    return _with_tasks(state, *(replace(t, stale=event.causes.get(t.id)) for t in changed))


@_change.register
def _(event: ev.Redone, state: AgentState) -> AgentState:
    tasks = revision.redone(state.tasks, event.reset, event.dropped)
    void = {*event.reset, *event.dropped}
    affected = void | {tasks[name].parent for name in event.reset if name in tasks} - {None}
    return replace(
        _without_findings(state, event.withdrawn),
        tasks=tasks,
        transcript=tuple(message for message in state.transcript if message.task_id not in void),
        requests=tuple(r for r in state.requests if r.task_id not in affected),
        cycle=_still_open(state.cycle),
        goal_checked=None,
        watched=replace(state.watched, unseen=may_have_acted(state)),
    )


@_change.register
def _(event: ev.TaskAdded, state: AgentState) -> AgentState:
    return replace(state, tasks=state.tasks.with_task(event.task.to_task()), goal_checked=None)


@_change.register
def _(event: ev.TasksReopened, state: AgentState) -> AgentState:
    tasks = map(revision.reopened, state.tasks.named(event.task_ids))
    return replace(_with_tasks(state, *tasks), cycle=_still_open(state.cycle))


@_change.register
def _(event: ev.CycleEnded, state: AgentState) -> AgentState:
    if event.fault:
        state = _with_incident(state, event, f"Cycle {state.cycle.number}: {event.fault}")
    return replace(state, cycle=replace(state.cycle, next_at=event.next_at))


@_change.register
def _(event: ev.CycleStarted, state: AgentState) -> AgentState:
    """A plan file's tasks run again, and a goal is planned anew. Nothing else of a cycle stays."""
    kept = (t.latest for t in state.tasks.values() if t.revised != "removed")
    cycle = Cycle(
        number=state.cycle.number + 1,
        began_at=event.at,
        failed_before=0 if is_finished(state) else state.cycle.failed_before + 1,
        last_result=shorten(last_result(state) or "", 2000),
    )
    return replace(
        state,
        cycle=cycle,
        tasks=Tasks(Task(one) for one in kept if one.source == "plan" and not one.parent),
        goals_planned=int(state.plan_source is not None),
        goal_checked=None,
        transcript=(),
    )


@_change.register
def _(event: ev.Spent, state: AgentState) -> AgentState:
    return replace(state, usage=state.usage + event.usage)


@_change.register
def _(event: ev.WaitStarted, state: AgentState) -> AgentState:
    sleep = Sleeping(wake_at=event.wake_at, seconds=event.seconds, job=event.job)
    return _with_phase(state, event, sleep)


@_change.register
def _(event: ev.Notified, state: AgentState) -> AgentState:
    sent = Notification(at=event.at, task_id=event.task_id, text=event.text)
    return replace(state, notifications=(*state.notifications, sent)[-RECENT:])


@_change.register
def _(event: ev.TaskStarted, state: AgentState) -> AgentState:
    task, attempt = _task_of(state, event.task_id)
    tasks, sandboxed = state.tasks, state.options.sandbox or attempt.sandboxed
    attempt = Attempt(crashes=attempt.crashes, sandboxed=sandboxed)  # a stale command starts over
    if event.dropped:
        note = "The tasks that your earlier attempt added were removed, and never ran."
        notes = (f"{note} Add again those that are still needed.",)
        attempt = replace(attempt, conversation=Conversation(notes=notes))
        tasks = tasks.without(event.dropped)
    started = replace(
        task,
        status="in_progress",
        attempts=task.attempts + 1,
        turn=state.tasks_started + 1,
        read=event.read,
        stale=None,
        attempt=attempt,
    )
    return replace(
        state,
        tasks=tasks.with_task(started),
        transcript=tuple(one for one in state.transcript if one.task_id != event.task_id),
        tasks_started=started.turn,
        cycle=_still_open(state.cycle),
    )


@_change.register
def _(event: ev.TaskRetried, state: AgentState) -> AgentState:
    task = state.tasks[event.task_id]
    used = task.retries_used + 1
    return _ended(state, replace(task, status="pending", result=event.result, retries_used=used))


@_change.register
def _(event: ev.TaskFinished, state: AgentState) -> AgentState:
    task = state.tasks[event.task_id]
    passed = (*task.attempt.checks_passed, task.definition.run) if task.attempt else ()
    if event.status == "completed" and state.options.check and state.options.check in passed:
        state = replace(state, goal_checked=state.options.check)
    if event.status == "skipped" and task.is_sweep:
        waiting = (one for one in state.tasks.members_of(task.id) if one.status == "pending")
        state = _with_tasks(state, *(replace(one, status="skipped") for one in waiting))
    unknown = task.outcome_unknown if event.status == "failed" else ()
    task = replace(task, status=event.status, result=event.result, outcome_unknown=unknown)
    return _ended(state, task)


def _ended(state: AgentState, task: Task) -> AgentState:
    tasks, transcript = state.tasks.with_task(replace(task, attempt=None)), state.transcript
    if any(message.task_id == task.id for message in transcript):
        transcript = _trimmed(transcript, tasks)
    requests = tuple(request for request in state.requests if request.task_id != task.id)
    return replace(state, tasks=tasks, transcript=transcript, requests=requests)


def _trimmed(transcript: tuple[Message, ...], tasks: Tasks) -> tuple[Message, ...]:
    kept: list[Message] = []
    count = size = 0
    for message in reversed(transcript):
        owner = tasks.get(message.task_id)
        if message.task_id is not None and (owner is None or owner.status != "in_progress"):
            count, size = count + 1, size + message.size
            if count > PAST_MESSAGES or size > PAST_SIZE:
                continue
        kept.append(message)
    return tuple(reversed(kept))


@_change.register
def _(event: ev.EndingProposed, state: AgentState) -> AgentState:
    task, attempt = _task_of(state, event.task_id)
    return _with_attempt(state, task, replace(attempt, phase=_IDLE, ending=event.ending, crashes=0))


@_change.register
def _(event: ev.Checked, state: AgentState) -> AgentState:
    task, attempt = _task_of(state, event.task_id)
    if event.passed:
        attempt = replace(attempt, checks_passed=(*attempt.checks_passed, event.command))
    else:
        failed = attempt.checks_failed + 1
        attempt = replace(attempt, checks_passed=(), checks_failed=failed, ending=None)
    return _with_attempt(state, task, replace(attempt, phase=_IDLE, crashes=0))


@_change.register
def _(event: ev.Prompted, state: AgentState) -> AgentState:
    if event.filtered and (task := state.tasks.get(event.task_id)):
        count = task.conversation.filtered_replies + 1
        state = _with_conversation(state, task, replace(task.conversation, filtered_replies=count))
    return _with_message(state, Message(task_id=event.task_id, role="user", content=event.text))


@_change.register
def _(event: ev.Noted, state: AgentState) -> AgentState:
    return replace(state, notes=(*state.notes, event.text))


@_change.register
def _(event: ev.NotesDelivered, state: AgentState) -> AgentState:
    for task in _in_conversation(state) if state.notes else ():  # the others get theirs in turn
        own = task.conversation
        notes, unheard = (*own.notes, *state.notes), own.unheard or bool(state.unheard)
        state = _with_conversation(state, task, replace(own, notes=notes, unheard=unheard))
    task = state.tasks[event.task_id]
    state = _with_conversation(state, task, replace(task.conversation, notes=(), unheard=False))
    message = Message(task_id=event.task_id, role="user", content=event.text)
    return replace(_with_message(state, message), notes=(), unheard=(), briefed_at=event.at)


@_change.register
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
        state = _with_conversation(state, task, conversation)
    return replace(
        state,
        transcript=(*state.transcript, message),
        usage=state.usage + event.usage,
        briefed_at=event.at,
        calls_made=state.calls_made + len(message.calls),
    )


@_change.register
def _(event: ev.Compacted, state: AgentState) -> AgentState:
    own = [message for message in state.transcript if message.task_id == event.task_id]
    others = (message for message in state.transcript if message.task_id != event.task_id)
    opening = Message(task_id=event.task_id, role="user", content=event.text)
    task = state.tasks[event.task_id]
    conversation = replace(task.conversation, summary=event.summary, directions=None)
    return replace(
        _with_conversation(state, task, conversation),
        transcript=(*others, opening, *own[event.dropped :]),
        usage=state.usage + event.usage,
    )


@_change.register
def _(event: ev.Masked, state: AgentState) -> AgentState:
    def masked(message: Message) -> Message:
        text = event.results.get(message.call_id or "")
        return message if text is None else replace(message, content=text, images=())

    return replace(state, transcript=tuple(map(masked, state.transcript)))


@_change.register
def _(event: ev.CallStarted, state: AgentState) -> AgentState:
    return _with_phase(state, event, InTool())


@_change.register
def _(event: ev.CallAbandoned, state: AgentState) -> AgentState:
    return _with_phase(state, event, InTool(abandoned=True) if event.began else _IDLE)


@_change.register
def _(event: ev.CutOff, state: AgentState) -> AgentState:
    task, attempt = _task_of(state, event.task_id)
    if isinstance(task.kind, Command) and not event.repeating:
        task = _with_unknown(task, event.what)
    phase, crashes = Idle(repeating=isinstance(task.phase, InTool)), attempt.crashes + event.crashed
    state = _with_incident(state, event, f"{event.what} was cut off in task {task.id}.")
    return _with_attempt(state, task, replace(attempt, phase=phase, crashes=crashes))


@_change.register
def _(event: ev.CallFinished, state: AgentState) -> AgentState:
    task, attempt = _task_of(state, event.task_id)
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
    ending = None if failed and attempt.is_completing else attempt.ending
    attempt = replace(attempt, phase=_IDLE, crashes=0, ending=ending, conversation=conversation)
    if event.outcome == "unknown":
        text = f"{event.name} was cut off in task {task.id}: outcome unknown."
        state = _with_incident(state, event, text)
        task = _with_unknown(task, f"{event.name}({''.join(map(as_text, asked))})")
    result = Message(
        task_id=task.id,
        role="tool",
        content=event.content,
        call_id=event.call_id,
        images=event.images,
    )
    return replace(
        state,
        tasks=state.tasks.with_task(replace(task, attempt=attempt)),
        transcript=(*state.transcript, result),
        requests=tuple(request for request in state.requests if request.call_id != event.call_id),
    )


@_change.register
def _(event: ev.JobStarted, state: AgentState) -> AgentState:
    return replace(
        _with_phase(state, event, InJob(job=event.job)),
        jobs_made=state.jobs_made + 1,
        commands_run=state.commands_run + (not event.is_check),
    )


@_change.register
def _(event: ev.JobClaimed, state: AgentState) -> AgentState:
    if job := state.tasks[event.task_id].job:
        claimed = replace(job, claimed=True, native_id=event.native_id)
        return _with_phase(state, event, InJob(job=claimed))
    return state


@_change.register
def _(event: ev.BackgroundStarted, state: AgentState) -> AgentState:
    started = Background(job=event.job, task_id=event.task_id, turn=state.tasks[event.task_id].turn)
    ended = [one for one in state.background if one.ended and one.task_id == event.task_id]
    kept = (one for one in state.background if one not in ended[:-RECENT])
    return replace(state, background=(*kept, started))


@_change.register
def _(event: ev.BackgroundRead, state: AgentState) -> AgentState:
    background = (
        replace(one, read=event.offset, ended=event.ended) if one.job.name == event.name else one
        for one in state.background
    )
    if event.outcome_unknown:
        [command] = (one.job.command for one in state.background if one.job.name == event.name)
        what = f"`{one_line(command, 80)}`"
        task = _with_unknown(state.tasks[event.task_id], what)
        text = f"{what} was cut off in task {task.id}: outcome unknown."
        state = replace(_with_incident(state, event, text), tasks=state.tasks.with_task(task))
    return replace(state, background=tuple(background))


@_change.register
def _(event: ev.BackgroundClosed, state: AgentState) -> AgentState:
    background = tuple(one for one in state.background if one.job.name not in event.names)
    if event.note:
        state = replace(_with_incident(state, event, event.note), notes=(*state.notes, event.note))
    return replace(state, background=background)


@_change.register
def _(event: ev.FindingStored, state: AgentState) -> AgentState:
    findings = dict(state.findings)
    findings.pop(event.key, None)  # the newest comes last
    findings[event.key] = Finding(value=event.value, task_id=event.task_id, at=event.at)
    return replace(state, findings=findings)


@_change.register
def _(event: ev.FilesAccepted, state: AgentState) -> AgentState:
    return replace(state, watched=event.watched)


@_change.register
def _(event: ev.ProtectedChanged, state: AgentState) -> AgentState:
    for task in state.tasks.in_progress():
        if task.attempt:
            state = _with_attempt(state, task, replace(task.attempt, checks_passed=()))
    note = (
        f"The run was paused because these protected files had been changed: {event.files}. The "
        "person has dealt with that. Do not change a protected file."
    )
    watched = replace(state.watched, changed=event.changed, changed_files=event.files)
    return replace(state, watched=watched, goal_checked=None, notes=(*state.notes, note))


@_change.register
def _(event: ev.CheckVoided, state: AgentState) -> AgentState:
    return _with_phase(state, event, _IDLE)


@_change.register
def _(event: ev.CheckScriptsChanged, state: AgentState) -> AgentState:
    watched = state.watched
    scripts, changes = watched.scripts | event.digests, (*watched.script_changes, *event.first)
    return replace(state, watched=replace(watched, scripts=scripts, script_changes=changes))


@_change.register
def _(event: ev.FilesRecorded, state: AgentState) -> AgentState:
    history = replace(state.history, head=event.head, number=event.number)
    if event.first:
        history = replace(history, unrecorded_turns=state.tasks_started)
    return _with_history(
        state, replace(history, active=event.active, written=event.written, until=None)
    )


@_change.register
def _(event: ev.WorkEnded, state: AgentState) -> AgentState:
    return _with_history(state, replace(state.history, until=event.until))


@_change.register
def _(event: ev.ProcessesLeft, state: AgentState) -> AgentState:
    names = dict.fromkeys((*state.history.left_running, state.tasks[event.task_id].recorded_as))
    return _with_history(state, replace(state.history, left_running=tuple(names)[-RECENT:]))


@_change.register
def _(event: ev.FileSaved, state: AgentState) -> AgentState:
    history = replace(state.history, head=event.head, number=event.number)
    return _with_history(state, replace(history, written=history.written | event.written))


@_change.register
def _(event: ev.UndoStarted, state: AgentState) -> AgentState:
    return _with_history(state, replace(state.history, undoing=event.undoing))


@_change.register
def _(event: ev.UndoFinished, state: AgentState) -> AgentState:
    kept = tuple(one for one in state.watched.script_changes if one.path not in event.scripts)
    state = replace(state, watched=replace(state.watched, script_changes=kept))
    return _with_history(state, replace(state.history, undoing=None))


@_change.register
def _(event: ev.ApprovalAsked, state: AgentState) -> AgentState:
    request = event.request
    return replace(state, requests=(*state.requests, request), requests_made=request.number)


@_change.register
def _(event: ev.Answered, state: AgentState) -> AgentState:
    shown = (event.number, event.question, None)
    request = next((r for r in state.requests if (r.number, r.question, r.approved) == shown), None)
    if request is None:
        return state
    scopes = [request.scope] if event.always and request.scope else []
    requests = []
    for one in state.requests:
        if one is request:
            one = replace(one, approved=event.approved, reason=event.reason)
        elif one.batch and one.scope in scopes and one.approved is None:
            one = replace(one, approved=True)
        requests.append(one)
    if request.kind == "question" and event.reason:  # no summary may lose it
        answer = f"To “{shorten(request.question, 200)}”: {event.reason}"
        state = _with_direction(state, answer)
        for task in _in_conversation(state):
            if task.id != request.task_id:  # that one has it as its call's result
                notes = (*task.conversation.notes, f"The person has answered. {answer}")
                state = _with_conversation(state, task, replace(task.conversation, notes=notes))
    elif event.approved and event.reason:
        note = f"The person approved, and said: {event.reason}"
        state = replace(state, notes=(*state.notes, note))
    return replace(state, requests=tuple(requests), always_allowed=(*state.always_allowed, *scopes))


@_change.register
def _(event: ev.AnswerUsed, state: AgentState) -> AgentState:
    for request in state.requests:
        if request.number == event.number and request.kind == "rerun" and request.task_id:
            task, attempt = _task_of(state, request.task_id)
            if request.call_id is None and task.definition.command:
                task = replace(task, outcome_unknown=())
            state = _with_attempt(state, task, replace(attempt, crashes=0))
    return replace(state, requests=tuple(r for r in state.requests if r.number != event.number))


@_change.register
def _(event: ev.Told, state: AgentState) -> AgentState:
    if is_finished(state) and not state.options.every:
        return replace(state, goals=(*state.goals, event.text))
    for task in state.tasks.in_progress():
        if task.attempt and isinstance(phase := task.phase, Sleeping):  # it ends a wait
            awake = replace(phase, wake_at=min(phase.wake_at, event.at))
            state = _with_attempt(state, task, replace(task.attempt, phase=awake))
    return replace(
        _with_direction(state, event.text),
        unheard=(*state.unheard, event.text),
        notes=(*state.notes, f"The person has just told you: {event.text}"),
    )


@_change.register
def _(event: ev.GoalsAdded, state: AgentState) -> AgentState:
    goals = (*state.goals, *state.unheard)
    directions = tuple(text for text in state.directions if text not in state.unheard)
    return replace(state, goals=goals, directions=directions, unheard=(), notes=())


def _task_of(state: AgentState, task_id: str) -> tuple[Task, Attempt]:
    task = state.tasks[task_id]
    return task, task.attempt or _NEW


def _in_conversation(state: AgentState) -> list[Task]:
    return [task for task in state.tasks.in_progress() if isinstance(task.kind, ForModel)]


def _with_direction(state: AgentState, text: str) -> AgentState:
    """A system prompt that has been sent stays as it is, so that the prompt cache still hits."""
    prompted = {message.task_id for message in state.transcript}
    for task in _in_conversation(state):
        if task.id in prompted and task.conversation.directions is None:
            fixed = replace(task.conversation, directions=len(state.directions))
            state = _with_conversation(state, task, fixed)
    return replace(state, directions=(*state.directions, text))


def _with_tasks(state: AgentState, *tasks: Task) -> AgentState:
    return replace(state, tasks=reduce(Tasks.with_task, tasks, state.tasks))


def _with_attempt(state: AgentState, task: Task, attempt: Attempt) -> AgentState:
    return _with_tasks(state, replace(task, attempt=attempt))


def _with_phase(state: AgentState, event: ev.TaskEvent, phase: Phase) -> AgentState:
    task, attempt = _task_of(state, event.task_id)
    return _with_attempt(state, task, replace(attempt, phase=phase))


def _with_conversation(state: AgentState, task: Task, conversation: Conversation) -> AgentState:
    return _with_attempt(state, task, replace(task.attempt or _NEW, conversation=conversation))


def _with_history(state: AgentState, history: FileHistory) -> AgentState:
    return replace(state, history=history)


def _with_unknown(task: Task, what: str) -> Task:
    unknown = dict.fromkeys((*task.outcome_unknown, one_line(what, 300)))
    return replace(task, outcome_unknown=tuple(unknown)[-RECENT:])


def _without_findings(state: AgentState, withdrawn: dict[str, Finding | None]) -> AgentState:
    findings = state.findings | withdrawn
    return replace(state, findings={key: finding for key, finding in findings.items() if finding})


def _with_incident(state: AgentState, event: ev.Event, text: str) -> AgentState:
    incident = Incident(at=event.at, text=one_line(text, 300))
    return replace(state, incidents=(*state.incidents, incident)[-RECENT:])


def _with_message(state: AgentState, message: Message) -> AgentState:
    return replace(state, transcript=(*state.transcript, message))


def _still_open(cycle: Cycle) -> Cycle:
    return replace(cycle, next_at=None) if cycle.next_at else cycle
