"""Check every stored byte of every agent in a folder, and that none has crashed or stalled."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from agent.errors import UsageError
from agent.file_history.history import stored_history
from agent.fs import Disk
from agent.mirror.listing import has_gone_on
from agent.settings import Settings
from agent.state.attempt import Job
from agent.state.durations import format_duration
from agent.state.model import AgentState
from agent.state.readiness import readiness
from agent.store.catalog import Summary, check_no_undo_is_open, is_served, next_run_of, summaries
from agent.store.inbox import Inbox
from agent.store.layout import Home
from agent.store.lease import live_holder
from agent.store.recovery import Loaded, audit, load

_READY = ("queued", "answered", "told", "skipped")


@dataclass(frozen=True)
class Health:
    id: str
    status: str
    faults: tuple[str, ...]


def examine(dir: Path, now: datetime, settings: Settings) -> list[Health]:
    """Check each agent. Of one that has gone on elsewhere, only the stored bytes are checked."""

    def faults(summary: Summary) -> list[str]:
        try:
            if (loaded := load(home := Home(dir, summary.id))) is None:
                return []
            audit(home, loaded, most_segments=None)
        except (UsageError, OSError) as error:
            return [str(error)]
        found = [*loaded.problems.faults, *_damage_in(home, loaded.state), *_unreadable(home)]
        fault = _not_running(home, summary, loaded, now, settings.stayer_stall_seconds)
        return [*found, fault] if fault and not has_gone_on(settings, loaded.state) else found

    return [Health(one.id, one.status, tuple(faults(one))) for one in summaries(dir)]


def _damage_in(home: Home, state: AgentState) -> list[str]:
    """List the faults of the file history. A copy from a mirror may have none, which is fine."""
    try:
        if not live_holder(home):
            check_no_undo_is_open(state)
        if state.history.head and home.file_history.is_dir():
            stored_history(home, state).verify()
    except UsageError as error:
        return [str(error)]
    return []


def _unreadable(home: Home) -> list[str]:
    paths = (path for path, message in Inbox(home, Disk()).waiting() if message is None)
    return [f"The message inbox/{path.name} is unreadable." for path in paths if path.exists()]


def _not_running(
    home: Home, summary: Summary, loaded: Loaded, now: datetime, limit: float
) -> str | None:
    if summary.reason == "backoff":
        return f"Workers cannot run it. {summary.detail}"
    if summary.status == "crashed":
        return f"It crashed. {summary.detail}"
    if summary.reason in _READY and is_served(home, loaded.state):
        waited = (now - (next_run_of(home, loaded).at or now)).total_seconds()
        text = f"No worker has taken it, and it has been ready for {format_duration(waited)}."
        if loaded.state.options.moves_between_machines:
            text += " A worker that cannot open it says why in its own output."
        return text if waited >= limit else None
    failing = (now - (loaded.state.quirks.failing_since or now)).total_seconds()
    if failing >= limit and summary.reason == "provider" and is_served(home, loaded.state):
        return f"Its provider has been failing for {format_duration(failing)}."
    stall = _stall(home, summary, loaded.state, now, limit)
    return stall and f"It has stalled: {stall}."


def _stall(
    home: Home, summary: Summary, state: AgentState, now: datetime, limit: float
) -> str | None:
    is_temporary = state.stop and state.stop.exit_code == 75
    if not (summary.status in ("running", "sleeping") or is_temporary):
        return None
    holder = live_holder(home)
    if holder and holder.is_suspended and not holder.is_fresh:
        return f"{holder} is suspended"
    ready = readiness(state, now)
    heartbeats = (_last_heartbeat(home, job) for job in ready.jobs)
    idle = (now - max(filter(None, (summary.updated_at, ready.until, *heartbeats)))).total_seconds()
    in_a_queue = holder and any(job.native_id for job in ready.jobs)
    if idle < limit or ready.requests or in_a_queue:
        return None
    due = "recorded nothing for" if holder else "been due, with nothing to resume it, for"
    return f"it has {due} {format_duration(idle)}"


def _last_heartbeat(home: Home, job: Job) -> datetime | None:
    """A supervisor touches its folder for as long as the command runs."""
    try:
        return datetime.fromtimestamp((home.folder / "jobs" / job.name).stat().st_mtime, UTC)
    except FileNotFoundError:
        return None
