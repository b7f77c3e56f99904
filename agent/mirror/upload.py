"""Bring the mirror up to a synced state. Only what is new is sent."""

import gzip
import json
import math
import os
import socket
import time
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path

from agent import threads
from agent.mirror.bucket import UnreachableError
from agent.mirror.manifest import Latest, Manifest, Owner, Remote, digest_of
from agent.state.model import AgentState
from agent.store.catalog import summary_of
from agent.store.layout import Home
from agent.store.records import Position
from agent.store.recovery import Loaded
from agent.store.segments import Segment, segment_numbers

BLOCK = 256_000  # of the journal; only a segment's last block is sent again as it grows
HEARTBEAT_SECONDS = 10  # at most, between two signs of life during a long upload


class TakenOverError(Exception):
    """Another machine has written since we did."""


def continues(home: Home, end: Position, manifest: Manifest) -> bool:
    """Whether the local journal holds all that the mirror does."""
    theirs = manifest.end
    if theirs == end or theirs.seq > end.seq:
        return theirs == end
    data = Segment.read(home.journal, theirs.segment).data[: theirs.offset]
    return data.endswith(b'"sum":"%b"}\n' % theirs.sum.encode())


class Uploader:
    def __init__(self, home: Home, remote: Remote, seconds: float) -> None:
        self._home, self._remote = home, remote
        token = os.urandom(4).hex()
        self.owner = Owner(token=token, host=socket.gethostname(), pid=os.getpid(), seconds=seconds)
        self.base: Latest | None = None  # what we go on from; None until the mirror has answered
        self._sent: set[str] | None = None  # of the files that never change
        self.heartbeat_at = -math.inf  # when the mirror last answered one; monotonic
        self._began, self._is_abandoned = -math.inf, False

    def claim(self) -> None:
        """Take the agent with one write, before anything runs."""
        if self.base and self.base.manifest:
            self._publish(replace(self.base.manifest, owner=self.owner))

    def is_superseded(self) -> bool:
        ours, (number, manifest) = self.base, self._remote.latest()
        return bool(ours and manifest and number > ours.number and manifest.owner != self.owner)

    def abandon(self) -> None:
        """A push that is still under way publishes nothing more: a later run may own the agent."""
        self._is_abandoned = True

    def push(self, state: AgentState, end: Position, at: datetime, *, last: bool) -> None:
        self._began = time.monotonic()
        earlier = self._join(end)
        if earlier and earlier.end == end and earlier.checkpoint and not last:
            return self._publish(replace(earlier, at=at, owner=self.owner))
        known = {blob.partition("-")[2]: blob for blob in earlier.blobs} if earlier else {}
        self._send_files()
        manifest = Manifest(
            at=at,
            owner=None if last else self.owner,
            nonce=state.identity.nonce,
            end=end,
            summary=summary_of(self._home, Loaded(state)),
            checkpoint=self._send_checkpoint(end, earlier, known),
            segments=self._send_segments(end, earlier, known),
        )
        self._publish(manifest)
        unused = earlier.blobs - manifest.blobs if earlier else ()
        return self._remote.bucket.delete(map(self._remote.blob_key, unused))

    def _join(self, end: Position) -> Manifest | None:
        if self.base is None:
            latest = self._remote.latest()
            theirs = latest.manifest
            if theirs and not continues(self._home, end, theirs):
                raise TakenOverError
            self.base = latest
        return self.base.manifest

    def _publish(self, manifest: Manifest) -> None:
        assert self.base is not None
        if self._is_abandoned:
            raise UnreachableError("the run has ended")
        remote, number = self._remote, self.base.number + 1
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
            self.base, self._sent = Latest(0, None), None
            remote.bucket.delete([remote.manifest_key(number)])
            raise UnreachableError("it has been emptied, and is sent again")
        self.base = Latest(number, manifest)
        remote.bucket.delete(remote.manifest_key(old) for old in numbers if old < number)

    def _send_checkpoint(
        self, end: Position, earlier: Manifest | None, known: dict[str, str]
    ) -> str | None:
        data, covered = b"", math.inf
        with suppress(FileNotFoundError, ValueError):  # a new agent has none yet
            data = self._home.checkpoint.read_bytes()
            covered = json.loads(data)["checkpoint"]["journal"]["seq"]
        if covered > end.seq:  # it was written a moment ago, and goes with the next push
            return earlier.checkpoint if earlier else None
        return self._send_blob(data, known)

    def _send_segments(
        self, end: Position, earlier: Manifest | None, known: dict[str, str]
    ) -> dict[str, tuple[str, ...]]:
        segments = dict(earlier.segments) if earlier else {}
        first = earlier.end.segment if earlier else 0
        for number in sorted({*segment_numbers(self._home.journal), end.segment}):
            if first <= number <= end.segment:
                data = Segment.read(self._home.journal, number).data
                if number == end.segment and len(data := data[: end.offset]) < end.offset:
                    raise FileNotFoundError("the local journal is missing")
                blocks = (data[start : start + BLOCK] for start in range(0, len(data), BLOCK))
                if data:
                    segments[f"{number:06d}"] = tuple(self._send_blob(b, known) for b in blocks)
        return segments

    def _send_blob(self, data: bytes, known: dict[str, str]) -> str:
        # Under our token, so that what an earlier owner clears away is never ours.
        if (digest := digest_of(data)) not in known:
            known[digest] = f"{self.owner.token}-{digest}"
            packed = gzip.compress(data, compresslevel=3, mtime=0)
            self._put(self._remote.blob_key(known[digest]), packed)
        return known[digest]

    def _send_files(self) -> None:
        if self._sent is None:
            self._sent = set(self._remote.bucket.keys(self._remote.files))
        for name in self._new_files(self._sent):
            self._put(f"{self._remote.files}/{name}", self._home.folder / name)
            self._sent.add(name)

    def _put(self, key: str, data: bytes | Path) -> None:
        """With heartbeats, so that a slow upload neither loses the lease nor hides an outage."""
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
        manifest = self.base and self.base.manifest
        if manifest and manifest.owner == self.owner:
            self._publish(manifest)
        else:
            self._remote.numbers()
        self.heartbeat_at = time.monotonic()

    def _new_files(self, sent: set[str]) -> Iterator[str]:
        folder = self._home.folder
        outputs = (f"outputs/{name}" for name in _names(folder / "outputs"))
        yield from (name for name in outputs if name not in sent)
        for job in _names(folder / "jobs"):
            output, exit = f"jobs/{job}/output.txt", f"jobs/{job}/exit.json"
            if exit not in sent and (folder / exit).exists():  # the exit last: it marks the whole
                yield from (name for name in (output, exit) if (folder / name).exists())


def _names(folder: Path) -> list[str]:
    return (
        [path.name for path in folder.iterdir() if path.name[0] != "."] if folder.is_dir() else []
    )
