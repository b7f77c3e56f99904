"""The one way in which state changes: a pure function of the state and an event."""

import zlib
from collections.abc import Iterable
from dataclasses import replace
from functools import reduce, singledispatch
from typing import Any

from agent.state import events as ev
from agent.state import revision
from agent.state.clean import as_text, one_line, shorten
from agent.state.model import AgentState, Cycle, Finding, Incident, Message, Task, Work
from agent.state.options import Quirks
from agent.state.outline import members_of
from agent.state.queries import in_progress, is_finished, last_result, open_calls

PAST_MESSAGES, PAST_SIZE = 60, 100_000  # what the transcript keeps of tasks that have ended
RECENT_CALLS = 12
RECENT = 20  # incidents, notes and mail ids


def apply(state: AgentState, event: ev.Event) -> AgentState:
    if state.unheard and not state.has_unheard:
        state = replace(state, unheard=())
    state = _change(event, state)
    if isinstance(event, ev.InboxEvent) and event.mail_id:
        state = replace(state, mail_read=(*state.mail_read, event.mail_id)[-RECENT:])
    return replace(state, updated_at=event.at)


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
    same_schedule = event.options.every == state.options.every
    return replace(
        state,
        stop=None,
        cycle=state.cycle if same_schedule else replace(state.cycle, next_at=None),
        options=event.options,
        connection=connection,
        quirks=state.quirks if same_model else Quirks(),
        instructions=event.instructions,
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
        _with_tasks(state, *event.tasks),
        goals_planned=state.goals_planned + 1,
        goal_checked=None,
        transcript=tuple(message for message in state.transcript if message.task_id is not None),
    )


@_change.register
def _(event: ev.PlanRead, state: AgentState) -> AgentState:
    tasks = revision.following(state, event.tasks)
    at_work = {task.id for task in tasks.values() if task.work}
    follows_plan = state.plan_source is not None and state.goals[0] == state.plan_source.goal
    return replace(
        state,
        goals=(event.source.goal, *state.goals[1:]) if follows_plan else state.goals,
        goals_planned=max(state.goals_planned, 1),
        goal_checked=None,
        plan_source=event.source,
        tasks=tasks,
        requests=tuple(r for r in state.requests if r.kind == "unrecorded" or r.task_id in at_work),
    )


@_change.register
def _(event: ev.Swept, state: AgentState) -> AgentState:
    sweep = replace(state.tasks[event.task_id], read=event.read)
    tasks = revision.listed(state, sweep, event.items)
    return replace(_without_findings(state, event.withdrawn), tasks=tasks)


@_change.register
def _(event: ev.Released, state: AgentState) -> AgentState:
    return _with_work(state, event.task_id, sweep="released")


@_change.register
def _(event: ev.StaleFound, state: AgentState) -> AgentState:
    changed = (task for task in state.tasks.values() if task.stale != event.causes.get(task.id))
    return _with_tasks(state, *(replace(task, stale=event.causes.get(task.id)) for task in changed))


@_change.register
def _(event: ev.Redone, state: AgentState) -> AgentState:
    tasks, void = revision.redone(state, event.reset, event.dropped), {*event.reset, *event.dropped}
    sweeps = {tasks[name].parent for name in event.reset if name in tasks} - {None}
    return replace(
        _without_findings(state, event.withdrawn),
        tasks=tasks,
        transcript=tuple(message for message in state.transcript if message.task_id not in void),
        requests=tuple(r for r in state.requests if r.task_id not in void | sweeps),
        cycle=replace(state.cycle, next_at=None),
        goal_checked=None,
    )


@_change.register
def _(event: ev.TaskAdded, state: AgentState) -> AgentState:
    return replace(_with_tasks(state, event.task), goal_checked=None)


@_change.register
def _(event: ev.TasksReopened, state: AgentState) -> AgentState:
    tasks = (revision.reopened(state.tasks[name]) for name in event.task_ids)
    return replace(_with_tasks(state, *tasks), cycle=replace(state.cycle, next_at=None))


@_change.register
def _(event: ev.CycleEnded, state: AgentState) -> AgentState:
    if event.fault:
        state = _with_incident(state, event, f"Cycle {state.cycle.number}: {event.fault}")
    return replace(state, cycle=replace(state.cycle, next_at=event.next_at))


