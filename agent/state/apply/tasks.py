"""Apply the events that change a task's attempt, conversation and commands."""

import zlib
from collections.abc import Iterable
from dataclasses import replace
from functools import reduce, singledispatch

from agent.common.text import as_text, one_line
from agent.state import events as ev
from agent.state import queries
from agent.state.attempt import (
    Attempt,
    Background,
    ConversationState,
    Idle,
    InJob,
    InTool,
    Listed,
    Sleeping,
)
from agent.state.model import AgentState, Incident, Message
from agent.state.task import Task, Tasks

_PhaseChange = (
    ev.CallStarted
    | ev.CallAbandoned
    | ev.JobStarted
    | ev.JobClaimed
    | ev.WaitStarted
    | ev.CheckVoided
)
RECENT = 20  # incidents, notifications, cut-off calls and the ids of inbox messages
MOST_WARNINGS = 100
RECENT_CALLS = 12
PAST_MESSAGES = 60  # that the transcript keeps of tasks that have ended
PAST_SIZE = 100_000  # of those messages
_IDLE = Idle()
_NEW = Attempt()


@singledispatch
def change(event: ev.Event, state: AgentState) -> AgentState:
    return state  # such as CheckpointAsked, which is in the journal as history alone


def in_conversation(state: AgentState) -> list[Task]:
    return [task for task in state.tasks.in_progress() if task.kind == "model"]


def with_tasks(state: AgentState, *tasks: Task) -> AgentState:
    return replace(state, tasks=reduce(Tasks.with_task, tasks, state.tasks))


def with_attempt(state: AgentState, task: Task, attempt: Attempt) -> AgentState:
    return with_tasks(state, replace(task, attempt=attempt))


def with_conversation(state: AgentState, task: Task, conversation: ConversationState) -> AgentState:
    return with_attempt(state, task, replace(task.attempt or _NEW, conversation=conversation))


def with_repairs_due(state: AgentState, tasks: Iterable[Task]) -> AgentState:
    if not (due := [task.id for task in tasks if task.can_be_repaired]):
        return state
    to_repair = tuple(dict.fromkeys((*state.recovery.to_repair, *due)))
    return replace(state, recovery=replace(state.recovery, to_repair=to_repair))


def with_warnings(state: AgentState, *new: str) -> AgentState:
    if not new:
        return state
    warnings = tuple(dict.fromkeys((*state.recovery.warnings, *new)))[-MOST_WARNINGS:]
    return replace(state, recovery=replace(state.recovery, warnings=warnings))


def with_incident(state: AgentState, event: ev.Event, text: str) -> AgentState:
    incident = Incident(at=event.at, text=one_line(text, 300))
    return replace(state, incidents=(*state.incidents, incident)[-RECENT:])


@change.register
def _on_task_started(event: ev.TaskStarted, state: AgentState) -> AgentState:
    task, attempt = _task_of(state, event.task_id)
    tasks = state.tasks
    sandboxed = queries.confines_the_model(state.options, task.definition) or attempt.sandboxed
    attempt = Attempt(crashes=attempt.crashes, sandboxed=sandboxed)  # a stale command starts over
    if event.dropped:
        note = "The tasks that your earlier attempt added were removed, and never ran."
        notes = (f"{note} Add again those that are still needed.",)
        attempt = replace(attempt, conversation=ConversationState(notes=notes))
        tasks = tasks.without(event.dropped)
    recovery = state.recovery
    if not (recovery.unreviewed or task.definition.role or task.definition.source == "person"):
        recovery = replace(recovery, unreviewed=True)
    is_a_check = task.definition.run and task.definition.run == state.options.check
    if (recovery.output or recovery.output_asked) and not is_a_check:
        recovery = replace(recovery, output=None, output_asked=task.definition.role == "output")
    started = replace(
        task,
        status="in_progress",
        attempts=task.attempts + 1,
        turn=state.tasks_started + 1,
        read=event.read,
        stale=None,
        failed_a_check=False,
        needs_rerun_approval=False,
        attempt=attempt,
    )
    return replace(
        state,
        tasks=tasks.with_task(started),
        transcript=tuple(one for one in state.transcript if one.task_id != event.task_id),
        tasks_started=started.turn,
        recovery=recovery,
        cycle=state.cycle.reopened(),
    )


