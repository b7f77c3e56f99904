"""`--mirror` over one run: catch up from it, own the agent there, and keep it current."""

import asyncio
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TypeVar

from tenacity import AsyncRetrying, retry_if_result, wait_fixed

from agent.common import threads
from agent.common.errors import Pause, UsageError
from agent.common.fs import Disk
from agent.common.settings import Settings
from agent.state import events as ev
from agent.state.model import AgentState
from agent.state.stopping import Interrupted, StopRequest
from agent.store.bucket import Bucket, UnreachableError, must_reach
from agent.store.checkpoint import Loaded
from agent.store.journal import Position, TakenOverError
from agent.store.layout import AgentPaths
from agent.store.lease import runs_a_copy
from agent.store.mirror_files import Download, Latest, Manifest, Remote, RemoteInbox
from agent.store.mirror_upload import Uploader, continues, has_record

TICK = 1
INBOX_SECONDS = 2
FLUSH_SECONDS = 60
HURRIED_SECONDS = 4  # a scheduler's kill follows its signal closely

T = TypeVar("T")
_Synced = Callable[[], tuple[AgentState, Position]]
Announce = Callable[[str, type[ev.Notice]], None]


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
        """A mirror's folder is made only with `make`, since a missing one may just be unmounted.

        A mirror `is_required` if the agent moves between machines, so that a local copy may be old.
        """
        if Path(url).is_relative_to(paths.dir):
            raise UsageError(f"The mirror cannot be inside {paths.dir}, of which it is a copy.")
        self.announce, self._is_required = announce, is_required
        self._paths, self._seconds, self._stop = paths, settings.stayer_lease_seconds, stop
        self._remote, self._url = Remote(Bucket(url, settings.variables, make=make), paths.id), url
        self._uploader = Uploader(paths, self._remote, self._seconds)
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
        """Restore the agent if the mirror is ahead of `local`. Returns whether it did."""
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
        is_restored = bool(is_unsure) or not (local and continues(self._paths, local.end, theirs))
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
        """After a gap, such as a suspend, ask the mirror before the next effect."""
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
            is_only_behind = await threads.run(partial(has_record, self._paths, local.end))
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
