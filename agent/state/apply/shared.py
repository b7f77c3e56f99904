"""The function that each event registers with, and the small changes that several make."""

from collections.abc import Iterable
from dataclasses import replace
from functools import reduce, singledispatch

from agent.state import events as ev
from agent.state.attempt import Attempt, ConversationState, Idle, Phase
from agent.state.clean import one_line
from agent.state.model import AgentState, Cycle, Incident
from agent.state.task import Task
from agent.state.tasks import Tasks

RECENT = 20  # incidents, notifications, cut-off calls and the ids of inbox messages
MOST_WARNINGS = 100
IDLE, _NEW = Idle(), Attempt()


@singledispatch
def change(event: ev.Event, state: AgentState) -> AgentState:
    return state  # such as CheckpointAsked, which is in the journal as history alone


def task_of(state: AgentState, task_id: str) -> tuple[Task, Attempt]:
    task = state.tasks[task_id]
    return task, task.attempt or _NEW


def in_conversation(state: AgentState) -> list[Task]:
    return [task for task in state.tasks.in_progress() if task.kind == "model"]


def with_tasks(state: AgentState, *tasks: Task) -> AgentState:
    return replace(state, tasks=reduce(Tasks.with_task, tasks, state.tasks))


def with_attempt(state: AgentState, task: Task, attempt: Attempt) -> AgentState:
    return with_tasks(state, replace(task, attempt=attempt))


def with_phase(state: AgentState, event: ev.TaskEvent, phase: Phase) -> AgentState:
    task, attempt = task_of(state, event.task_id)
    return with_attempt(state, task, replace(attempt, phase=phase))


def with_conversation(state: AgentState, task: Task, conversation: ConversationState) -> AgentState:
    return with_attempt(state, task, replace(task.attempt or _NEW, conversation=conversation))


def with_repairs_due(state: AgentState, tasks: Iterable[Task]) -> AgentState:
    if not (due := [task.id for task in tasks if task.can_be_repaired]):
        return state
    to_repair = tuple(dict.fromkeys((*state.recovery.to_repair, *due)))
    return replace(state, recovery=replace(state.recovery, to_repair=to_repair))


def with_unknown(task: Task, what: str) -> Task:
    unknown = dict.fromkeys((*task.outcome_unknown, one_line(what, 300)))
    return replace(task, outcome_unknown=tuple(unknown)[-RECENT:])


def with_warnings(state: AgentState, *new: str) -> AgentState:
    if not new:
        return state
    warnings = tuple(dict.fromkeys((*state.recovery.warnings, *new)))[-MOST_WARNINGS:]
    return replace(state, recovery=replace(state.recovery, warnings=warnings))


def with_incident(state: AgentState, event: ev.Event, text: str) -> AgentState:
    incident = Incident(at=event.at, text=one_line(text, 300))
    return replace(state, incidents=(*state.incidents, incident)[-RECENT:])


def still_open(cycle: Cycle) -> Cycle:
    return replace(cycle, next_at=None) if cycle.next_at else cycle
