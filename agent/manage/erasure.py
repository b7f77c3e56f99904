"""Delete all of a user's agents, here and in mirrors. What is cut off can be run again."""

import gzip
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from agent.errors import Pause, UsageError
from agent.manage import deletion
from agent.memory.forgetting import Gone
from agent.mirror.bucket import Bucket, must_reach
from agent.mirror.manifest import Manifest, Remote
from agent.settings import Settings
from agent.state.events import RunStarted
from agent.store import catalog
from agent.store.git import stop_ignoring
from agent.store.history import events_in_order
from agent.store.layout import Home, is_id
from agent.store.recovery import Loaded, load

_IN_A_MIRROR = ("files", "inbox", "blobs", "manifests")  # the last two say whose it is


def agents_of(dir: Path, user: str) -> Iterator[tuple[Home, Loaded | None]]:
    """Yield the user's agents. One that is beyond repair counts if its files name the user."""
    for summary in catalog.summaries(dir, user):
        home = Home(dir, summary.id)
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
        found = [deletion.delete(home, seconds, dry_run=True) for home, _ in agents]  # none runs
        copies = [copy for url in self._mirrors(agents) for copy in self._copies_in(url, agents)]
        if not dry_run:
            for remote in copies:  # first, while the local agents still name their mirrors
                _delete(remote)
            found = [deletion.delete(home, seconds, dry_run=False) for home, _ in agents]
            for draft in self.dir.glob(".fork-*"):
                if _names(self.user, draft.rglob("*.json*")):
                    shutil.rmtree(draft)
        gone = [
            Gone(one.state.updated_at if one else None, "agent", home.id) for home, one in agents
        ]
        gone += (Gone(None, "mirror", f"{one.bucket.url}/{one.id}") for one in copies)
        return gone, [path for removed in found for path in (*removed.kept, *removed.set_aside)]

    def _mirrors(self, agents: list[tuple[Home, Loaded | None]]) -> list[str]:
        """Return each mirror that any of the agents has ever had."""
        if self.mirror == "off":
            return []
        urls = {self.mirror}
        for home, loaded in agents:
            events = events_in_order(home.journal, loaded.end) if loaded else ()
            urls |= {event.options.mirror for event in events if isinstance(event, RunStarted)}
        return sorted(filter(None, urls))

    def _copies_in(self, url: str, agents: list[tuple[Home, Loaded | None]]) -> Iterator[Remote]:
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
            stop_ignoring(Home(folder.parent, remote.id))


def _names(user: str, paths: Iterable[Path]) -> bool:
    return any(_user_in(path.read_bytes()) == user for path in paths if path.is_file())


def _user_in(data: bytes) -> str | None:
    with suppress(gzip.BadGzipFile, EOFError, zlib.error):
        data = gzip.decompress(data)
    return catalog.user_in(data)
