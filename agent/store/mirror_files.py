"""Define what a mirror holds of each agent, and list and download that.

A manifest names one whole state of an agent, and is written only after all that it names.
Manifests are numbered, and each is created by a conditional write. So of two machines that go on
from the same one, only one can write the next.
"""

import gzip
import hashlib
import re
import socket
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import not_
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

import psutil
from pydantic import AwareDatetime, ValidationError

from agent.common import threads
from agent.common.errors import UsageError
from agent.common.fs import Disk, PathLike
from agent.common.settings import Settings
from agent.state.base import FORMAT_VERSION, Frozen, refuse_newer, stated_version
from agent.state.events import Answered
from agent.state.model import PACK, AgentState
from agent.state.readiness import NextRun
from agent.store import catalog
from agent.store.bucket import Bucket, UnreachableError, mirror_url, must_reach
from agent.store.catalog import Summary
from agent.store.inbox import Inbox, outlasts_a_run
from agent.store.journal import Head, HeadFile, Position, lines_newest_first, segment_path
from agent.store.layout import AgentPaths, is_id
from agent.store.ownership import own_backups

T = TypeVar("T")
SEND_SECONDS = 10
MANIFEST_TRIES = 50
_MANIFEST_NAME = re.compile(r"(\d{12})\.json")
_FILE = re.compile(rf"outputs/\w+\.\w+|jobs/[\w-]+(\.done|/output\.txt|/exit\.json)|history/{PACK}")
_MESSAGE_NAME = re.compile(r"\d+-[0-9a-f]{8}\.json")
_RECORDED = re.compile(rb'"mail_id":"([\w-]+)"')


@dataclass(frozen=True, kw_only=True, slots=True)
class Owner(Frozen):
    token: str
    host: str
    pid: int
    seconds: float  # within which it writes again
    dir: str = ""  # of its local copy

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    def works_on(self, paths: AgentPaths) -> bool:
        return not self.dir or (self.host, self.dir) == (socket.gethostname(), str(paths.dir))

    @property
    def is_dead(self) -> bool:
        is_local = self.host == socket.gethostname()
        try:
            return is_local and psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True


@dataclass(frozen=True, kw_only=True, slots=True)
class Manifest(Frozen):
    format_version: int = FORMAT_VERSION
    at: AwareDatetime  # all that was recorded by then is here
    owner: Owner | None  # None once a run has stopped, with nothing left to upload
    nonce: str
    end: Position
    summary: Summary
    checkpoint: str | None  # a blob
    segments: dict[str, tuple[str, ...]]  # each file's blobs, in order
    older: str | None = None  # the blob of a SegmentIndex, with the earlier segments
    next_run: NextRun | None = None  # formats 1 and 2 lack it

    @property
    def blobs(self) -> set[str]:
        """Return the blobs that a later manifest may replace. An index and its blobs stay."""
        parts = (blob for blobs in self.segments.values() for blob in blobs)
        return set(filter(None, (self.checkpoint, *parts)))

    @property
    def is_held(self) -> bool:
        """Return whether the manifest's owner may still be running."""
        age, owner = time.time() - self.at.timestamp(), self.owner
        return bool(owner and age <= owner.seconds and not owner.is_dead)

    @property
    def listed(self) -> Summary:
        if self.owner and not self.is_held and self.summary.reason is None:
            detail = "Its process has stopped writing to the mirror."
            return replace(self.summary, status="crashed", reason="killed", detail=detail)
        return self.summary


@dataclass(frozen=True, kw_only=True, slots=True)
class SegmentIndex(Frozen):
    """Lists closed segments, so that the manifest does not grow with the history."""

    format_version: int = FORMAT_VERSION
    segments: dict[str, tuple[str, ...]]
    older: str | None


class Latest(NamedTuple):
    number: int  # 0 if there is none
    manifest: Manifest | None  # None too if it is damaged


@dataclass(frozen=True)
class Remote:
    """Reads one agent's part of a mirror."""

    bucket: Bucket
    id: str

    def numbers(self) -> list[int]:
        names = map(_MANIFEST_NAME.fullmatch, self.bucket.keys(f"{self.id}/manifests"))
        return sorted(int(name[1]) for name in names if name)

    def latest(self) -> Latest:
        """Read the newest manifest, and look again if its owner replaces it meanwhile."""
        if latest := self._try_latest():
            return latest
        # Imported only now, since --list comes here too.
        from tenacity import RetryError, Retrying, retry_if_result, stop_after_attempt

        retrying = Retrying(retry=retry_if_result(not_), stop=stop_after_attempt(MANIFEST_TRIES))
        try:
            return cast(Latest, retrying(self._try_latest))
        except RetryError:
            raise UnreachableError("its newest manifest is listed, but cannot be read") from None

    def _try_latest(self) -> Latest | None:
        if not (numbers := self.numbers()):
            return Latest(0, None)
        if (data := self.bucket.get(key := self.manifest_key(numbers[-1]))) is None:
            return None
        refuse_newer(stated_version(data), Path(key))
        try:
            return Latest(numbers[-1], Manifest.model_validate_json(data))
        except ValidationError:
            return Latest(numbers[-1], None)

    def manifest_key(self, number: int) -> str:
        return f"{self.id}/manifests/{number:012d}.json"

    def blob_key(self, blob: str) -> str:
        return f"{self.id}/blobs/{blob}"

    @property
    def files(self) -> str:
        """Return the prefix of large outputs and commands' records, which never change."""
        return f"{self.id}/files"


