"""Keep `--mirror` over one run: catch up from it, own the agent there, and upload what is new."""

import asyncio
import gzip
import json
import math
import os
import re
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TypeVar

from tenacity import AsyncRetrying, retry_if_result, wait_fixed

from agent.common import threads
from agent.common.errors import Pause, UsageError
from agent.common.fs import Disk
from agent.common.output import PACKED
from agent.common.settings import Settings
from agent.state import events as ev
from agent.state.base import FORMAT_VERSION
from agent.state.model import AgentState
from agent.state.queries import live_jobs
from agent.state.readiness import next_run
from agent.state.stopping import Interrupted, StopRequest
from agent.store.bucket import Bucket, UnreachableError, must_reach
from agent.store.catalog import summary_of
from agent.store.checkpoint import Loaded
from agent.store.journal import ORIGIN, Position, Segment, TakenOverError, segment_numbers
from agent.store.layout import AgentPaths
from agent.store.lease import runs_a_copy
from agent.store.mirror_files import (
    Download,
    Latest,
    Manifest,
    Owner,
    Remote,
    RemoteInbox,
    SegmentIndex,
    blob_digest,
)
from agent.store.pack import read_index

TICK = 1
INBOX_SECONDS = 2
FLUSH_SECONDS = 60
HURRIED_SECONDS = 4  # a scheduler's kill follows its signal closely

T = TypeVar("T")
_Synced = Callable[[], tuple[AgentState, Position]]
Announce = Callable[[str, type[ev.Notice]], None]

BLOCK = 256_000  # of the journal; only a segment's last block is sent again as it grows
HEARTBEAT_SECONDS = 10  # at most, between two heartbeats during a long upload
INDEX_BLOBS = 32
_JOB_NAME = re.compile(rb'"(\d+-[0-9a-f]{16})"')


