"""Writing the journal. Creating the next segment fences off the writer of the previous one."""

import errno
import gzip
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from agent.errors import Pause
from agent.fs import Disk, naming
from agent.state.events import CallStarted, Event, JobStarted
from agent.store.head import Head, HeadFile, read_head
from agent.store.records import Position, encode, sum_of
from agent.store.segments import header, sealed_path, segment_numbers, segment_path

SEGMENT_BYTES = 1_000_000
WORTH_SEALING = 4096  # a smaller file takes one block of disk either way


class TakenOverError(Pause):
    def __init__(self) -> None:
        super().__init__("held", "Another process has taken this agent over, so this one stopped.")


class Journal:
    """Appends records to segments. Any thread may call its methods, but only one at a time."""

    def __init__(
        self, disk: Disk, folder: Path, end: Position, number: int, *, fresh_start: bool
    ) -> None:
        self.end = end
        self._disk, self._folder, self._fresh_start = disk, folder, fresh_start
        head = read_head(folder)
        self._last_effect = min(head.effect, end.seq) if head else 0
        self._descriptor: int | None = None
        disk.make_folder(folder)
        self._head = HeadFile(folder)
        try:
            if (inherited := segment_path(folder, end.segment)).exists():
                with naming(inherited):
                    disk.sync_file(inherited)
            self._claim(number)
        except BaseException:
            self.close()
            raise

    @property
    def is_full(self) -> bool:
        return self._size >= SEGMENT_BYTES

    def append(self, events: Sequence[Event]) -> None:
        assert self._descriptor is not None
        self.check_ownership()
        line = encode(events, self.end)
        data = line if self._size else header(self.end, fresh_start=self._fresh_start) + line
        with naming(self._path):
            self._disk.write(self._descriptor, data)
            self._disk.sync(self._descriptor)
        self._size += len(data)
        self._fresh_start = False
        self.end = Position(self._number, self._size, self.end.seq + 1, sum_of(line))
        if any(isinstance(event, CallStarted | JobStarted) for event in events):
            self._last_effect = self.end.seq
        self._head.note(Head(self._number, self.end.seq, self._last_effect))

    def check_ownership(self) -> None:
        """Raise if the journal is no longer ours. If it is, a later owner sees all so far."""
        # In this order: sealing writes the second name before it removes the first.
        if any(os.access(successor, os.F_OK) for successor in self._successors):
            raise TakenOverError
        if not self._is_in_place():
            cause = "The journal was removed or replaced while in use"
            raise OSError(errno.ENOENT, cause, str(self._path))

    def _is_in_place(self) -> bool:
        """Whether the segment is still our file: `git stash` can put a copy in its place."""
        try:
            return os.path.samestat(self._path.stat(), self._status)
        except FileNotFoundError:
            return False

    def roll(self) -> None:
        """Continue in a new segment, which leaves behind the bytes of any failed write."""
        self.check_ownership()
        self._claim(self._number + 1)

    def roll_if_full(self) -> None:
        if self.is_full:
            self.roll()
            self.seal()

    def seal(self) -> None:
        """Compress the segments that are no longer written to."""
        for number in segment_numbers(self._folder):
            path = segment_path(self._folder, number)
            if number < self._number and path.exists() and path.stat().st_size > WORTH_SEALING:
                packed = gzip.compress(path.read_bytes(), compresslevel=3, mtime=0)
                self._disk.replace(sealed_path(self._folder, number), [packed])
                self._disk.remove(path)

    def _claim(self, number: int) -> None:
        path = segment_path(self._folder, number)
        try:
            with naming(path):
                descriptor = self._disk.create(path)
        except FileExistsError:
            raise TakenOverError from None
        self.close()
        self._descriptor, self._path, self._number, self._size = descriptor, path, number, 0
        self._status = os.fstat(descriptor)
        self._successors = (
            str(segment_path(self._folder, number + 1)),
            str(sealed_path(self._folder, number + 1)),
        )
        if sealed_path(self._folder, number).exists():  # later writers used it while we were paused
            self._disk.remove(path)
            raise TakenOverError
        with naming(path):
            self._disk.sync_folder(self._folder)

    def close(self) -> None:
        if self._descriptor is not None:
            descriptor, self._descriptor = self._descriptor, None
            with suppress(OSError):  # every record has been synced
                self._disk.close(descriptor)