@_change.register
def _(event: ev.CycleStarted, state: AgentState) -> AgentState:
    """A plan file's tasks run again, and a goal is planned anew. Nothing else of a cycle stays."""
    planned = (t for t in state.tasks.values() if t.source == "plan" and t.revised != "removed")
    cycle = Cycle(
        number=state.cycle.number + 1,
        began_at=event.at,
        failed_before=0 if is_finished(state) else state.cycle.failed_before + 1,
        last_result=shorten(last_result(state) or "", 2000),
    )
    return replace(
        state,
        cycle=cycle,
        tasks={task.id: revision.anew(task) for task in planned if not task.parent},
        goals_planned=int(state.plan_source is not None),
        goal_checked=None,
        transcript=(),
    )


@_change.register
def _(event: ev.Spent, state: AgentState) -> AgentState:
    return replace(state, usage=state.usage + event.usage)


@_change.register
def _(event: ev.WaitStarted, state: AgentState) -> AgentState:
    return _with_work(state, event.task_id, wake_at=event.wake_at, waited=event.seconds)


@_change.register
def _(event: ev.TaskStarted, state: AgentState) -> AgentState:
    task = state.tasks[event.task_id]
    turn, attempts = state.tasks_started + 1, task.attempts + 1
    work = Work(crashes=_work(state, task.id).crashes)  # a stale command starts over if cut off
    if event.dropped:
        note = "The tasks that your earlier attempt added were removed, and never ran."
        work = replace(work, notes=(f"{note} Add again those that are still needed.",))
        state = replace(
            state, tasks={k: t for k, t in state.tasks.items() if k not in event.dropped}
        )
    started = replace(
        task,
        status="in_progress",
        attempts=attempts,
        turn=turn,
        read=event.read,
        stale=None,
        work=work,
    )
    others = tuple(message for message in state.transcript if message.task_id != task.id)
    return replace(
        _with_tasks(state, started),
        transcript=others,
        tasks_started=turn,
        cycle=replace(state.cycle, next_at=None),
    )


@_change.register
def _(event: ev.TaskRetried, state: AgentState) -> AgentState:
    task = state.tasks[event.task_id]
    used = task.retries_used + 1
    return _ended(state, replace(task, status="pending", result=event.result, retries_used=used))


@_change.register
def _(event: ev.TaskFinished, state: AgentState) -> AgentState:
    task = state.tasks[event.task_id]
    passed = (*task.work.checks_passed, task.run) if task.work else ()
    if event.status == "completed" and state.options.check in passed:
        state = replace(state, goal_checked=state.options.check)
    if event.status == "skipped" and task.foreach is not None:
        waiting = (one for one in members_of(state, task.id) if one.status == "pending")
        state = _with_tasks(state, *(replace(one, status="skipped") for one in waiting))
    if event.status != "failed":
        task = replace(task, outcome_unknown=())
    return _ended(state, replace(task, status=event.status, result=event.result))


def _ended(state: AgentState, task: Task) -> AgentState:
    state = _with_tasks(state, replace(task, work=None))
    kept: list[Message] = []
    count = size = 0
    for message in reversed(state.transcript):
        owner = state.tasks.get(message.task_id or "")
        if message.task_id is not None and (owner is None or owner.status != "in_progress"):
            count, size = count + 1, size + message.size
            if count > PAST_MESSAGES or size > PAST_SIZE:
                continue
        kept.append(message)
    requests = tuple(request for request in state.requests if request.task_id != task.id)
    return replace(state, transcript=tuple(reversed(kept)), requests=requests)


@_change.register
def _(event: ev.EndingProposed, state: AgentState) -> AgentState:
    return _with_work(state, event.task_id, ending=event.ending, job=None, crashes=0)


@_change.register
def _(event: ev.Checked, state: AgentState) -> AgentState:
    work = _work(state, event.task_id)
    if event.passed:
        work = replace(work, checks_passed=(*work.checks_passed, event.command))
    else:
        work = replace(work, checks_passed=(), checks_failed=work.checks_failed + 1, ending=None)
    return _with_tasks(
        state, replace(state.tasks[event.task_id], work=replace(work, job=None, crashes=0))
    )


