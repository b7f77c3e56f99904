"""A manifest names one whole state of an agent, and is written only after all that it names.

Manifests are numbered, and each is created by a conditional write. So of two machines that go on
from the same one, only one can write the next.
"""

import hashlib
import re
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil
from pydantic import AwareDatetime, ValidationError

from agent.mirror.bucket import Bucket
from agent.state.base import FORMAT_VERSION, Frozen
from agent.state.next_run import NextRun
from agent.state.versions import refuse_newer, stated_version
from agent.store.catalog import Summary
from agent.store.layout import Home, is_id
from agent.store.records import Position

_NAME = re.compile(r"(\d{12})\.json")

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True, slots=True)
class Owner(Frozen):
    token: str
    host: str
    pid: int
    seconds: float  # within which it writes again
    dir: str = ""  # of its local copy

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    def works_on(self, home: Home) -> bool:
        return not self.dir or (self.host, self.dir) == (socket.gethostname(), str(home.dir))

    @property
    def is_dead(self) -> bool:
        try:
            return (
                self.host == socket.gethostname() and psutil.Process(self.pid).status() == "zombie"
            )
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
        """The blobs that a later manifest may replace. An index and its blobs always stay."""
        parts = (blob for blobs in self.segments.values() for blob in blobs)
        return set(filter(None, (self.checkpoint, *parts)))

    @property
    def is_held(self) -> bool:
        """Whether its owner may still be running."""
        if not (owner := self.owner) or owner.is_dead:
            return False
        return time.time() - self.at.timestamp() <= owner.seconds

    @property
    def listed(self) -> Summary:
        summary = self.summary
        if self.owner and not self.is_held and summary.reason is None:
            detail = "Its process has stopped writing to the mirror."
            return replace(summary, status="crashed", reason="killed", detail=detail)
        return summary


@dataclass(frozen=True, kw_only=True, slots=True)
class SegmentIndex(Frozen):
    """Closed segments, moved out of the manifest so that it does not grow with the history."""

    format_version: int = FORMAT_VERSION
    segments: dict[str, tuple[str, ...]]
    older: str | None


class Latest(NamedTuple):
    number: int  # 0 if there is none
    manifest: Manifest | None  # None too if it is damaged


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


@dataclass(frozen=True)
class Remote:
    """One agent's part of a mirror."""

    bucket: Bucket
    id: str

    def numbers(self) -> list[int]:
        names = map(_NAME.fullmatch, self.bucket.keys(f"{self.id}/manifests"))
        return sorted(int(name[1]) for name in names if name)

    def latest(self) -> Latest:
        while numbers := self.numbers():
            key = self.manifest_key(numbers[-1])
            if (data := self.bucket.get(key)) is not None:  # or its owner has just replaced it
                refuse_newer(stated_version(data), Path(key))
                try:
                    return Latest(numbers[-1], Manifest.model_validate_json(data))
                except ValidationError:
                    return Latest(numbers[-1], None)
        return Latest(0, None)

    def manifest_key(self, number: int) -> str:
        return f"{self.id}/manifests/{number:012d}.json"

    def blob_key(self, blob: str) -> str:
        return f"{self.id}/blobs/{blob}"

    @property
    def files(self) -> str:
        """The prefix of large outputs and commands' records, which never change."""
        return f"{self.id}/files"


def for_each_agent(bucket: Bucket, ask: Callable[[Remote], T]) -> dict[str, T]:
    """Ask the same of every agent in a mirror, several at a time. The keys are their ids."""
    ids = list(filter(is_id, bucket.folders()))
    with ThreadPoolExecutor(16) as pool:
        return dict(zip(ids, pool.map(lambda id: ask(Remote(bucket, id)), ids), strict=True))
