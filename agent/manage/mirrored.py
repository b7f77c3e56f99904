"""Look at and steer an agent that Temporal moves between machines.

A local copy may be old, so this works on a temporary copy of the mirror's records.
"""

import asyncio
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tenacity import retry, retry_if_exception_type, stop_after_attempt

from agent import threads
from agent.errors import UsageError
from agent.fs import Disk
from agent.manage.steering import STOP_SECONDS, RemoteControl
from agent.mirror.bucket import Bucket, must_reach
from agent.mirror.download import Download
from agent.mirror.inbox import RemoteInbox
from agent.mirror.listing import latest_manifest
from agent.mirror.manifest import Manifest, Remote
from agent.mirror.sync import Announce
from agent.settings import Settings
from agent.state import events as ev
from agent.state.model import AgentState
from agent.state.next_run import has_ended, has_no_work_left
from agent.store.inbox import Inbox, InboxMessage
from agent.store.layout import Home


@dataclass(frozen=True)
class MirrorCopy:
    home: Home
    remote: Remote
    manifest: Manifest


@contextmanager
def copy_of_mirror(id: str, url: str, settings: Settings) -> Iterator[MirrorCopy]:
    remote = Remote(Bucket(url, settings.variables), id)
    with tempfile.TemporaryDirectory(prefix="stayer-") as folder, must_reach(url):
        yield _fetch(Path(folder), remote)


def will_go_on(id: str, url: str, settings: Settings) -> bool:
    """Whether workers may still run the agent: it has not ended, and no stop waits for them."""
    manifest = latest_manifest(settings, url, id)
    if not manifest or _shows_an_end(manifest):
        return False
    with copy_of_mirror(id, url, settings) as copy:
        unread = (message for _, message in Inbox(copy.home, Disk()).waiting())
        return copy.manifest.is_held or not any(isinstance(one, ev.StopAsked) for one in unread)


class _ReplacedError(UsageError):
    """A run has written its next manifest, and deleted blobs of the one that was being read."""


@retry(retry=retry_if_exception_type(_ReplacedError), stop=stop_after_attempt(5), reraise=True)
def _fetch(folder: Path, remote: Remote) -> MirrorCopy:
    number, manifest = remote.latest()
    if manifest is None:
        raise UsageError(f"There is no agent {remote.id!r} in the mirror {remote.bucket.url}.")
    home, disk = Home(folder / str(number), remote.id), Disk()
    try:
        Download(remote, manifest, disk).fetch_records(home)
    except UsageError as error:
        if remote.latest().number != number:
            raise _ReplacedError(*error.args) from None
        raise
    RemoteInbox(home, remote, manifest.nonce).download(disk, manifest.end, is_restored=False)
    return MirrorCopy(home, remote, manifest)


@dataclass(frozen=True)
class MirrorControl(RemoteControl):
    copy: MirrorCopy

    async def stop(self, announce: Announce) -> bool:
        """Ask for a stop, which the agent's worker or its next one carries out."""
        state, is_idle = self._state(), not self.copy.manifest.owner
        if is_idle and has_no_work_left(state):
            return True
        self._send(ev.StopAsked(holder=ev.ANY_WORKER))
        await threads.run(lambda: self._deliver(state))
        if is_idle and has_ended(state):  # workers leave it alone, and any other run reads this
            return True
        deadline = time.monotonic() + STOP_SECONDS
        while time.monotonic() < deadline:
            await asyncio.sleep(0.25)
            manifest = (await threads.run(self.copy.remote.latest)).manifest
            if manifest and manifest != self.copy.manifest and _shows_an_end(manifest):
                return True
        return False

    def _send(self, message: InboxMessage) -> None:
        """Send a message. No lock spans machines, so the mirror decides between two answers."""
        inbox = RemoteInbox(self.home, self.copy.remote, self.copy.manifest.nonce)
        if not isinstance(message, ev.Answered):
            super()._send(message)
        elif not inbox.send_answer(self.cleaner.model(message)):
            raise UsageError(f"Request {message.number} has just been answered by somebody else.")

    def _deliver(self, state: AgentState) -> None:
        RemoteInbox(self.home, self.copy.remote, state.identity.nonce).upload()
        self.wake(state.options)


def _shows_an_end(manifest: Manifest) -> bool:
    status, has_a_next_cycle = manifest.summary.status, manifest.summary.wake_at
    return status in ("completed", "interrupted") or (status == "failed" and not has_a_next_cycle)