@dataclass(frozen=True)
class Download:
    """Makes the local copy that a manifest names, whole or not at all.

    Every method blocks, and calls `check_stop` often.
    """

    remote: Remote
    manifest: Manifest
    disk: Disk
    check_stop: Callable[[], None] = lambda: None

    def restore(self, paths: AgentPaths) -> Path | None:
        """Make the local copy. Return where the one that it replaces was put, if there was one."""
        manifest, disk = self.manifest, self.disk
        with tempfile.TemporaryDirectory(prefix=".restore-", dir=paths.folder) as aside:
            self.fetch_records(draft := AgentPaths(Path(aside), paths.id))
            if manifest.owner:
                warning = (
                    f"The last run, {manifest.owner}, did not stop cleanly. The mirror has its "
                    f"work up to {manifest.at:%Y-%m-%d %H:%M:%S} UTC; work after that may have "
                    "gone unrecorded."
                )
                disk.replace(draft.unrecorded, [warning.encode()])
            self._fetch_files(paths, draft.folder / "download")
            self.check_stop()
            # In this order, what a crash leaves is the mirror's journal, or no agent at all.
            replaced = _set_aside(paths, disk)
            disk.move(draft.journal, paths.journal)
            if manifest.checkpoint:
                disk.move(draft.checkpoint, paths.checkpoint)
        return replaced

    def fetch_records(self, draft: AgentPaths) -> None:
        """Write the journal and the checkpoint."""
        part: Manifest | SegmentIndex | None = self.manifest
        while part:
            for number, blobs in part.segments.items():
                self._write(segment_path(draft.journal, int(number)), map(self._blob, blobs))
            part = SegmentIndex.model_validate_json(self._blob(part.older)) if part.older else None
        HeadFile(draft.journal).note(Head(self.manifest.end.segment, self.manifest.end.seq, 0))
        if self.manifest.checkpoint:
            self._write(draft.checkpoint, [self._blob(self.manifest.checkpoint)])

    def _fetch_files(self, paths: AgentPaths, draft: Path) -> None:
        """Fetch each file by way of the draft, so that a broken download leaves nothing behind."""
        remote = self.remote
        names = set(filter(_FILE.fullmatch, remote.bucket.keys(remote.files)))
        for name in sorted(names, reverse=True):  # a command's output before its exit
            is_whole = name.replace("output.txt", "exit.json") in names
            if is_whole and not (path := paths.folder / name).exists():
                self._write(draft, remote.bucket.download(f"{remote.files}/{name}"))
                self.disk.move(draft, path)
        if any(name.startswith("history/") for name in names):
            self.disk.replace(paths.restoring, [])

    def _write(self, path: Path, chunks: Iterable[bytes]) -> None:
        def until_stopped() -> Iterator[bytes]:
            for chunk in chunks:
                self.check_stop()
                yield chunk

        self.disk.replace(path, until_stopped())

    def _blob(self, name: str) -> bytes:
        with suppress(gzip.BadGzipFile, EOFError, zlib.error):
            data = gzip.decompress(self.remote.bucket.get(self.remote.blob_key(name)) or b"")
            if name.endswith(f"-{blob_digest(data)}"):
                return data
        raise UsageError(
            f"The mirror of {self.remote.id} is damaged: blobs/{name} is missing or altered. "
            "Nothing was changed."
        )


