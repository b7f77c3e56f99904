"""Commands, in the foreground and the background."""

from dataclasses import replace

from agent.state import events as ev
from agent.state.apply.shared import (
    RECENT,
    change,
    with_incident,
    with_phase,
    with_unknown,
    with_warnings,
)
from agent.state.attempt import InJob
from agent.state.background import Background
from agent.state.clean import one_line
from agent.state.model import AgentState


@change.register
def _(event: ev.JobStarted, state: AgentState) -> AgentState:
    return replace(
        with_phase(state, event, InJob(job=event.job)),
        jobs_made=state.jobs_made + 1,
        commands_run=state.commands_run + (not event.is_check),
        model_acted_at=state.model_acted_at or (event.at if event.job.by_model else None),
    )


@change.register
def _(event: ev.CodeUnchanged, state: AgentState) -> AgentState:
    return replace(state, model_acted_at=None)


@change.register
def _(event: ev.JobClaimed, state: AgentState) -> AgentState:
    if job := state.tasks[event.task_id].job:
        claimed = replace(job, claimed=True, native_id=event.native_id)
        return with_phase(state, event, InJob(job=claimed))
    return state


@change.register
def _(event: ev.BackgroundStarted, state: AgentState) -> AgentState:
    started = Background(job=event.job, task_id=event.task_id, turn=state.tasks[event.task_id].turn)
    ended = [one for one in state.background if one.ended and one.task_id == event.task_id]
    kept = (one for one in state.background if one not in ended[:-RECENT])
    return replace(state, background=(*kept, started))


@change.register
def _(event: ev.BackgroundRead, state: AgentState) -> AgentState:
    background = (
        replace(one, read=event.offset, ended=event.ended) if one.job.name == event.name else one
        for one in state.background
    )
    if event.outcome_unknown:
        [command] = (one.job.command for one in state.background if one.job.name == event.name)
        what = f"`{one_line(command, 80)}`"
        task = with_unknown(state.tasks[event.task_id], what)
        text = f"{what} was cut off in task {task.id}: outcome unknown."
        state = replace(with_incident(state, event, text), tasks=state.tasks.with_task(task))
    return replace(state, background=tuple(background))


@change.register
def _(event: ev.BackgroundClosed, state: AgentState) -> AgentState:
    background = tuple(one for one in state.background if one.job.name not in event.names)
    if event.note:
        state = with_warnings(with_incident(state, event, event.note), event.note)
        state = replace(state, notes=(*state.notes, event.note))
    return replace(state, background=background)
