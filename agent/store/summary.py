"""An agent's row in `--list`, and the file that caches it while the agent is stopped."""

import os
import zlib
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from agent.fs import read_quickly
from agent.state.base import FORMAT_VERSION, Frozen
from agent.state.model import AgentState
from agent.state.next_run import NextRun, next_run
from agent.state.queries import is_planning, unanswered, wake_at
from agent.state.readiness import readiness
from agent.store.backoff import Backoff
from agent.store.layout import Home
from agent.store.records import Position, add_sum, is_sound
from agent.store.recovery import Loaded

FILE_NAME = "summary.json"  # in the journal's folder


@dataclass(frozen=True)
class Summary:
    id: str
    goal: str
    status: str
    reason: str | None
    detail: str
    wake_at: datetime | None
    tasks_done: int
    tasks_total: int
    updated_at: datetime
    user: str | None = None  # None if it is beyond repair, or in a mirror of format 1
    tasks_stale: int = 0  # as the last run found them


def summarise(loaded: Loaded, state: AgentState, *, running: bool) -> Summary:
    """`state` is the loaded one after its unread inbox messages.

    The summary of an agent that is not running is cached, so it must not depend on the time.
    """
    due, at = wake_at(loaded.state), loaded.state.updated_at
    status, reason, detail = ("running", None, "") if running else _how_it_stopped(loaded, state)
    if running and due:
        ready = readiness(loaded.state, datetime.now(UTC))
        status = "running" if ready.can_go_on or ready.jobs else "sleeping"
    done, total, goal = state.tasks.count_done, len(state.tasks), state.goals[-1]
    user, stale = state.identity.user, sum(bool(task.stale) for task in state.tasks.values())
    how = (status, reason, detail)
    return Summary(state.identity.id, goal, *how, due, done, total, at, user, stale)


def _how_it_stopped(loaded: Loaded, state: AgentState) -> tuple[str, str | None, str]:
    stop = loaded.state.stop
    if loaded.problems.unrecorded:
        return "damaged", "journal", " ".join(loaded.problems.faults)
    if stop is None:
        return "crashed", "killed", "The process ended without a word."
    if stop.status == "completed" and loaded.state.tasks.count_done < len(loaded.state.tasks):
        return "paused", "edited", "A hand edit left tasks to do."
    if stop.reason in ("done", "unverified") and is_planning(state):
        return "paused", "told", "It has a further goal, and is ready to go on."
    if stop.reason == "task" and state.revisions_made > loaded.state.revisions_made:
        return "paused", "skipped", "A task has been skipped, and it is ready to go on."
    if stop.reason in ("approval", "question"):
        if not (waiting := unanswered(state)):
            return "paused", "answered", "It has been answered, and is ready to go on."
        reason = "question" if waiting[0].kind == "question" else "approval"
        return "paused", reason, waiting[0].question
    return stop.status, stop.reason, stop.detail


def with_backoff(summary: Summary, backoff: Backoff) -> Summary:
    if not backoff.cause or summary.reason is None:
        return summary
    status, until = ("crashed", None) if backoff.has_given_up else ("paused", backoff.until)
    return replace(summary, status=status, reason="backoff", detail=backoff.detail, wake_at=until)


@dataclass(frozen=True, kw_only=True, slots=True)
class CachedSummary(Frozen):
    format_version: int = FORMAT_VERSION
    summary: Summary
    next_run: NextRun
    checkpoint_number: int
    checkpoint_crc: int
    end: Position
    sum: str = ""  # of the file itself


def write_cache(home: Home, loaded: Loaded, checkpoint: bytes) -> None:
    """It is not synced and may fail: a reader that finds no valid cache loads the agent."""
    cached = CachedSummary(
        summary=summarise(loaded, loaded.state, running=False),
        next_run=next_run(loaded.state),
        checkpoint_number=loaded.checkpoint_number,
        checkpoint_crc=zlib.crc32(checkpoint),
        end=loaded.end,
    )
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    with (
        suppress(OSError),
        os.fdopen(os.open(home.journal / FILE_NAME, flags, 0o600), "wb") as file,
    ):
        file.write(add_sum(cached.model_dump_json(exclude={"sum"}).encode()))


def read_cache(home: Home) -> CachedSummary | None:
    """None unless it is intact, and describes the checkpoint file as that is now."""
    base = f"{home.dir}/{home.id}"
    with suppress(OSError, ValueError):
        if is_sound(line := read_quickly(f"{base}/journal/{FILE_NAME}")):
            cached = CachedSummary.model_validate_json(line)
            found = (FORMAT_VERSION, home.id, zlib.crc32(read_quickly(f"{base}.json")))
            if found == (cached.format_version, cached.summary.id, cached.checkpoint_crc):
                return cached
    return None