@change.register
def _on_phase_change(event: _PhaseChange, state: AgentState) -> AgentState:
    task, attempt = _task_of(state, event.task_id)
    phase = attempt.phase
    match event:
        case ev.CallStarted():
            phase = InTool()
            if event.may_write and not (state.model_acted_at or event.name in queries.INSPECTING):
                state = replace(state, model_acted_at=event.at)
        case ev.CallAbandoned(began=True):
            phase = InTool(abandoned=True)
        case ev.CallAbandoned() | ev.CheckVoided():
            phase = _IDLE
        case ev.JobStarted(job=job):
            phase = InJob(job=job)
            state = replace(
                state,
                jobs_made=state.jobs_made + 1,
                commands_run=state.commands_run + (not event.is_check),
                model_acted_at=state.model_acted_at or (event.at if job.by_model else None),
            )
        case ev.JobClaimed():
            if not task.job:
                return state
            phase = InJob(job=replace(task.job, claimed=True, native_id=event.native_id))
        case ev.WaitStarted():
            phase = Sleeping(wake_at=event.wake_at, seconds=event.seconds, job=event.job)
    return with_attempt(state, task, replace(attempt, phase=phase))


@change.register
def _on_released(event: ev.Released, state: AgentState) -> AgentState:
    task, attempt = _task_of(state, event.task_id)
    sandboxed = queries.confines_the_model(state.options, task.definition)
    attempt = replace(attempt, phase=Listed(released=True), sandboxed=sandboxed)
    return with_attempt(state, task, attempt)


@change.register
def _on_task_retried(event: ev.TaskRetried, state: AgentState) -> AgentState:
    task = state.tasks[event.task_id]
    used = task.retries_used + 1
    return _ended(state, replace(task, status="pending", result=event.result, retries_used=used))


@change.register
def _on_task_finished(event: ev.TaskFinished, state: AgentState) -> AgentState:
    task = state.tasks[event.task_id]
    state = _charged_to_its_caller(state, task)
    if event.status == "completed" and _has_checked_the_goal(state, task):
        state = replace(state, goal_checked=state.options.check)
    if task.is_sweep and (event.status == "skipped" or task.is_delegate):  # a denied one too
        waiting = (one for one in state.tasks.members_of(task.id) if one.status == "pending")
        state = with_tasks(state, *(replace(one, status="skipped") for one in waiting))
    if state.options.branch and task.attempt and not (task.parent or task.is_delegate):
        state = replace(state, to_commit=(*state.to_commit, task.id))
    unknown = task.outcome_unknown if event.status == "failed" else ()
    if event.status == "completed" and task.attempt and (ending := task.attempt.ending):
        task = replace(task, evidence=ending.evidence, unchecked=ending.unchecked)
        if ending.output:
            state = replace(state, recovery=replace(state.recovery, output=ending.output))
    if event.status == "failed" and task.attempt and task.attempt.checks_failed:
        task = replace(task, failed_a_check=True)
    task = replace(task, status=event.status, result=event.result, outcome_unknown=unknown)
    if event.denied:  # its check may have been, after its work was done
        task = replace(task, denied=True, ask_before=task.called)
    return with_repairs_due(_ended(state, task), [task])


@change.register
def _on_committed(event: ev.Committed, state: AgentState) -> AgentState:
    state = replace(state, to_commit=state.to_commit[len(event.task_ids) :])
    return with_warnings(state, *event.warnings)


