"""Protected files and the file history."""

from dataclasses import replace

from agent.state import events as ev
from agent.state.apply.shared import (
    IDLE,
    RECENT,
    change,
    with_attempt,
    with_phase,
    with_warnings,
)
from agent.state.model import AgentState


@change.register
def _(event: ev.FilesAccepted, state: AgentState) -> AgentState:
    return replace(state, watched=event.watched)


@change.register
def _(event: ev.ProtectedChanged, state: AgentState) -> AgentState:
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
def _(event: ev.CheckVoided, state: AgentState) -> AgentState:
    return with_phase(state, event, IDLE)


@change.register
def _(event: ev.CheckScriptsChanged, state: AgentState) -> AgentState:
    watched = state.watched
    scripts, changes = watched.scripts | event.digests, (*watched.script_changes, *event.first)
    return replace(state, watched=replace(watched, scripts=scripts, script_changes=changes))


@change.register
def _(event: ev.FilesRecorded, state: AgentState) -> AgentState:
    history = replace(state.history, head=event.head, number=event.number, until=None)
    history = replace(history, active=event.active, written=event.written)
    if event.first:
        history = replace(history, unrecorded_turns=state.tasks_started)
    return replace(with_warnings(state, *event.warnings), history=history)


@change.register
def _(event: ev.WorkEnded, state: AgentState) -> AgentState:
    return replace(state, history=replace(state.history, until=event.until))


@change.register
def _(event: ev.ProcessesLeft, state: AgentState) -> AgentState:
    names = dict.fromkeys((*state.history.left_running, state.tasks[event.task_id].recorded_as))
    return replace(state, history=replace(state.history, left_running=tuple(names)[-RECENT:]))


@change.register
def _(event: ev.FileSaved, state: AgentState) -> AgentState:
    history = replace(state.history, head=event.head, number=event.number)
    return replace(state, history=replace(history, written=history.written | event.written))


@change.register
def _(event: ev.UndoStarted, state: AgentState) -> AgentState:
    return replace(state, history=replace(state.history, undoing=event.undoing))


@change.register
def _(event: ev.UndoFinished, state: AgentState) -> AgentState:
    kept = tuple(one for one in state.watched.script_changes if one.path not in event.scripts)
    state = replace(state, watched=replace(state.watched, script_changes=kept))
    return replace(state, history=replace(state.history, undoing=None))
