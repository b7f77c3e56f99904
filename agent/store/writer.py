"""Hold an agent's lease, and be the one writer of its journal and checkpoints meanwhile."""

import os
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import cache
from pathlib import Path

from agent.common import threads
from agent.common.fs import Disk
from agent.state.events import Event
from agent.state.model import AgentState
from agent.state.options import Options
from agent.state.stopping import StopRequest
from agent.store.catalog import write_cache
from agent.store.checkpoint import Checkpoint, Loaded, Problems
from agent.store.inbox import note_change
from agent.store.journal import Journal, TakenOverError, Walk
from agent.store.layout import AgentPaths
from agent.store.lease import Lease
from agent.store.ownership import keep_from_git, remove_if_empty

RECORDS_PER_CHECKPOINT = 400
LARGE_STATE = 256_000
RESERVE_BYTES = 128_000


class Writer:
    def __init__(
        self,
        paths: AgentPaths,
        disk: Disk,
        lease: Lease,
        loaded: Loaded,
        warn: Callable[[str], object] = lambda _: None,
    ) -> None:
        self.paths, self.disk, self.lease = paths, disk, lease
        self._warn = cache(warn)  # each warning once
        self._number = loaded.checkpoint_number
        self._backups = {one: self._size_and_mtime(one) for one in reversed(loaded.backups)}
        self._covered = loaded.end.seq
        self._large_due_at = 0.0
        self._may_have_drafts = not (loaded.settled and loaded.state.stop and not lease.predecessor)
        self.check_mirror: Callable[[], None] | None = None  # raises if the mirror has moved on
        self._reserve = paths.folder / "reserve"
        is_damaged = bool(loaded.problems.bad_segments)
        self.journal = Journal(
            disk, paths.journal, loaded.end, loaded.next_segment, fresh_start=is_damaged
        )
        if any(Walk(paths.journal, loaded.end)):  # the previous holder wrote after our load
            self.journal.close()
            raise TakenOverError
        self._keep_from_git(loaded.state.options)

    def append_after_failure(self, events: Sequence[Event]) -> None:
        """Give up the reserve, so that even a full disk has room for the last result."""
        self.disk.remove(self._reserve)
        self.journal.roll()
        self.journal.append(events)

    def check_ownership(self) -> None:
        if self.lease.is_lost:
            raise TakenOverError
        if self.check_mirror:
            self.check_mirror()
        self.journal.check_ownership()

    @property
    def checkpoint_is_due(self) -> bool:
        behind = self.journal.end.seq - self._covered
        return behind >= RECORDS_PER_CHECKPOINT and self.checkpoint_is_affordable

    @property
    def checkpoint_is_affordable(self) -> bool:
        return time.monotonic() >= self._large_due_at

    def checkpoint(self, state: AgentState) -> None:
        """Write a checkpoint and its backup. The state must be that of the journal's end."""
        began = time.monotonic()
        number = self._number + 1
        while os.path.lexists(self.paths.backup(number)):  # another program's file
            number += 1
        data = Checkpoint(state, number, self.journal.end).encode()
        self.check_ownership()
        self.disk.replace(self.paths.backup(number), [data])
        self._number, self._covered = number, self.journal.end.seq
        self._backups[number] = self._size_and_mtime(number)
        self.check_ownership()
        self.disk.replace(self.paths.checkpoint, [data])
        if state.stop:
            write_cache(self.paths, Loaded(state, self.journal.end, number), data)
            self._keep_from_git(state.options)  # the run may have made a repository, or files here
        while len(self._backups) > state.options.keep:
            oldest = next(iter(self._backups))
            if self._backups.pop(oldest) == self._size_and_mtime(oldest):  # it is still ours
                self.disk.remove(self.paths.backup(oldest))
        if len(data) > LARGE_STATE:  # let checkpoints take a tenth of the run at most
            self._large_due_at = began + 10 * (time.monotonic() - began)

    def keep_damaged_files(self, problems: Problems) -> None:
        for path in problems.bad_checkpoints:
            if path.exists():
                self.set_aside(path)
        for path in dict.fromkeys(problems.bad_segments):
            if path.is_file():
                self.disk.replace(self.paths.damaged(path.name), [path.read_bytes()])

    def set_aside(self, path: Path) -> None:
        self.disk.move(path, self.paths.damaged(path.name))

    def tidy(self) -> None:
        """Remove an earlier holder's temporary files, and reserve space for a full disk."""
        for draft in self.paths.drafts() if self._may_have_drafts else ():
            self.disk.remove(draft)
        self.journal.seal()
        with suppress(OSError):
            # Random, so that a filesystem that compresses sets real room aside too.
            self.disk.replace(self._reserve, [os.urandom(RESERVE_BYTES)])

    def close(self) -> None:
        self.journal.close()
        with suppress(OSError):
            self.disk.remove(self._reserve)

    def _keep_from_git(self, options: Options) -> None:
        for folder in filter(Path.is_absolute, (self.paths.dir, Path(options.mirror or ""))):
            keep_from_git(folder, options.root, self.paths.id, self._warn)

    def _size_and_mtime(self, number: int) -> tuple[int, int] | None:
        with suppress(OSError):
            stat = self.paths.backup(number).stat()
            return stat.st_size, stat.st_mtime_ns
        return None


@asynccontextmanager
async def hold_lease(
    paths: AgentPaths,
    disk: Disk,
    seconds: float,
    stop: StopRequest,
    announce: Callable[[str], None],
) -> AsyncIterator[Lease]:
    """Hold the agent's lease. Its folder is made if need be, and removed if it stays empty."""
    lease, announce = Lease(paths, seconds), cache(announce)  # each text once

    def while_waiting() -> None:
        stop.check()
        if holder := lease.watched:
            announce(f"Held by {holder}; watching it for {holder.duration:g} s.")

    def release() -> None:
        if lease.token:
            lease.release()
            note_change(paths)
        remove_if_empty(paths.folder)

    try:
        await threads.run_to_end(lambda: disk.make_folder(paths.folder))
        await lease.take(while_waiting)
        note_change(paths)
        yield lease
    finally:
        await threads.run_to_end(release)