@change.register
def _on_ending_proposed(event: ev.EndingProposed, state: AgentState) -> AgentState:
    task, attempt = _task_of(state, event.task_id)
    if event.seconds:
        attempt = replace(attempt, conversation=ConversationState(seconds=event.seconds))
    return with_attempt(state, task, replace(attempt, phase=_IDLE, ending=event.ending, crashes=0))


@change.register
def _on_checked(event: ev.Checked, state: AgentState) -> AgentState:
    task, attempt = _task_of(state, event.task_id)
    if event.passed:
        attempt = replace(attempt, checks_passed=(*attempt.checks_passed, event.command))
    else:
        failed = attempt.checks_failed + 1
        attempt = replace(attempt, checks_passed=(), checks_failed=failed, ending=None)
    return with_attempt(state, task, replace(attempt, phase=_IDLE, crashes=0))


@change.register
def _on_looked(event: ev.Looked, state: AgentState) -> AgentState:
    result = Message(task_id=None, role="tool", content=event.content, call_id=event.call_id)
    return _with_message(state, result)


@change.register
def _on_prompted(event: ev.Prompted, state: AgentState) -> AgentState:
    if event.filtered and (task := state.tasks.get(event.task_id)):
        count = task.conversation.filtered_replies + 1
        state = with_conversation(state, task, replace(task.conversation, filtered_replies=count))
    return _with_message(state, Message(task_id=event.task_id, role="user", content=event.text))


@change.register
def _on_noted(event: ev.Noted, state: AgentState) -> AgentState:
    return replace(state, notes=(*state.notes, event.text))


@change.register
def _on_notes_delivered(event: ev.NotesDelivered, state: AgentState) -> AgentState:
    for task in in_conversation(state) if state.notes else ():  # the others get theirs in turn
        own = task.conversation
        notes, unheard = (*own.notes, *state.notes), own.unheard or bool(state.unheard)
        state = with_conversation(state, task, replace(own, notes=notes, unheard=unheard))
    task = state.tasks[event.task_id]
    state = with_conversation(state, task, replace(task.conversation, notes=(), unheard=False))
    message = Message(task_id=event.task_id, role="user", content=event.text)
    return replace(_with_message(state, message), notes=(), unheard=(), briefed_at=event.at)


@change.register
def _on_replied(event: ev.Replied, state: AgentState) -> AgentState:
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
def _on_spent(event: ev.Spent, state: AgentState) -> AgentState:
    return replace(state, usage=state.usage + event.usage)


@change.register
def _on_compacted(event: ev.Compacted, state: AgentState) -> AgentState:
    own = queries.messages_of(state, event.task_id)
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
def _on_masked(event: ev.Masked, state: AgentState) -> AgentState:
    def masked(message: Message) -> Message:
        if event.reasoning and message.native and message.task_id == event.task_id:
            return replace(message, native=None)
        text = event.results.get(message.call_id or "")
        return message if text is None else replace(message, content=text, images=())

    return replace(state, transcript=tuple(map(masked, state.transcript)))


@change.register
def _on_cut_off(event: ev.CutOff, state: AgentState) -> AgentState:
    task, attempt = _task_of(state, event.task_id)
    if task.kind == "command" and not event.repeating:
        task = _with_unknown(task, event.what)
    phase, crashes = Idle(repeating=isinstance(task.phase, InTool)), attempt.crashes + event.crashed
    state = with_incident(state, event, f"{event.what} was cut off in task {task.id}.")
    return with_attempt(state, task, replace(attempt, phase=phase, crashes=crashes))


@change.register
def _on_call_finished(event: ev.CallFinished, state: AgentState) -> AgentState:
    task, attempt = _task_of(state, event.task_id)
    own, failed = attempt.conversation, event.outcome != "ok"
    asked = [c.arguments for c in queries.open_calls(state, task.id) if c.id == event.call_id]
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
    if has_acted and event.name not in (*queries.INSPECTING, *queries.WRITING, *task.called):
        task = replace(task, called=(*task.called, event.name))
    ending = None if failed and attempt.is_completing else attempt.ending
    attempt = replace(attempt, phase=_IDLE, crashes=0, ending=ending, conversation=conversation)
    if event.outcome == "unknown":
        text = f"{event.name} was cut off in task {task.id}: outcome unknown."
        state = with_incident(state, event, text)
        task = _with_unknown(task, f"{event.name}({''.join(map(as_text, asked))})")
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


