"""These views give an agent as data: its overview, its health, and all that is stored of it."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any

from agent.common.errors import UsageError
from agent.common.fs import Disk
from agent.common.output import last_lines
from agent.common.settings import Settings
from agent.common.times import format_duration
from agent.jobs.runner import is_queued, is_running
from agent.state import queries
from agent.state.apply import replay
from agent.state.attempt import Background, Job, handle_of
from agent.state.conclusion import answer_of, answering_task, warnings_of
from agent.state.limits import limits
from agent.state.model import AgentState
from agent.state.readiness import readiness
from agent.store import catalog
from agent.store.catalog import Summary
from agent.store.checkpoint import Loaded, audit, load
from agent.store.inbox import Inbox
from agent.store.journal import events_in_order
from agent.store.layout import AgentPaths
from agent.store.lease import live_holder
from agent.store.mirror_files import has_gone_on

MOST_COMMANDS = 20
MOST_LINES = 10
_READY = ("queued", "answered", "told", "skipped")


@dataclass(frozen=True)
class Health:
    id: str
    status: str
    faults: tuple[str, ...]


def overview(paths: AgentPaths, loaded: Loaded) -> dict[str, Any]:
    """Say what an agent did, cost and needs, from its state alone, however long its history."""
    state = with_unread_messages(paths, loaded.state)
    connection, usage = state.connection, state.usage
    running = [job for job in queries.live_jobs(state) if is_running(paths.folder, job)]
    queued = [job for job in running if is_queued(paths.folder, job)]
    answering = answering_task(state)
    output = state.recovery.output if queries.is_finished(state) else None
    names = {job.name for job in running}
    return {
        **asdict(catalog.summary_of(paths, loaded)),
        "created_at": state.identity.created_at,
        "workspace": state.options.workspace,
        "branch": state.options.branch and state.options.branch.shown,
        "provider": connection and connection.provider,
        "model": connection and connection.model,
        "goals": list(state.goals),
        "goals_planned": state.goals_planned,
        "needs_model": queries.needs_a_model(state) or bool(queries.due_for_repair(state)),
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
        "requests": [request.shown for request in queries.unanswered(state)],
        "commands": [job.command for job in running],
        "commands_queued": len(queued),
        "job_ids": [job.native_id for job in running if job.native_id],
        "job_ids_queued": [job.native_id for job in queued if job.native_id],
        "command_output": command_output(paths.folder, state),
        "background": [_background(state, b) for b in state.background if b.job.name in names],
        "mirror": state.options.mirror,
        "temporal": state.options.temporal,
        "has_workers": (has_workers := catalog.is_served(paths, state)),
        "left_to_workers": has_workers and catalog.next_run_of(paths, loaded).is_planned,
        "undoing": bool(state.history.undoing),
        "warnings": warnings_of(state),
        "answer": answer_of(state),
        "output": json.loads(output or "null"),
        "evidence": [one.model_dump() for one in answering.evidence] if answering else [],
        "answers": [one.model_dump() for one in state.answers],
        "revisions": [one.model_dump() for one in state.revisions],
        "notifications": [one.model_dump() for one in state.notifications],
    }


def command_output(folder: Path, state: AgentState) -> list[dict[str, Any]]:
    """Return the last lines of the first commands that have any: a sweep may have thousands."""
    outputs = (
        {
            "task_id": task.id,
            "job": handle_of(job),
            "command": job.command,
            "background": job.background,
            "last_lines": lines,
        }
        for task in state.tasks.in_progress()
        for job in queries.live_jobs(state, task)
        if (lines := last_lines(folder, job.name, MOST_LINES)) and is_running(folder, job)
    )
    return list(islice(outputs, MOST_COMMANDS))


def examine(dir: Path, now: datetime, settings: Settings) -> list[Health]:
    """Check every stored byte of each agent, and that none has crashed or stalled here."""

    def faults(summary: Summary) -> Iterator[str]:
        try:
            if (loaded := load(paths := AgentPaths(dir, summary.id))) is None:
                return
            audit(paths, loaded, most_segments=None)
        except (UsageError, OSError) as error:
            yield str(error)
            return
        yield from _damage_in(paths, loaded)
        fault = _not_running(paths, summary, loaded, now, settings.stayer_stall_seconds)
        if fault and not has_gone_on(settings, loaded.state):
            yield fault

    return [Health(one.id, one.status, tuple(faults(one))) for one in catalog.summaries(dir)]


def exported(paths: AgentPaths, loaded: Loaded | None) -> dict[str, Any]:
    """Dump an agent. `files` names what is left out: commands' output, images, file history."""
    texts = [path for path in paths.folder.glob("outputs/*") if path.suffix in (".txt", ".json")]
    events = events_in_order(paths.journal, loaded.end) if loaded else ()
    others = {path for path in paths.folder.rglob("*") if path.is_file()} - set(texts)
    return {
        "id": paths.id,
        "state": loaded and loaded.state.model_dump(mode="json"),
        "events": [event.model_dump(mode="json") for event in events],
        "outputs": {path.name: path.read_text(errors="replace") for path in sorted(texts)},
        "files": [
            str(path) for path in sorted(others) if not (loaded and path.parent == paths.journal)
        ],
    }


