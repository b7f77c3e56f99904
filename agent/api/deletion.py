"""What may be deleted: never an agent that is running, or whose command is."""

import gzip
import os
import shutil
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from agent.common.errors import Pause, UsageError
from agent.common.fs import Disk
from agent.common.settings import Settings
from agent.jobs.runner import is_running
from agent.jobs.sandbox import remove_temporary_files
from agent.memory.store import Gone
from agent.state.events import RunStarted
from agent.state.queries import live_jobs
from agent.store import catalog, ownership
from agent.store.bucket import Bucket, must_reach
from agent.store.catalog import load_if_readable, summaries
from agent.store.checkpoint import Loaded, load
from agent.store.history import events_in_order
from agent.store.inbox import Inbox
from agent.store.layout import AgentPaths, is_id
from agent.store.lease import live_holder
from agent.store.mirror_files import Manifest, Remote
from agent.store.ownership import is_folder, stop_ignoring

_IN_A_MIRROR = ("files", "inbox", "blobs", "manifests")  # the last two say whose it is


@dataclass(frozen=True)
class Removed:
    id: str
    bytes: int
    kept: tuple[Path, ...] = ()  # among its files or named like them, and not made by Stayer
    set_aside: tuple[Path, ...] = ()  # by undos, where they are now; each may be the only copy


def delete_agent(
    home: AgentPaths,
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
    kept = tuple(ownership.left_alone(home, latest))
    removed = Removed(home.id, ownership.size_of(home, latest), kept, _set_aside(home.undone))
    if dry_run:
        return removed
    places = (home.dir / f"{home.id}.undone{f'-{n}' if n > 1 else ''}" for n in count(1))
    place = next(one for one in places if not os.path.lexists(one))

    def check_and_keep() -> None:
        check()
        if not set(discard).issuperset(_set_aside(home.undone)):
            Disk().move(home.undone, place)

    ownership.delete_files(home, latest, Disk(), lease_seconds, check_and_keep)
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
                home = AgentPaths(dir, agent.id)
                gone = delete_agent(
                    home, lease_seconds, dry_run=dry_run, completed=True, discard=discard
                )
                removed.append(gone)
    return removed


def _set_aside(folder: Path) -> tuple[Path, ...]:
    return tuple(sorted(path for path in folder.rglob("*") if not is_folder(path)))


# MERGED: Delete all of a user's agents, here and in mirrors. What is cut off can be run again.


def agents_of(dir: Path, user: str) -> Iterator[tuple[AgentPaths, Loaded | None]]:
    """Yield the user's agents. One that is beyond repair counts if its files name the user."""
    for summary in catalog.summaries(dir, user):
        home = AgentPaths(dir, summary.id)
        if summary.user == user:
            yield home, load(home)
        elif _names(
            user, [home.checkpoint, *map(home.backup, home.backups()), *home.journal.glob("*")]
        ):
            yield home, None


@dataclass(frozen=True)
class Erasure:
    dir: Path
    user: str
    settings: Settings
    mirror: str | None  # to look in too, or `off` for none at all

    def run(self, *, dry_run: bool) -> tuple[list[Gone], list[Path]]:
        """Returns what went, and the files that stay: not Stayer's, or set aside by an undo."""
        agents, seconds = list(agents_of(self.dir, self.user)), self.settings.stayer_lease_seconds
        found = [delete_agent(home, seconds, dry_run=True) for home, _ in agents]  # none runs
        copies = [copy for url in self._mirrors(agents) for copy in self._copies_in(url, agents)]
        if not dry_run:
            for remote in copies:  # first, while the local agents still name their mirrors
                _delete(remote)
            found = [delete_agent(home, seconds, dry_run=False) for home, _ in agents]
            for draft in self.dir.glob(".fork-*"):
                if _names(self.user, draft.rglob("*.json*")):
                    shutil.rmtree(draft)
        gone = [
            Gone(one.state.updated_at if one else None, "agent", home.id) for home, one in agents
        ]
        gone += (Gone(None, "mirror", f"{one.bucket.url}/{one.id}") for one in copies)
        return gone, [path for removed in found for path in (*removed.kept, *removed.set_aside)]

    def _mirrors(self, agents: list[tuple[AgentPaths, Loaded | None]]) -> list[str]:
        """Return each mirror that any of the agents has ever had."""
        if self.mirror == "off":
            return []
        urls = {self.mirror}
        for home, loaded in agents:
            events = events_in_order(home.journal, loaded.end) if loaded else ()
            urls |= {event.options.mirror for event in events if isinstance(event, RunStarted)}
        return sorted(filter(None, urls))

    def _copies_in(
        self, url: str, agents: list[tuple[AgentPaths, Loaded | None]]
    ) -> Iterator[Remote]:
        bucket, local = Bucket(url, self.settings.variables), {home.id for home, _ in agents}
        try:
            with must_reach(url):
                for remote in (Remote(bucket, name) for name in bucket.folders() if is_id(name)):
                    manifest = remote.latest().manifest
                    if self._is_the_users(remote, manifest) if manifest else remote.id in local:
                        if manifest and manifest.is_held:
                            owner = manifest.owner
                            raise Pause("held", f"Agent {remote.id} is being run by {owner}.")
                        yield remote
        except UsageError as error:
            raise UsageError(f'{error} To erase only what is here, pass mirror="off".') from None

    def _is_the_users(self, remote: Remote, manifest: Manifest) -> bool:
        """A manifest of format 1 does not name its user. The blobs do."""
        if manifest.summary.user:
            return manifest.summary.user == self.user
        blobs = (remote.bucket.get(remote.blob_key(name)) for name in sorted(manifest.blobs))
        return any(_user_in(data) == self.user for data in blobs if data)


def _delete(remote: Remote) -> None:
    bucket = remote.bucket
    with must_reach(bucket.url):
        for prefix in (f"{remote.id}/{part}" for part in _IN_A_MIRROR):
            bucket.delete(f"{prefix}/{key}" for key in sorted(bucket.keys(prefix)))
    if (folder := Path(bucket.url, remote.id)).is_absolute():  # also what an upload left half done
        for path in filter(Path.is_dir, (folder / part for part in _IN_A_MIRROR)):
            shutil.rmtree(path)
        with suppress(OSError):
            folder.rmdir()
        with suppress(OSError):
            stop_ignoring(AgentPaths(folder.parent, remote.id))


def _names(user: str, paths: Iterable[Path]) -> bool:
    return any(_user_in(path.read_bytes()) == user for path in paths if path.is_file())


def _user_in(data: bytes) -> str | None:
    with suppress(gzip.BadGzipFile, EOFError, zlib.error):
        data = gzip.decompress(data)
    return catalog.user_in(data)
