"""What may be deleted: never an agent that is running, or whose command is."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from agent.errors import Pause, UsageError
from agent.fs import Disk
from agent.jobs.runner import is_running
from agent.state.queries import live_jobs
from agent.store import removal
from agent.store.catalog import summaries
from agent.store.inbox import Inbox
from agent.store.layout import Home
from agent.store.lease import live_holder
from agent.store.recovery import load


@dataclass(frozen=True)
class Removed:
    id: str
    bytes: int
    kept: tuple[Path, ...] = ()  # among its files or named like them, and not made by Stayer


def delete(home: Home, lease_seconds: float, *, dry_run: bool, completed: bool = False) -> Removed:
    def check() -> int:
        """Returns the number of its newest checkpoint."""
        loaded = None
        with suppress(UsageError):  # one that is beyond repair can still be deleted
            loaded = load(home)
        stop = loaded and loaded.state.stop
        jobs = live_jobs(loaded.state) if loaded else []
        if any(is_running(home.folder, job) for job in jobs):
            raise Pause("held", f"A command of {home.id} is running. End it with --stop {home.id}.")
        if completed and (not stop or stop.status != "completed" or Inbox(home, Disk()).waiting()):
            raise Pause("held", f"Agent {home.id} has more to do.")
        return loaded.checkpoint_number if loaded else 0

    if holder := live_holder(home):
        raise Pause("held", f"Agent {home.id} is being run by {holder}. --stop {home.id} ends it.")
    latest = check()
    kept = tuple(removal.left_alone(home, latest))
    removed = Removed(home.id, removal.size_of(home, latest), kept)
    if not dry_run:
        removal.delete(home, latest, Disk(), lease_seconds, check)
    return removed


def prune(
    dir: Path, lease_seconds: float, *, dry_run: bool, only: set[str] | None = None
) -> list[Removed]:
    """Delete the completed agents."""
    removed = []
    for agent in summaries(dir):
        if agent.status == "completed" and (only is None or agent.id in only):
            with suppress(Pause):
                home = Home(dir, agent.id)
                removed.append(delete(home, lease_seconds, dry_run=dry_run, completed=True))
    return removed