class Mirror:
    def __init__(
        self,
        paths: AgentPaths,
        url: str,
        settings: Settings,
        stop: StopRequest,
        announce: Announce,
        *,
        make: bool = False,
        is_required: bool = False,
    ) -> None:
        """Set up the mirror. Only `make` creates its folder: a missing one may just be unmounted.

        A mirror `is_required` if the agent moves between machines, so that a local copy may be old.
        """
        if Path(url).is_relative_to(paths.dir):
            raise UsageError(f"The mirror cannot be inside {paths.dir}, of which it is a copy.")
        self.announce, self._is_required = announce, is_required
        self._paths, self._seconds, self._stop = paths, settings.stayer_lease_seconds, stop
        self._remote, self._url = Remote(Bucket(url, settings.variables, make=make), paths.id), url
        self._uploader = _Uploader(paths, self._remote, self._seconds)
        self._tried, self._closing, self._is_failing = asyncio.Event(), asyncio.Event(), False
        self._is_taken_over, self._inbox_read_at = False, time.monotonic()
        self._confirmed_at = time.time()  # not monotonic, which stands still in a suspend
        self._uploading: asyncio.Task[None] | None = None
        self._sent: Position | None = None
        self._sent_at = 0.0

    @property
    def lacks_required_work(self) -> bool:
        return self._is_required and self._is_failing

    @property
    def has_a_manifest(self) -> bool:
        return self._uploader.manifest is not None

    async def has_the_agent(self) -> bool:
        with must_reach(self._url):
            return bool((await self._ask(self._remote.latest)).number)

    async def check_access(self) -> None:
        """Refuse a wrong bucket or key before a new agent starts. An outage is not refused."""
        with suppress(Pause), must_reach(self._url):
            await self._ask(self._remote.bucket.folders)

    async def catch_up(self, local: Loaded | None, disk: Disk) -> bool:
        """Restore the agent if the mirror is ahead of `local`. Return whether it did."""
        latest = None
        with self._tolerating_an_outage(is_required=local is None):
            latest = await self._wait_until_free()
        if latest is None:
            return False
        self._uploader.base, theirs = latest, latest.manifest
        if theirs is None:
            if latest.number and local is None:
                raise UsageError(f"The mirror of {self._paths.id} is damaged. Nothing was changed.")
            return False
        if local and theirs.nonce != local.state.identity.nonce:
            raise UsageError(f"The mirror {self._url} holds another agent named {self._paths.id}.")
        # Another copy's owner may have acted, and been lost before its first upload.
        is_claimed = theirs.owner and not theirs.owner.works_on(self._paths)
        is_unsure = is_claimed and local and local.state.stop and local.end == theirs.end
        is_restored = bool(is_unsure) or not (local and _continues(self._paths, local.end, theirs))
        if is_restored:
            with must_reach(self._url):
                await self._restore(theirs, local, disk)
        end = local.end if local and not is_restored else theirs.end
        inbox = RemoteInbox(self._paths, self._remote, theirs.nonce)
        with self._tolerating_an_outage():
            await self._ask(partial(inbox.download, disk, end, is_restored=is_restored))
        return is_restored

    async def claim(self) -> None:
        with self._tolerating_an_outage():
            await self._ask(self._uploader.claim)

    async def wait_until_created(self) -> None:
        """Wait for the upload that claims a new agent. If another machine won, remove ours."""
        with suppress(Interrupted):  # the run meets the stop next
            await self._stop.wait(self._tried.wait())
        if self._is_taken_over:
            shutil.rmtree(self._paths.journal)
            raise Pause("held", f"Another machine has just started {self._paths.id}.")

    def check_ownership(self) -> None:
        """Raise Pause if another machine has the agent. After a suspend, ask the mirror first."""
        if time.time() - self._confirmed_at > self._seconds and not self._is_failing:
            with suppress(UnreachableError, UsageError, TimeoutError):
                asking = threads.start(self._uploader.is_superseded)
                self._is_taken_over |= asking.result(HURRIED_SECONDS)
            self._confirmed_at = time.time()
        if self._is_taken_over:
            raise Pause("held", "Another machine has taken this agent over, so this one stopped.")

    def keep_current(self, synced: _Synced) -> None:
        self._uploading = asyncio.create_task(self._upload_loop(synced))
        self._uploading.add_done_callback(lambda _: self._tried.set())

    async def send(self, state: AgentState, end: Position) -> None:
        """Upload the state of an agent that is not running, if the mirror lacks it."""
        manifest = self._uploader.manifest
        if not (manifest and manifest.end == end and manifest.owner is None):
            self.keep_current(lambda: (state, end))
            await self.flush()

    async def flush(self) -> None:
        assert self._uploading is not None
        self._closing.set()
        began, is_announced, caller = time.monotonic(), False, asyncio.current_task()
        while not self._uploading.done():
            await asyncio.wait([self._uploading], timeout=0.1)
            alive_at = max(began, self._uploader.heartbeat_at)  # a slow upload is waited for
            if alive_at > began and not (is_announced or self._stop.stop):
                is_announced = True
                self.announce(f"Still uploading to the mirror {self._url}.", ev.Notice)
            is_hurried = self._stop.stop or (caller and caller.cancelling())
            deadline = began + HURRIED_SECONDS if is_hurried else alive_at + FLUSH_SECONDS
            if not self._uploading.done() and time.monotonic() > deadline:
                self._uploader.abandon()
                self._uploading.cancel()
                self._is_failing = True
                break
        else:
            self._uploading.result()
        if self._is_failing:
            text = f"Warning: the mirror {self._url} is behind. --resume brings it up to date."
            self.announce(text, ev.Notice)

    async def _upload_loop(self, synced: _Synced) -> None:
        """Upload at each tick. A retry sends the state as it is by then, and not as it was."""
        retrying = AsyncRetrying(
            retry=retry_if_result(lambda is_over: self._is_failing and not is_over),
            wait=wait_fixed(3 * TICK),
            sleep=self._rest,
        )
        while not await retrying(self._upload, synced):
            with suppress(UnreachableError, OSError):  # the next upload meets it too
                await threads.run(partial(self._read_inbox, *synced()))
            await self._rest(TICK)

    async def _upload(self, synced: _Synced) -> bool:
        """Send the newest state if that is due, and return whether the uploads are over."""
        last, at, (state, end) = self._closing.is_set(), datetime.now(UTC), synced()
        if last or end != self._sent or time.monotonic() - self._sent_at >= self._seconds / 3:
            try:
                await threads.run(partial(self._uploader.push, state, end, at, last=last))
            except TakenOverError:
                self._is_taken_over, self._is_failing = True, False
                return True
            except (UnreachableError, OSError, ValueError, UsageError) as error:
                self._warn(error)
            else:
                if self._is_failing:
                    self.announce("The mirror has caught up.", ev.Notice)
                self._sent, self._sent_at, self._is_failing = end, time.monotonic(), False
                self._confirmed_at = at.timestamp()
        self._tried.set()
        return last

    async def _rest(self, seconds: float) -> None:
        """Sleep for this long, or until the run is closing."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._closing.wait(), seconds)

    async def _wait_until_free(self) -> Latest:
        """Return the latest manifest once its owner has left, or has been silent for too long."""
        latest = await self._ask(self._remote.latest)
        owner = latest.manifest and latest.manifest.owner
        if not owner or owner.is_dead:
            return latest
        text = f"Held in the mirror by {owner}; watching it for {owner.seconds:g} s."
        self.announce(text, ev.Notice)
        held = Pause("held", f"Agent {self._paths.id} is being run by {owner}.")
        deadline = time.monotonic() + owner.seconds
        while time.monotonic() < deadline:
            await self._stop.wait(asyncio.sleep(TICK / 2))
            if (now := await self._ask(self._remote.latest)).number != latest.number:
                if now.manifest and now.manifest.owner is None:
                    return now
                raise held
        if owner.host == socket.gethostname() and runs_a_copy(owner.pid, self._paths):
            raise held
        return latest

    async def _restore(self, manifest: Manifest, local: Loaded | None, disk: Disk) -> None:
        given_up = StopRequest()
        download = Download(self._remote, manifest, disk, given_up.check)
        restoring = threads.run(partial(download.restore, self._paths))
        try:
            replaced = await self._stop.wait(asyncio.shield(restoring))
        except (Interrupted, asyncio.CancelledError):
            given_up.by_error()  # it stops at its next chunk, and removes its draft
            with suppress(Exception):
                await asyncio.wait_for(restoring, HURRIED_SECONDS)
            raise
        # A copy that was only behind is deleted, or each move between machines would keep one.
        if replaced and local and self._is_required and not local.problems.edited:
            is_only_behind = await threads.run(partial(_has_record, self._paths, local.end))
            if is_only_behind:
                await threads.run(partial(shutil.rmtree, replaced))
                replaced = None
        kept = f" It had gone on elsewhere; the local copy is in {replaced}." if replaced else ""
        self.announce(f"Restored {self._paths.id} from the mirror {self._url}.{kept}", ev.Notice)

    def _read_inbox(self, state: AgentState, end: Position) -> None:
        """Download the messages that other machines have sent since the run began."""
        if self._is_required and time.monotonic() - self._inbox_read_at >= INBOX_SECONDS:
            self._inbox_read_at = time.monotonic()
            inbox = RemoteInbox(self._paths, self._remote, state.identity.nonce)
            inbox.download(Disk(), end, is_restored=False)

    @contextmanager
    def _tolerating_an_outage(self, *, is_required: bool = False) -> Iterator[None]:
        """Turn an outage into a warning, unless there is no going on without the mirror."""
        try:
            with must_reach(self._url) if is_required or self._is_required else nullcontext():
                yield
        except UnreachableError as error:
            self._warn(error)

    async def _ask(self, request: Callable[[], T]) -> T:
        return await self._stop.wait(threads.run(request))

    def _warn(self, error: Exception) -> None:
        if not self._is_failing:
            self._is_failing = True
            text = f"Warning: the mirror {self._url} is not being updated ({error})."
            self.announce(f"{text} The run goes on.", ev.Alert)


class _Uploader:
    """Brings the mirror up to a synced state, and sends only what is new. Every method blocks."""

    def __init__(self, paths: AgentPaths, remote: Remote, seconds: float) -> None:
        self._paths, self._remote = paths, remote
        self.owner = Owner(
            token=os.urandom(4).hex(),
            host=socket.gethostname(),
            pid=os.getpid(),
            seconds=seconds,
            dir=str(paths.dir),
        )
        self.base: Latest | None = None  # what we go on from; None until the mirror has answered
        self._sent: set[str] = set()  # of the files that never change
        self._is_listed = False  # whether `_sent` has those that earlier runs sent
        self._jobs: set[str] = set()  # whose files may have yet to be sent
        self._knows_the_chain = False  # once it has been followed to its first pack
        self._replaced: set[str] = set()  # packs of a file history that has been rewritten
        self._mail_read: tuple[str, ...] | None = None  # when read messages were last deleted
        self.heartbeat_at = -math.inf  # when the mirror last answered one; monotonic
        self._began, self._is_abandoned = -math.inf, False

    @property
    def manifest(self) -> Manifest | None:
        return self.base.manifest if self.base else None

    def claim(self) -> None:
        """Claim the agent in the mirror with one write, before anything runs."""
        if self.manifest:
            self._publish(replace(self.manifest, owner=self.owner))

    def is_superseded(self) -> bool:
        ours, (number, manifest) = self.base, self._remote.latest()
        return bool(ours and manifest and number > ours.number and manifest.owner != self.owner)

    def abandon(self) -> None:
        """Keep a push that is under way from publishing, since a later run may own the agent."""
        self._is_abandoned = True

    def push(self, state: AgentState, end: Position, at: datetime, *, last: bool) -> None:
        self._began = time.monotonic()
        if self.base is None:
            latest = self._remote.latest()
            if latest.manifest and not _continues(self._paths, end, latest.manifest):
                raise TakenOverError
            self.base = latest
        earlier = self.manifest
        if earlier and earlier.end == end and earlier.checkpoint and not last:
            self._publish(replace(earlier, at=at, owner=self.owner))
            return
        known = {blob.partition("-")[2]: blob for blob in earlier.blobs} if earlier else {}
        manifest = Manifest(
            at=at,
            owner=None if last else self.owner,
            nonce=state.identity.nonce,
            end=end,
            summary=summary_of(self._paths, Loaded(state)),
            next_run=next_run(state),
            checkpoint=self._send_checkpoint(end, known),
            segments=self._send_segments(end, known),
            older=earlier.older if earlier else None,
        )
        self._send_files(state)
        self._send_history(state)
        self._publish(self._bounded(manifest))
        self._remote.bucket.delete(f"{self._remote.files}/{name}" for name in self._replaced)
        self._sent -= self._replaced
        self._replaced = set()
        unused = earlier.blobs - manifest.blobs if earlier else ()
        self._remote.bucket.delete(map(self._remote.blob_key, unused))
        if state.mail_read != self._mail_read:
            RemoteInbox(self._paths, self._remote, manifest.nonce).delete_read(end)
            self._mail_read = state.mail_read

    def _bounded(self, manifest: Manifest) -> Manifest:
        """Move the closed segments to an index, once they have many blobs."""
        current = f"{manifest.end.segment:06d}"
        closed = {name: blobs for name, blobs in manifest.segments.items() if name != current}
        if sum(map(len, closed.values())) < INDEX_BLOBS:
            return manifest
        index = SegmentIndex(segments=closed, older=manifest.older).model_dump_json().encode()
        rest = {name: blobs for name, blobs in manifest.segments.items() if name == current}
        return replace(manifest, segments=rest, older=self._send_blob(index, {}))

    def _publish(self, manifest: Manifest) -> None:
        assert self.base is not None
        if self._is_abandoned:
            raise UnreachableError("the run has ended")
        remote, number = self._remote, self.base.number + 1
        manifest = replace(manifest, format_version=FORMAT_VERSION)
        data = manifest.model_dump_json().encode()
        while not remote.bucket.create(remote.manifest_key(number), data):
            found = remote.latest()  # a write whose answer was lost may have landed
            if found.manifest == manifest:
                break
            if not (found.manifest and found.manifest.owner == self.owner):
                raise TakenOverError
            number = found.number + 1
        numbers = remote.numbers()
        if max(numbers, default=0) > number:  # ours was free only because it had been cleared away
            raise TakenOverError
        if self.base.number not in (0, *numbers):  # so the blobs that ours names are gone too
            self.base, self._is_listed = Latest(0, None), False
            remote.bucket.delete([remote.manifest_key(number)])
            raise UnreachableError("it has been emptied, and is sent again")
        self.base = Latest(number, manifest)
        remote.bucket.delete(remote.manifest_key(old) for old in numbers if old < number)

    def _send_checkpoint(self, end: Position, known: dict[str, str]) -> str | None:
        data, covered = b"", math.inf
        with suppress(FileNotFoundError, ValueError):  # a new agent has none yet
            data = self._paths.checkpoint.read_bytes()
            covered = json.loads(data)["checkpoint"]["journal"]["seq"]
        if covered > end.seq:  # it was written a moment ago, and goes with the next push
            return self.manifest.checkpoint if self.manifest else None
        return self._send_blob(data, known)

    def _send_segments(self, end: Position, known: dict[str, str]) -> dict[str, tuple[str, ...]]:
        segments = dict(self.manifest.segments) if self.manifest else {}
        sent = self.manifest.end if self.manifest else ORIGIN
        for number in sorted({*segment_numbers(self._paths.journal), end.segment}):
            if sent.segment <= number <= end.segment:
                data = Segment.read(self._paths.journal, number).data
                if number == end.segment and len(data := data[: end.offset]) < end.offset:
                    raise FileNotFoundError("the local journal is missing")
                new = sent.offset if number == sent.segment else 0
                self._jobs.update(name.decode() for name in _JOB_NAME.findall(data, new))
                blocks = (data[start : start + BLOCK] for start in range(0, len(data), BLOCK))
                if data:
                    segments[f"{number:06d}"] = tuple(self._send_blob(b, known) for b in blocks)
        return segments

    def _send_blob(self, data: bytes, known: dict[str, str]) -> str:
        # Its name has our token, so that an earlier owner never deletes one of ours.
        if (digest := blob_digest(data)) not in known:
            known[digest] = f"{self.owner.token}-{digest}"
            packed = gzip.compress(data, compresslevel=3, mtime=0)
            self._put(self._remote.blob_key(known[digest]), packed)
        return known[digest]

    def _send_files(self, state: AgentState) -> None:
        """Send outputs and ended jobs. jobs/ is listed once; the journal names each new job."""
        folder = self._paths.folder
        if not self._is_listed:
            self._jobs.update(name.removesuffix(PACKED) for name in _names(folder / "jobs"))
            self._jobs.update(job.name for job in live_jobs(state))
            self._sent, self._is_listed = set(self._remote.bucket.keys(self._remote.files)), True
        for name in _names(folder / "outputs"):
            self._send_file(f"outputs/{name}")
        for job in sorted(self._jobs):
            if self._send_job(f"jobs/{job}"):
                self._jobs.remove(job)

    def _send_history(self, state: AgentState) -> None:
        """Send the new packs, oldest first, so that each in the mirror has those before it."""
        unsent, name = [], state.history.head if state.options.mirror_files else None
        while name and not (self._knows_the_chain and f"history/{name}" in self._sent):
            unsent.append(f"history/{name}")
            name = read_index(self._paths.file_history / name)[0].parent
        if unsent and name is None:
            self._replaced = {one for one in self._sent if one.startswith("history/")}
            self._replaced -= set(unsent)
        for pack in reversed(unsent):
            if not self._send_file(pack):
                raise FileNotFoundError("the file history has just been rewritten")
        self._knows_the_chain = bool(unsent) or self._knows_the_chain

    def _send_job(self, job: str) -> bool:
        """Send a job's files. Return False if the job has not ended yet."""
        packed, exit, folder = f"{job}{PACKED}", f"{job}/exit.json", self._paths.folder
        if packed in self._sent or exit in self._sent:
            return True
        if (folder / exit).exists() and not (folder / packed).exists():
            try:
                self._send_file(f"{job}/output.txt")
                self._send_file(exit)  # last: it says that the output is whole
            except UnreachableError:
                if not (folder / packed).exists():  # or the files were removed under the upload
                    raise
        return exit in self._sent or self._send_file(packed)

    def _send_file(self, name: str) -> bool:
        if name not in self._sent and (path := self._paths.folder / name).exists():
            self._put(f"{self._remote.files}/{name}", path)
            self._sent.add(name)
        return name in self._sent

    def _put(self, key: str, data: bytes | Path) -> None:
        """Upload with heartbeats, so that a slow link neither loses the lease nor hides faults."""
        sending = threads.start(partial(self._remote.bucket.put, key, data))
        interval = min(self.owner.seconds / 3, HEARTBEAT_SECONDS)
        while not sending.done():
            left = max(self._began, self.heartbeat_at) + interval - time.monotonic()
            if left > 0:
                wait([sending], left)
            else:
                self._heartbeat()
        sending.result()

    def _heartbeat(self) -> None:
        if self.manifest and self.manifest.owner == self.owner:
            self._publish(self.manifest)
        else:
            self._remote.numbers()
        self.heartbeat_at = time.monotonic()


def _continues(paths: AgentPaths, end: Position, manifest: Manifest) -> bool:
    """Return whether the local journal holds all that the mirror does."""
    return manifest.end == end or (manifest.end.seq <= end.seq and _has_record(paths, manifest.end))


def _has_record(paths: AgentPaths, end: Position) -> bool:
    data = Segment.read(paths.journal, end.segment).data[: end.offset]
    return data.endswith(b'"sum":"%b"}\n' % end.sum.encode())


def _names(folder: Path) -> list[str]:
    paths = folder.iterdir() if folder.is_dir() else ()
    return [path.name for path in paths if not path.name.startswith(".")]