def with_unread_messages(paths: AgentPaths, state: AgentState) -> AgentState:
    return replay(state, Inbox(paths, Disk()).unread(state))


def _background(state: AgentState, one: Background) -> dict[str, Any]:
    task = state.tasks.get(one.task_id)
    is_awaited = task and queries.awaited_job(state, task) == one.job
    return {
        "task_id": one.task_id,
        "job": handle_of(one.job),
        "command": one.job.command,
        "awaited_until": task.wake_at if task and is_awaited else None,
    }


def _damage_in(paths: AgentPaths, loaded: Loaded) -> Iterator[str]:
    from agent.workspace.history import stored_history  # which --show should not wait for

    yield from loaded.problems.faults
    try:
        if not live_holder(paths):
            catalog.check_no_undo_is_open(loaded.state)
        if loaded.state.history.head and paths.file_history.is_dir():  # a mirror may not have it
            stored_history(paths, loaded.state).verify()
    except UsageError as error:
        yield str(error)
    for path, message in Inbox(paths, Disk()).waiting():
        if message is None and path.exists():
            yield f"The message inbox/{path.name} is unreadable."


def _not_running(
    paths: AgentPaths, summary: Summary, loaded: Loaded, now: datetime, limit: float
) -> str | None:
    """Say why an agent that should be running is not, or return None."""
    state = loaded.state
    if summary.reason == "backoff":
        return f"Workers cannot run it. {summary.detail}"
    if summary.status == "crashed":
        return f"It crashed. {summary.detail}"
    if summary.reason in _READY and catalog.is_served(paths, state):
        waited = (now - (catalog.next_run_of(paths, loaded).at or now)).total_seconds()
        text = f"No worker has taken it, and it has been ready for {format_duration(waited)}."
        if state.options.moves_between_machines:
            text += " A worker that cannot open it says why in its own output."
        return text if waited >= limit else None
    failing = (now - (state.quirks.failing_since or now)).total_seconds()
    if failing >= limit and summary.reason == "provider" and catalog.is_served(paths, state):
        return f"Its provider has been failing for {format_duration(failing)}."
    is_temporary = state.stop and state.stop.exit_code == 75
    if not (summary.status in ("running", "sleeping") or is_temporary):
        return None
    holder = live_holder(paths)
    if holder and holder.is_suspended and not holder.is_fresh:
        return f"It has stalled: {holder} is suspended."
    ready = readiness(state, now)
    heartbeats = (_last_heartbeat(paths, job) for job in ready.jobs)
    idle = (now - max(filter(None, (summary.updated_at, ready.until, *heartbeats)))).total_seconds()
    in_a_queue = holder and any(job.native_id for job in ready.jobs)
    if idle < limit or ready.requests or in_a_queue:
        return None
    due = "recorded nothing for" if holder else "been due, with nothing to resume it, for"
    return f"It has stalled: it has {due} {format_duration(idle)}."


def _last_heartbeat(paths: AgentPaths, job: Job) -> datetime | None:
    """Return when the command's supervisor last touched its folder, as it does while it runs."""
    try:
        return datetime.fromtimestamp((paths.folder / "jobs" / job.name).stat().st_mtime, UTC)
    except FileNotFoundError:
        return None
