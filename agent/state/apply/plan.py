"""Apply the events that make and revise the plan and its findings."""

from dataclasses import replace

from agent.common.text import one_line
from agent.state import events as ev
from agent.state import revision
from agent.state.apply.tasks import RECENT, change, with_incident, with_tasks, with_warnings
from agent.state.attempt import Recovery
from agent.state.conclusion import result_of_the_work
from agent.state.model import AgentState, Finding, Incident
from agent.state.queries import may_have_acted
from agent.state.task import Task


@change.register
def _on_planned(event: ev.Planned, state: AgentState) -> AgentState:
    return replace(
        with_tasks(state, *map(Task, event.tasks)),
        goals_planned=state.goals_planned + 1,
        recovery=Recovery(
            tasks=len(event.tasks),
            first_turn=state.tasks_started + 1,
            earlier_answer=result_of_the_work(state),
        ),
        transcript=tuple(message for message in state.transcript if message.task_id is not None),
    )


@change.register
def _on_plan_read(event: ev.PlanRead, state: AgentState) -> AgentState:
    tasks = revision.following(state, event.tasks)
    begun = {task.id for task in tasks.values() if task.attempt}
    follows_plan = state.plan_source is not None and state.goals[0] == state.plan_source.goal
    return replace(
        state,
        goals=(event.source.goal, *state.goals[1:]) if follows_plan else state.goals,
        goals_planned=max(state.goals_planned, 1),
        plan_source=event.source,
        tasks=tasks,
        requests=tuple(r for r in state.requests if r.kind == "unrecorded" or r.task_id in begun),
    )


@change.register
def _on_swept(event: ev.Swept, state: AgentState) -> AgentState:
    sweep = replace(state.tasks[event.task_id], read=event.read)
    tasks = revision.listed(state.tasks, sweep, event.items)
    return replace(_without_findings(state, event.withdrawn), tasks=tasks)


@change.register
def _on_stale_found(event: ev.StaleFound, state: AgentState) -> AgentState:
    changed = (task for task in state.tasks.values() if task.stale != event.causes.get(task.id))
    state = with_tasks(state, *(replace(t, stale=event.causes.get(t.id)) for t in changed))
    if event.changed_inputs == state.changed_inputs:
        return state
    recovery = replace(state.recovery, accepted=())
    return replace(state, recovery=recovery, changed_inputs=event.changed_inputs)


@change.register
def _on_doubts_accepted(event: ev.DoubtsAccepted, state: AgentState) -> AgentState:
    accepted = (*state.recovery.accepted, *event.doubts)
    state = with_incident(state, event, f"Accepted: {' '.join(event.doubts)}")
    return replace(state, recovery=replace(state.recovery, accepted=accepted))


@change.register
def _on_redone(event: ev.Redone, state: AgentState) -> AgentState:
    tasks = revision.redone(state.tasks, event.reset, event.dropped)
    void = {*event.reset, *event.dropped}
    state = with_warnings(state, *event.warnings)
    recovery = replace(state.recovery, output=None, output_asked=False, accepted=())
    dropped = [task for task in map(state.tasks.get, event.dropped) if task]
    if event.by:
        tasks = revision.after_a_models_redo(state.tasks, tasks, event.reset, event.reason)
        ran = (t.definition.run or "" for t in dropped if t.definition.once and t.attempts)
        ran_once = tuple(dict.fromkeys((*recovery.ran_once, *ran)))
        recovery = replace(_repeated(recovery, event.reset[0]), ran_once=ran_once)
        state = _with_revision(state, event)
    elif event.replan:
        state = replace(state, goals_planned=int(state.plan_source is not None))
    else:  # the work will be new, so it gets its repairs and reviews again
        reviews = sum(task.definition.role == "review" for task in dropped)
        recovery = replace(
            recovery, repairs=0, reviews=max(recovery.reviews - reviews, 0), repeats={}
        )
    affected = void | {tasks[name].parent for name in event.reset if name in tasks} - {None}
    return replace(
        _without_findings(state, event.withdrawn),
        tasks=tasks,
        transcript=tuple(message for message in state.transcript if message.task_id not in void),
        requests=tuple(r for r in state.requests if r.task_id not in affected),
        cycle=state.cycle.reopened(),
        recovery=recovery,
        watched=state.watched if event.by else replace(state.watched, unseen=may_have_acted(state)),
    )


