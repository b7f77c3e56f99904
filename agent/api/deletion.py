"""Delete an agent or all of a user's, but never one that is running or whose command is."""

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
from agent.store.checkpoint import Loaded, load
from agent.store.inbox import Inbox
from agent.store.journal import events_in_order
from agent.store.layout import AgentPaths, is_id
from agent.store.lease import live_holder
from agent.store.mirror_files import Manifest, Remote
from agent.workspace.authors import check_not_a_copy
from agent.workspace.worktree import Worktree

_IN_A_MIRROR = ("files", "inbox", "blobs", "manifests")  # the last two say whose it is


@dataclass(frozen=True)
class Removed:
    id: str
    bytes: int
    kept: tuple[Path, ...] = ()  # among its files or named like them, and not made by Stayer
    set_aside: tuple[Path, ...] = ()  # by undos, or uncommitted in its worktree; the only copies
    branch: str | None = None  # it stays, and its worktree goes


def delete_agent(
    paths: AgentPaths,
    settings: Settings,
    *,
    dry_run: bool,
    completed: bool = False,
    discard: Collection[Path] = (),
) -> Removed:
    """Delete an agent. What its undos set aside is moved beside it, unless `discard` has it all."""

    def check() -> int:
        """Raise Pause if the agent must stay, or return the number of its newest checkpoint."""
        loaded = catalog.load_if_readable(paths)  # one that is beyond repair can still be deleted
        stop = loaded and loaded.state.stop
        jobs = live_jobs(loaded.state) if loaded else []
        if any(is_running(paths.folder, job) for job in jobs):
            raise Pause(
                "held", f"A command of {paths.id} is running. End it with --stop {paths.id}."
            )
        if completed and (not stop or stop.status != "completed" or Inbox(paths, Disk()).waiting()):
            raise Pause("held", f"Agent {paths.id} has more to do.")
        return loaded.checkpoint_number if loaded else 0

    if holder := live_holder(paths):
        raise Pause(
            "held", f"Agent {paths.id} is being run by {holder}. --stop {paths.id} ends it."
        )
    latest = check()
    kept = tuple(ownership.left_alone(paths, latest))
    worktree = _own_worktree(paths)
    set_aside = (*_set_aside(paths.undone), *(worktree.uncommitted() if worktree else ()))
    branch = worktree.branch.name if worktree else None
    removed = Removed(paths.id, ownership.size_of(paths, latest), kept, set_aside, branch)
    if dry_run:
        return removed
    places = (paths.dir / f"{paths.id}.undone{f'-{n}' if n > 1 else ''}" for n in count(1))
    place = next(one for one in places if not os.path.lexists(one))

    def check_and_keep() -> None:
        check()
        if worktree:
            for path in set(worktree.uncommitted()).difference(discard):
                copy = paths.undone / "worktree" / path.relative_to(worktree.branch.worktree)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(path, copy)
            worktree.remove()
        if not set(discard).issuperset(_set_aside(paths.undone)):
            Disk().move(paths.undone, place)

    ownership.delete_files(paths, latest, Disk(), settings.stayer_lease_seconds, check_and_keep)
    remove_temporary_files(paths.folder)
    return replace(removed, set_aside=_set_aside(place))


def agents_of(dir: Path, user: str) -> Iterator[tuple[AgentPaths, Loaded | None]]:
    """Yield the user's agents. One that is beyond repair counts if its files name the user."""
    for summary in catalog.summaries(dir, user):
        paths = AgentPaths(dir, summary.id)
        if summary.user == user:
            yield paths, load(paths)
        elif _names(user, _records_of(paths)):
            yield paths, None


def erase_agents(
    dir: Path, user: str, settings: Settings, mirror: str | None, *, dry_run: bool
) -> tuple[list[Gone], list[Path]]:
    """Delete a user's agents, here and in mirrors. If this is cut off, it can be run again.

    It looks in `mirror` too, or with `off` in none. Returns what went, and the files that stay
    because they are not Stayer's or an undo has set them aside.
    """
    agents = dict(agents_of(dir, user))
    found = [delete_agent(paths, settings, dry_run=True) for paths in agents]  # so none is running
    urls = [] if mirror == "off" else sorted(filter(None, {mirror, *_mirrors_of(agents)}))
    buckets = (Bucket(url, settings.variables) for url in urls)
    local = {paths.id for paths in agents}
    copies = [copy for bucket in buckets for copy in _copies_in(bucket, user, local)]
    if not dry_run:
        for remote in copies:  # first, while the local agents still name their mirrors
            _delete(remote)
        found = [delete_agent(paths, settings, dry_run=False) for paths in agents]
        for draft in dir.glob(".fork-*"):
            if _names(user, draft.rglob("*.json*")):
                shutil.rmtree(draft)
    gone = [Gone(one.state.updated_at if one else None, "agent", a.id) for a, one in agents.items()]
    gone += (Gone(None, "mirror", f"{one.bucket.url}/{one.id}") for one in copies)
    return gone, [path for removed in found for path in (*removed.kept, *removed.set_aside)]


def _own_worktree(paths: AgentPaths) -> Worktree | None:
    """Return the agent's worktree, unless these records are a copy and the original needs it."""
    with suppress(UsageError):
        if (state := catalog.readable_state(paths)) and state.options.branch:
            check_not_a_copy(paths.dir, state)
            return Worktree(state.options.branch)
    return None


def _set_aside(folder: Path) -> tuple[Path, ...]:
    return tuple(sorted(path for path in folder.rglob("*") if not ownership.is_folder(path)))


def _mirrors_of(agents: dict[AgentPaths, Loaded | None]) -> Iterator[str | None]:
    """Yield each mirror that any of the agents has ever had."""
    for paths, loaded in agents.items():
        events = events_in_order(paths.journal, loaded.end) if loaded else ()
        yield from (event.options.mirror for event in events if isinstance(event, RunStarted))


def _copies_in(bucket: Bucket, user: str, local_ids: set[str]) -> Iterator[Remote]:
    try:
        with must_reach(bucket.url):
            for remote in (Remote(bucket, name) for name in bucket.folders() if is_id(name)):
                manifest = remote.latest().manifest
                if _belongs_to(user, remote, manifest) if manifest else remote.id in local_ids:
                    if manifest and manifest.is_held:
                        raise Pause("held", f"Agent {remote.id} is being run by {manifest.owner}.")
                    yield remote
    except UsageError as error:
        raise UsageError(f'{error} To erase only what is here, pass mirror="off".') from None


def _belongs_to(user: str, remote: Remote, manifest: Manifest) -> bool:
    """Return whether a mirrored agent is the user's. In format 1, only its blobs say so."""
    if manifest.summary.user:
        return manifest.summary.user == user
    blobs = (remote.bucket.get(remote.blob_key(name)) for name in sorted(manifest.blobs))
    return any(_user_in(data) == user for data in blobs if data)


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
            ownership.stop_ignoring(AgentPaths(folder.parent, remote.id))


def _records_of(paths: AgentPaths) -> list[Path]:
    return [paths.checkpoint, *map(paths.backup, paths.backups()), *paths.journal.glob("*")]


def _names(user: str, paths: Iterable[Path]) -> bool:
    return any(_user_in(path.read_bytes()) == user for path in paths if path.is_file())


def _user_in(data: bytes) -> str | None:
    with suppress(gzip.BadGzipFile, EOFError, zlib.error):
        data = gzip.decompress(data)
    return catalog.user_in(data)