@_change.register
def _(event: ev.Prompted, state: AgentState) -> AgentState:
    return _with_message(state, Message(task_id=event.task_id, role="user", content=event.text))


@_change.register
def _(event: ev.Noted, state: AgentState) -> AgentState:
    return replace(state, notes=(*state.notes, event.text)[-RECENT:])


@_change.register
def _(event: ev.NotesDelivered, state: AgentState) -> AgentState:
    for task in in_progress(state) if state.notes else ():  # the others get theirs in turn
        if task.work and task.run is None and task.foreach is None:
            notes, unheard = (*task.work.notes, *state.notes), task.work.unheard or state.unheard
            state = _with_work(state, task.id, notes=notes[-RECENT:], unheard=bool(unheard))
    state = _with_work(state, event.task_id, notes=(), unheard=False)
    message = Message(task_id=event.task_id, role="user", content=event.text)
    return replace(_with_message(state, message), notes=(), unheard=(), briefed_at=event.at)


@_change.register
def _(event: ev.Replied, state: AgentState) -> AgentState:
    message = event.message
    if message.task_id is not None:
        work = _work(state, message.task_id)
        state = _with_work(
            state,
            message.task_id,
            idle_replies=0 if message.calls else work.idle_replies + 1,
            call_failed=False,
            seconds=work.seconds + event.seconds,
        )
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
    transcript = (*others, opening, *own[event.dropped :])
    state = _with_work(state, event.task_id, summary=event.summary)
    return replace(state, transcript=transcript, usage=state.usage + event.usage)


@_change.register
def _(event: ev.CallStarted, state: AgentState) -> AgentState:
    return _with_work(state, event.task_id, call="started")


@_change.register
def _(event: ev.CallAbandoned, state: AgentState) -> AgentState:
    return _with_work(state, event.task_id, call="abandoned")


@_change.register
def _(event: ev.CutOff, state: AgentState) -> AgentState:
    work = _work(state, event.task_id)
    call = "new" if work.call == "new" else "again"
    crashes = work.crashes + event.crashed
    state = _with_incident(state, event, f"{event.what} was cut off in task {event.task_id}.")
    task = state.tasks[event.task_id]
    if task.run and task.foreach is None and not event.repeating:
        state = _with_unknown(state, event.task_id, event.what)
    return _with_work(state, event.task_id, call=call, job=None, crashes=crashes)


@_change.register
def _(event: ev.CallFinished, state: AgentState) -> AgentState:
    work = _work(state, event.task_id)
    asked = [c.arguments for c in open_calls(state, event.task_id) if c.id == event.call_id]
    fingerprint = zlib.crc32(f"{event.name}{asked}{'' if work.wake_at else event.content}".encode())
    repeated = fingerprint in work.recent_calls
    # Polling is honest if it waits. A string of waits too short to matter is a loop all the same.
    if work.wake_at and work.waited:
        repeated = (fingerprint,) == work.recent_calls[-1:] and work.waited < 1
    state = _with_work(
        state,
        event.task_id,
        call="new",
        job=None,
        crashes=0,
        call_failed=work.call_failed or event.outcome != "ok",
        ending=None if event.outcome != "ok" and work.is_completing else work.ending,
        recent_calls=(*work.recent_calls, fingerprint)[-RECENT_CALLS:],
        wake_at=None,
        repeats=work.repeats + 1 if repeated else 0,
        seconds=work.seconds + event.seconds,
    )
    if event.outcome == "unknown":
        text = f"{event.name} was cut off in task {event.task_id}: outcome unknown."
        state = _with_incident(state, event, text)
        state = _with_unknown(state, event.task_id, f"{event.name}({''.join(map(as_text, asked))})")
    result = Message(
        task_id=event.task_id, role="tool", content=event.content, call_id=event.call_id
    )
    requests = tuple(request for request in state.requests if request.call_id != event.call_id)
    return replace(state, transcript=(*state.transcript, result), requests=requests)


@_change.register
def _(event: ev.JobStarted, state: AgentState) -> AgentState:
    return replace(
        _with_work(state, event.task_id, job=event.job),
        jobs_made=state.jobs_made + 1,
        commands_run=state.commands_run + (not event.is_check),
    )


@_change.register
def _(event: ev.JobClaimed, state: AgentState) -> AgentState:
    job = _work(state, event.task_id).job
    return _with_work(
        state, event.task_id, job=job and replace(job, claimed=True, native_id=event.native_id)
    )