@change.register
def _on_code_unchanged(event: ev.CodeUnchanged, state: AgentState) -> AgentState:
    return replace(state, model_acted_at=None)


@change.register
def _on_background_started(event: ev.BackgroundStarted, state: AgentState) -> AgentState:
    started = Background(job=event.job, task_id=event.task_id, turn=state.tasks[event.task_id].turn)
    ended = [one for one in state.background if one.ended and one.task_id == event.task_id]
    kept = (one for one in state.background if one not in ended[:-RECENT])
    return replace(state, background=(*kept, started))


@change.register
def _on_background_read(event: ev.BackgroundRead, state: AgentState) -> AgentState:
    background = (
        replace(one, read=event.offset, ended=event.ended) if one.job.name == event.name else one
        for one in state.background
    )
    if event.outcome_unknown:
        [command] = (one.job.command for one in state.background if one.job.name == event.name)
        what = f"`{one_line(command, 80)}`"
        task = _with_unknown(state.tasks[event.task_id], what)
        text = f"{what} was cut off in task {task.id}: outcome unknown."
        state = replace(with_incident(state, event, text), tasks=state.tasks.with_task(task))
    return replace(state, background=tuple(background))


@change.register
def _on_background_closed(event: ev.BackgroundClosed, state: AgentState) -> AgentState:
    background = tuple(one for one in state.background if one.job.name not in event.names)
    if event.note:
        state = with_warnings(with_incident(state, event, event.note), event.note)
        state = replace(state, notes=(*state.notes, event.note))
    return replace(state, background=background)


def _has_checked_the_goal(state: AgentState, task: Task) -> bool:
    """Return whether --check has passed in this task, with no other work beside it."""
    options, defined = state.options, task.definition
    passed = (*task.attempt.checks_passed, defined.run) if task.attempt else ()
    if not options.check or options.check not in passed:
        return False
    if options.check not in (defined.run, defined.check) or queries.is_check_task(options, defined):
        return True  # it began after all other work had ended
    return options.parallel == 1 or len(state.tasks) == 1


def _charged_to_its_caller(state: AgentState, task: Task) -> AgentState:
    """Count a delegate's calls, unknown outcomes and time as those of the task that waits."""
    whole = state.tasks.whole(task)
    caller = state.tasks.get(whole.definition.added_by) if whole.is_delegate else None
    if not (caller and caller.attempt):
        return state
    caller = reduce(_with_unknown, task.outcome_unknown, caller)
    caller = replace(caller, called=tuple(dict.fromkeys((*caller.called, *task.called))))
    seconds = caller.conversation.seconds + task.conversation.seconds
    return with_conversation(state, caller, replace(caller.conversation, seconds=seconds))


def _ended(state: AgentState, task: Task) -> AgentState:
    if task.skip_reason and not task.done:  # it failed because its check was ended
        task = replace(task, status="skipped", result=task.skip_reason)
    tasks = state.tasks.with_task(replace(task, attempt=None, skip_reason=None))
    transcript = state.transcript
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


def _with_message(state: AgentState, message: Message) -> AgentState:
    return replace(state, transcript=(*state.transcript, message))


def _with_unknown(task: Task, what: str) -> Task:
    unknown = dict.fromkeys((*task.outcome_unknown, one_line(what, 300)))
    return replace(task, outcome_unknown=tuple(unknown)[-RECENT:])


def _task_of(state: AgentState, task_id: str) -> tuple[Task, Attempt]:
    task = state.tasks[task_id]
    return task, task.attempt or _NEW
