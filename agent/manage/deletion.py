"""What may be deleted: never an agent that is running, or whose command is."""

import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from agent.errors import Pause
from agent.fs import Disk
from agent.jobs.runner import is_running
from agent.jobs.sandbox import remove_temporary_files
from agent.state.queries import live_jobs
from agent.store import removal
from agent.store.catalog import load_if_readable, summaries
from agent.store.inbox import Inbox
from agent.store.layout import Home
from agent.store.lease import live_holder
from agent.store.ownership import is_folder


@dataclass(frozen=True)
class Removed:
    id: str
    bytes: int
    kept: tuple[Path, ...] = ()  # among its files or named like them, and not made by Stayer
    set_aside: tuple[Path, ...] = ()  # by undos, where they are now; each may be the only copy


def delete(
    home: Home,
    lease_seconds: float,
    *,
    dry_run: bool,
    completed: bool = False,
    discard: Collection[Path] = (),
) -> Removed:
    """Delete an agent. What its undos set aside is moved beside it, unless `discard` has it all."""

    def check() -> int:
        """Raise Pause if the agent must stay, or return the number of its newest checkpoint."""
        loaded = load_if_readable(home)  # one that is beyond repair can still be deleted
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
    removed = Removed(home.id, removal.size_of(home, latest), kept, _set_aside(home.undone))
    if dry_run:
        return removed
    places = (home.dir / f"{home.id}.undone{f'-{n}' if n > 1 else ''}" for n in count(1))
    place = next(one for one in places if not os.path.lexists(one))

    def check_and_keep() -> None:
        check()
        if not set(discard).issuperset(_set_aside(home.undone)):
            Disk().move(home.undone, place)

    removal.delete(home, latest, Disk(), lease_seconds, check_and_keep)
    remove_temporary_files(home.folder)
    return replace(removed, set_aside=_set_aside(place))


def prune(
    dir: Path,
    lease_seconds: float,
    *,
    dry_run: bool,
    only: set[str] | None = None,
    discard: Collection[Path] = (),
) -> list[Removed]:
    """Delete the completed agents."""
    removed = []
    for agent in summaries(dir):
        if agent.status == "completed" and (only is None or agent.id in only):
            with suppress(Pause):  # it has more to do after all
                home = Home(dir, agent.id)
                gone = delete(home, lease_seconds, dry_run=dry_run, completed=True, discard=discard)
                removed.append(gone)
    return removed


def _set_aside(folder: Path) -> tuple[Path, ...]:
    return tuple(sorted(path for path in folder.rglob("*") if not is_folder(path)))
