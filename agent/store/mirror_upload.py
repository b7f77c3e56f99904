"""Bring the mirror up to a synced state. Only what is new is sent."""

import gzip
import json
import math
import os
import re
import socket
import time
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path

from agent.common import threads
from agent.common.output import PACKED
from agent.state.base import FORMAT_VERSION
from agent.state.model import AgentState
from agent.state.queries import live_jobs
from agent.state.readiness import next_run
from agent.store.bucket import UnreachableError
from agent.store.catalog import summary_of
from agent.store.checkpoint import Loaded
from agent.store.journal import ORIGIN, Position, Segment, TakenOverError, segment_numbers
from agent.store.layout import AgentPaths
from agent.store.mirror_files import (
    Latest,
    Manifest,
    Owner,
    Remote,
    RemoteInbox,
    SegmentIndex,
    digest_of,
)
from agent.store.pack import read_index

BLOCK = 256_000  # of the journal; only a segment's last block is sent again as it grows
HEARTBEAT_SECONDS = 10  # at most, between two heartbeats during a long upload
INDEX_BLOBS = 32
_JOB_NAME = re.compile(rb'"(\d+-[0-9a-f]{16})"')


class Uploader:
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
        """Take the agent with one write, before anything runs."""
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
            if latest.manifest and not continues(self._paths, end, latest.manifest):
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
        if (digest := digest_of(data)) not in known:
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
        """Send a job's files. Returns False if the job has not ended yet."""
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


def continues(paths: AgentPaths, end: Position, manifest: Manifest) -> bool:
    """Whether the local journal holds all that the mirror does."""
    return manifest.end == end or (manifest.end.seq <= end.seq and has_record(paths, manifest.end))


def has_record(paths: AgentPaths, end: Position) -> bool:
    data = Segment.read(paths.journal, end.segment).data[: end.offset]
    return data.endswith(b'"sum":"%b"}\n' % end.sum.encode())


def _names(folder: Path) -> list[str]:
    paths = folder.iterdir() if folder.is_dir() else ()
    return [path.name for path in paths if not path.name.startswith(".")]
