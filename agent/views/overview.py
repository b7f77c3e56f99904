"""What an agent did, cost and needs. It comes from state alone, however long the history."""

import json
from dataclasses import asdict
from typing import Any

from agent.fs import Disk
from agent.jobs.runner import is_queued, is_running
from agent.state.answer import answer_of, answering_task, warnings_of
from agent.state.apply import replay
from agent.state.background import Background, handle_of
from agent.state.limits import limits
from agent.state.model import AgentState
from agent.state.queries import (
    awaited_job,
    due_for_repair,
    is_finished,
    live_jobs,
    needs_a_model,
    unanswered,
)
from agent.store.catalog import is_served, next_run_of, summary_of
from agent.store.inbox import Inbox
from agent.store.layout import Home
from agent.store.recovery import Loaded
from agent.views.command_output import command_output


def with_unread_messages(home: Home, state: AgentState) -> AgentState:
    return replay(state, Inbox(home, Disk()).unread(state))


def overview(home: Home, loaded: Loaded) -> dict[str, Any]:
    state = with_unread_messages(home, loaded.state)
    connection, usage = state.connection, state.usage
    running = [job for job in live_jobs(state) if is_running(home.folder, job)]
    answering = answering_task(state)
    names = {job.name for job in running}
    background = [one for one in state.background if one.job.name in names]
    return {
        **asdict(summary_of(home, loaded)),
        "created_at": state.identity.created_at,
        "workspace": state.options.workspace,
        "provider": connection and connection.provider,
        "model": connection and connection.model,
        "goals": list(state.goals),
        "goals_planned": state.goals_planned,
        "needs_model": needs_a_model(state) or bool(due_for_repair(state)),
        "directions": list(state.directions),
        "cycle": state.cycle.number if state.options.every else None,
        "tasks": [task.shown for task in state.tasks.values()],
        "findings": {key: finding.model_dump() for key, finding in state.findings.items()},
        "usage": {
            **usage.model_dump(),
            "cost": usage.cost if usage.cost or (connection and connection.price) else None,
        },
        "limits": {limit.flag: limit.most for limit in limits(state)},
        "incidents": [incident.model_dump() for incident in state.incidents],
        "requests": [request.shown for request in unanswered(state)],
        "commands": [job.command for job in running],
        "commands_queued": sum(is_queued(home.folder, job) for job in running),
        "job_ids": [job.native_id for job in running if job.native_id],
        "command_output": command_output(home.folder, state),
        "background": [_background(state, one) for one in background],
        "mirror": state.options.mirror,
        "temporal": state.options.temporal,
        "has_workers": (has_workers := is_served(home, state)),
        "left_to_workers": has_workers and next_run_of(home, loaded).is_planned,
        "undoing": bool(state.history.undoing),
        "warnings": warnings_of(state),
        "answer": answer_of(state),
        "output": json.loads(state.recovery.output or "null") if is_finished(state) else None,
        "evidence": [one.model_dump() for one in answering.evidence] if answering else [],
        "answers": [one.model_dump() for one in state.answers],
        "revisions": [one.model_dump() for one in state.revisions],
        "notifications": [one.model_dump() for one in state.notifications],
    }


def _background(state: AgentState, one: Background) -> dict[str, Any]:
    task = state.tasks.get(one.task_id)
    is_awaited = task and awaited_job(state, task) == one.job
    return {
        "task_id": one.task_id,
        "job": handle_of(one.job),
        "command": one.job.command,
        "awaited_until": task.wake_at if task and is_awaited else None,
    }