@change.register
def _on_task_added(event: ev.TaskAdded, state: AgentState) -> AgentState:
    task, recovery = Task(event.task), state.recovery
    if task.definition.role == "review":
        recovery = replace(recovery, reviews=recovery.reviews + 1, unreviewed=False)
    elif task.definition.role == "output":
        recovery = replace(recovery, output_asked=True)
    elif task.repair_of:
        left = tuple(name for name in recovery.to_repair if name != task.repair_of)
        recovery = replace(recovery, repairs=recovery.repairs + 1, to_repair=left)
    elif recovery.tasks and task.definition.source == "model":
        recovery = replace(recovery, tasks=recovery.tasks + 1)
    if task.definition.run in recovery.ran_once:
        task = replace(task, needs_rerun_approval=True)
    return replace(with_tasks(state, task), recovery=recovery)


@change.register
def _on_task_edited(event: ev.TaskEdited, state: AgentState) -> AgentState:
    has_failed = revision.has_failures(state.tasks, event.task.id)
    recovery = with_warnings(state, *event.warnings).recovery
    if "run" in event.changed:
        others = tuple(name for name in recovery.masked if name != event.task.id)
        recovery = replace(recovery, masked=(*others, event.task.id) if event.masks else others)
    return replace(
        _with_revision(state, event),
        tasks=revision.after_edit(state.tasks, event.task),
        recovery=_repeated(recovery, event.key) if has_failed else recovery,
    )


@change.register
def _on_task_skipped(event: ev.TaskSkipped, state: AgentState) -> AgentState:
    task = state.tasks.get(event.task_id)
    if not task or task.done or event.cycle not in (None, state.cycle.number):
        text = f"--skip {event.task_id} came too late: the task had ended."
        return with_incident(state, event, text)
    tasks = revision.after_skip(state.tasks, task, event.reason, event.by)
    skipped = {task.id, *(one.id for one in revision.parts_of(tasks, task))}
    requests = (r for r in state.requests if r.kind == "unrecorded" or r.task_id not in skipped)
    cycle = state.cycle.reopened() if task.status == "failed" else state.cycle
    return replace(_with_revision(state, event), tasks=tasks, requests=tuple(requests), cycle=cycle)


@change.register
def _on_tasks_reopened(event: ev.TasksReopened, state: AgentState) -> AgentState:
    tasks = map(revision.reopened, state.tasks.named(event.task_ids))
    return replace(with_tasks(state, *tasks), cycle=state.cycle.reopened())


@change.register
def _on_finding_stored(event: ev.FindingStored, state: AgentState) -> AgentState:
    findings = dict(state.findings)
    findings.pop(event.key, None)  # the newest comes last
    findings[event.key] = event.finding
    return replace(state, findings=findings)


@change.register
def _on_finding_forgotten(event: ev.FindingForgotten, state: AgentState) -> AgentState:
    return _with_revision(_without_findings(state, {event.key: None}), event)


def _without_findings(state: AgentState, withdrawn: dict[str, Finding | None]) -> AgentState:
    findings = state.findings | withdrawn
    return replace(state, findings={key: finding for key, finding in findings.items() if finding})


def _with_revision(state: AgentState, event: ev.PlanChange) -> AgentState:
    revisions = (*state.revisions, Incident(at=event.at, text=one_line(event.account, 600)))
    return replace(state, revisions=revisions[-RECENT:], revisions_made=state.revisions_made + 1)


def _repeated(recovery: Recovery, key: str) -> Recovery:
    return replace(recovery, repeats=recovery.repeats | {key: recovery.repeats.get(key, 0) + 1})
