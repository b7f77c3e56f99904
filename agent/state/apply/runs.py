"""A run's start and end, its cycles, and what it spends."""

from dataclasses import replace

from agent.state import events as ev
from agent.state.answer import answer_of
from agent.state.apply.shared import RECENT, change, still_open, with_incident
from agent.state.clean import shorten
from agent.state.model import AgentState, Cycle
from agent.state.next_run import QUEUED
from agent.state.options import Quirks
from agent.state.queries import is_finished
from agent.state.recovery import CycleAnswer, Recovery
from agent.state.task import Task
from agent.state.tasks import Tasks


@change.register
def _(event: ev.StateSnapshot, state: AgentState) -> AgentState:
    return event.state


@change.register
def _(event: ev.RunStarted, state: AgentState) -> AgentState:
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
        cycle=state.cycle if same_schedule else still_open(state.cycle),
        options=event.options,
        connection=connection,
        quirks=state.quirks if same_model else Quirks(),
        instructions=event.instructions,
        context_files=event.context_files,
        tool_names=event.tool_names,
    )


@change.register
def _(event: ev.Stopped, state: AgentState) -> AgentState:
    stop = event.stop
    if stop.status not in ("completed", "sleeping") and stop != QUEUED:
        text = f"{stop.status.capitalize()} ({stop.reason}). {stop.detail}"
        state = with_incident(state, event, text)
    return replace(state, stop=stop)


@change.register
def _(event: ev.Repaired, state: AgentState) -> AgentState:
    return with_incident(state, event, event.note)


@change.register
def _(event: ev.QuirksLearnt, state: AgentState) -> AgentState:
    return replace(state, quirks=event.quirks)


@change.register
def _(event: ev.CycleEnded, state: AgentState) -> AgentState:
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
def _(event: ev.CycleStarted, state: AgentState) -> AgentState:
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
def _(event: ev.Spent, state: AgentState) -> AgentState:
    return replace(state, usage=state.usage + event.usage)