@_change.register
def _(event: ev.FindingStored, state: AgentState) -> AgentState:
    findings = dict(state.findings)
    findings.pop(event.key, None)  # the newest comes last
    findings[event.key] = Finding(value=event.value, task_id=event.task_id, at=event.at)
    return replace(state, findings=findings)


@_change.register
def _(event: ev.ApprovalAsked, state: AgentState) -> AgentState:
    return replace(
        state, requests=(*state.requests, event.request), requests_made=event.request.number
    )


@_change.register
def _(event: ev.Answered, state: AgentState) -> AgentState:
    for place, request in enumerate(state.requests):
        shown = (request.number, request.question) == (event.number, event.question)
        if shown and request.approved is None:
            requests = list(state.requests)
            requests[place] = replace(request, approved=event.approved, reason=event.reason)
            scopes = [request.scope] if event.always and request.scope else []
            allowed = (*state.always_allowed, *scopes)
            for other, one in enumerate(requests):
                if one.batch and one.scope in scopes and one.approved is None:
                    requests[other] = replace(one, approved=True)
            if request.kind == "question" and event.reason:  # no summary may lose it
                answer = f"To “{shorten(request.question, 200)}”: {event.reason}"
                state = replace(state, directions=(*state.directions, answer))
            elif event.approved and event.reason:
                note = f"The person approved, and said: {event.reason}"
                state = replace(state, notes=(*state.notes, note))
            return replace(state, requests=tuple(requests), always_allowed=allowed)
    return state


@_change.register
def _(event: ev.AnswerUsed, state: AgentState) -> AgentState:
    for request in state.requests:
        if request.number == event.number and request.kind == "rerun" and request.task_id:
            state = _with_work(state, request.task_id, crashes=0)
            if request.call_id is None and (task := state.tasks[request.task_id]).run:
                state = _with_tasks(state, replace(task, outcome_unknown=()))
    return replace(state, requests=tuple(r for r in state.requests if r.number != event.number))


@_change.register
def _(event: ev.Told, state: AgentState) -> AgentState:
    if is_finished(state) and not state.options.every:
        return replace(state, goals=(*state.goals, event.text))
    for task in state.tasks.values():
        if task.work and task.work.wake_at:  # it should not sleep on the news
            state = _with_work(state, task.id, wake_at=min(task.work.wake_at, event.at))
    note = f"The person has just told you: {event.text}"
    return replace(
        state,
        directions=(*state.directions, event.text),
        unheard=(*state.unheard, event.text),
        notes=(*state.notes, note),
    )


@_change.register
def _(event: ev.GoalsAdded, state: AgentState) -> AgentState:
    directions = tuple(text for text in state.directions if text not in state.unheard)
    return replace(
        state, goals=(*state.goals, *state.unheard), directions=directions, unheard=(), notes=()
    )


def _work(state: AgentState, task_id: str) -> Work:
    return state.tasks[task_id].work or Work()


def _with_work(state: AgentState, task_id: str, **changes: Any) -> AgentState:
    return _with_tasks(
        state, replace(state.tasks[task_id], work=replace(_work(state, task_id), **changes))
    )


def _with_tasks(state: AgentState, *tasks: Task) -> AgentState:
    return replace(state, tasks=state.tasks | {task.id: task for task in tasks})


def _with_unknown(state: AgentState, task_id: str, what: str) -> AgentState:
    task = state.tasks[task_id]
    unknown = dict.fromkeys((*task.outcome_unknown, one_line(what, 300)))
    return _with_tasks(state, replace(task, outcome_unknown=tuple(unknown)[-RECENT:]))


def _without_findings(state: AgentState, withdrawn: dict[str, Finding | None]) -> AgentState:
    findings = state.findings | withdrawn
    return replace(state, findings={key: finding for key, finding in findings.items() if finding})


def _with_incident(state: AgentState, event: ev.Event, text: str) -> AgentState:
    incident = Incident(at=event.at, text=one_line(text, 300))
    return replace(state, incidents=(*state.incidents, incident)[-RECENT:])


def _with_message(state: AgentState, message: Message) -> AgentState:
    return replace(state, transcript=(*state.transcript, message))
