"""A task's attempts, from start to check and end."""

from dataclasses import replace

from agent.state import events as ev
from agent.state.apply.shared import (
    IDLE,
    change,
    still_open,
    task_of,
    with_attempt,
    with_phase,
    with_repairs_due,
    with_tasks,
)
from agent.state.attempt import Attempt, ConversationState, Sleeping
from agent.state.model import AgentState, Message
from agent.state.sandbox_policy import confines_the_model
from agent.state.task import Task
from agent.state.tasks import Tasks

PAST_MESSAGES, PAST_SIZE = 60, 100_000  # what the transcript keeps of tasks that have ended


@change.register
def _(event: ev.WaitStarted, state: AgentState) -> AgentState:
    sleep = Sleeping(wake_at=event.wake_at, seconds=event.seconds, job=event.job)
    return with_phase(state, event, sleep)


@change.register
def _(event: ev.TaskStarted, state: AgentState) -> AgentState:
    task, attempt = task_of(state, event.task_id)
    tasks = state.tasks
    sandboxed = confines_the_model(state.options, task.definition) or attempt.sandboxed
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
        cycle=still_open(state.cycle),
    )


@change.register
def _(event: ev.TaskRetried, state: AgentState) -> AgentState:
    task = state.tasks[event.task_id]
    used = task.retries_used + 1
    return _ended(state, replace(task, status="pending", result=event.result, retries_used=used))


@change.register
def _(event: ev.TaskFinished, state: AgentState) -> AgentState:
    task = state.tasks[event.task_id]
    passed = (*task.attempt.checks_passed, task.definition.run) if task.attempt else ()
    if event.status == "completed" and state.options.check and state.options.check in passed:
        state = replace(state, goal_checked=state.options.check)
    if event.status == "skipped" and task.is_sweep:
        waiting = (one for one in state.tasks.members_of(task.id) if one.status == "pending")
        state = with_tasks(state, *(replace(one, status="skipped") for one in waiting))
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


@change.register
def _(event: ev.EndingProposed, state: AgentState) -> AgentState:
    task, attempt = task_of(state, event.task_id)
    return with_attempt(state, task, replace(attempt, phase=IDLE, ending=event.ending, crashes=0))


@change.register
def _(event: ev.Checked, state: AgentState) -> AgentState:
    task, attempt = task_of(state, event.task_id)
    if event.passed:
        attempt = replace(attempt, checks_passed=(*attempt.checks_passed, event.command))
    else:
        failed = attempt.checks_failed + 1
        attempt = replace(attempt, checks_passed=(), checks_failed=failed, ending=None)
    return with_attempt(state, task, replace(attempt, phase=IDLE, crashes=0))