@dataclass(frozen=True)
class RemoteInbox:
    """Keeps an agent's unread messages in its mirror. Every method blocks.

    A message stays until the mirror's journal has recorded it. It is outside the manifest, so that
    its sender need not own the agent.
    """

    paths: AgentPaths
    remote: Remote
    nonce: str  # so that another agent with this id never gets them

    def upload(self) -> None:
        sent = self._names()
        for path, message in Inbox(self.paths, Disk()).waiting():
            if message and outlasts_a_run(message) and path.name not in sent:
                with suppress(FileNotFoundError):  # a run has just read it
                    self.remote.bucket.put(self._key(path.name), path.read_bytes())

    def send_answer(self, answer: Answered) -> bool:
        """Send an answer under its request's name. Return False if another has that name."""
        name = f"{answer.number:019d}-{zlib.crc32(answer.question.encode()):08x}"
        Inbox(self.paths, Disk()).send(answer, name)
        data = (self.paths.folder / "inbox" / f"{name}.json").read_bytes()
        return self.remote.bucket.create(self._key(f"{name}.json"), data)

    def download(self, disk: Disk, end: Position, *, is_restored: bool) -> None:
        """Fetch the unread messages, under the lease. Drop any that a restored journal has."""
        inbox = Inbox(self.paths, disk)
        here = {path.name: path for path, _ in inbox.waiting()}
        missing = self._names() - here.keys()
        read = self._recorded(missing | here.keys() if is_restored else missing, end)
        for name in sorted(missing - read):
            if (data := self.remote.bucket.get(self._key(name))) is not None:
                disk.replace(self.paths.folder / "inbox" / name, [data])
        for name in read & here.keys():
            inbox.remove(here[name])

    def delete_read(self, end: Position) -> None:
        """Delete the messages that the mirror's journal, which goes up to `end`, has recorded."""
        self.remote.bucket.delete(map(self._key, self._recorded(self._names(), end)))

    def _names(self) -> set[str]:
        return set(filter(_MESSAGE_NAME.fullmatch, self.remote.bucket.keys(self._key())))

    def _key(self, name: str = "") -> str:
        return f"{self.paths.id}/inbox/{self.nonce}/{name}".rstrip("/")

    def _recorded(self, names: set[str], end: Position) -> set[str]:
        """Find which of these messages the journal has. The state keeps only the latest ids."""
        unseen, lines = set(names), lines_newest_first(self.paths.journal, end)
        while unseen and (line := next(lines, None)):
            unseen -= {f"{found.decode()}.json" for found in _RECORDED.findall(line)}
        return names - unseen


def for_each_agent(bucket: Bucket, ask: Callable[[Remote], T]) -> dict[str, T]:
    """Ask the same of every agent in a mirror, several at a time. The keys are their ids."""
    ids = list(filter(is_id, bucket.folders()))
    with ThreadPoolExecutor(16) as pool:
        return dict(zip(ids, pool.map(lambda id: ask(Remote(bucket, id)), ids), strict=True))


def summaries(settings: Settings, dir: PathLike | None, mirror: PathLike | None) -> list[Summary]:
    """List the local and mirrored agents, newest first. One in both places has its later state."""
    local = catalog.summaries(settings.folder(dir))
    if mirror is None or (url := mirror_url(mirror)) == "off":
        return local
    with must_reach(url):
        found = for_each_agent(Bucket(url, settings.variables), Remote.latest)
    mirrored = [manifest.listed for _, manifest in found.values() if manifest]
    oldest_first = sorted([*mirrored, *local], key=lambda one: one.updated_at)
    latest = {one.id: one for one in oldest_first}
    return sorted(latest.values(), key=lambda one: one.updated_at, reverse=True)


def latest_manifest(settings: Settings, url: str, id: str) -> Manifest | None:
    with must_reach(url):
        return Remote(Bucket(url, settings.variables), id).latest().manifest


def has_gone_on(settings: Settings, state: AgentState) -> bool:
    """Return whether Temporal has run the agent elsewhere since this copy was written."""
    if not (state.options.temporal and (url := state.options.mirror)):
        return False
    manifest = latest_manifest(settings, url, state.identity.id)
    return bool(manifest and (manifest.is_held or manifest.summary.updated_at > state.updated_at))


def mirror_inbox(paths: AgentPaths, state: AgentState, settings: Settings) -> str | None:
    """Upload the unread messages, if the agent has a mirror. Return a warning if that fails."""
    if (url := state.options.mirror) is None or url == "off":
        return None
    try:
        remote = Remote(Bucket(url, settings.variables), paths.id)
        threads.start(RemoteInbox(paths, remote, state.identity.nonce).upload).result(SEND_SECONDS)
    except (UnreachableError, UsageError, OSError) as error:
        cause = str(error) or f"not done after {SEND_SECONDS} s"
        warning = f"Warning: the mirror {url} may not have this message ({cause})."
        return f"{warning} It is saved on this machine."
    return None


def blob_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def _set_aside(paths: AgentPaths, disk: Disk) -> Path | None:
    stored = [*map(paths.backup, own_backups(paths, latest=0)), paths.checkpoint, paths.journal]
    if not (present := [path for path in stored if path.exists()]):
        return None
    evidence = paths.damaged("replaced")
    for path in present:
        disk.move(path, evidence / path.name)
    disk.sync_folder(paths.dir)
    return evidence
