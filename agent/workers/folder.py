"""Run the agents of a folder as they fall due. Of one that waits, only a few numbers are kept."""

import asyncio
import os
import time
from collections import deque
from contextlib import closing, suppress
from datetime import UTC, datetime
from heapq import heapify, heappop, heappush
from pathlib import Path
from typing import Any

from agent import threads
from agent.errors import UsageError
from agent.state.next_run import NextRun
from agent.store.backoff import Backoff
from agent.store.changes import ChangeReader
from agent.store.layout import Home, scan
from agent.store.lease import is_held
from agent.workers.pacing import Pacing
from agent.workers.runner import Runner

TICK_SECONDS = 0.2
HELD_SECONDS = 1  # between two looks at an agent that another process runs
SCAN_SECONDS = 60  # between two checks of every agent, for what the change log has missed
BATCH = 50  # agents that are looked at between two ticks, after a scan

_AT_ONCE = NextRun(at=datetime.fromtimestamp(0, UTC))
_Look = tuple[NextRun, Backoff] | None  # None while another process runs it


class FolderScheduler:
    def __init__(self, runner: Runner, *, no_wait: bool) -> None:
        self._runner, self._dir, self._no_wait = runner, runner.dir, no_wait
        self._due: dict[str, float] = {}
        self._timers: list[tuple[float, str]] = []  # a heap, with outdated entries
        self._pacing: dict[str, Pacing] = {}
        self._runs: dict[str, asyncio.Task[None]] = {}
        self._changed: set[str] = set()
        self._held: set[str] = set()
        self._scanned: deque[str] = deque()  # whose files differ from those at the scan before
        self._stamps: dict[str, int] = {}
        self._scan: asyncio.Future[list[str]] | None = None
        self._scan_at = self._held_at = 0.0

    async def run(self) -> bool:
        """Run until drained or, with `no_wait`, idle. Returns whether any agent is to go on."""
        with closing(ChangeReader(self._dir)) as changes:
            changes.read()  # it raises if the folder cannot be used
            await self._runner.announce(str(self._dir))
            try:
                await self._serve(changes)
            finally:
                if self._runs and not self._runner.stop.signals:
                    self._runner.drain()
                await asyncio.gather(*self._runs.values())
        return bool(self._due or self._held)

    async def _serve(self, changes: ChangeReader) -> None:
        while not self._runner.stop.signals:
            if names := self._to_look_at(changes):
                for name, look in (await self._look_at(*names)).items():
                    self._plan(name, look)
            self._start_runs()
            if self._no_wait and not (self._scan or self._scanned or self._changed or self._runs):
                return
            await self._tick()

    def _to_look_at(self, changes: ChangeReader) -> set[str]:
        now = time.monotonic()
        with suppress(OSError):  # the scans go on
            if (noted := changes.read()) is None:
                self._scan_at = 0
            self._changed.update(noted or ())
        if self._scan and self._scan.done():
            self._scanned += self._scan.result()
            self._scan = None
        if now >= self._scan_at and not self._scan:
            self._scan, self._scan_at = threads.run(self._changed_on_disk), now + SCAN_SECONDS
        names, self._changed = self._changed, set()
        if now >= self._held_at:
            names, self._held_at = names | self._held, now + HELD_SECONDS
        names.update(self._scanned.popleft() for _ in range(min(BATCH, len(self._scanned))))
        return names - self._runs.keys()

    async def _look_at(self, *names: str) -> dict[str, _Look]:
        def look(name: str) -> _Look:
            with suppress(Exception):  # opening it names the damage
                if is_held(Home(self._dir, name)):
                    return None
            return self._runner.look(name, if_unreadable=_AT_ONCE)

        return await threads.run(lambda: {name: look(name) for name in names})

    def _plan(self, name: str, look: _Look) -> None:
        if look is None:
            self._held.add(name)
        else:
            self._held.discard(name)
        due = self._pacing.get(name, Pacing()).due(*look) if look else None
        if due is None:
            self._due.pop(name, None)
            if look:
                self._pacing.pop(name, None)
        elif due != self._due.get(name):
            self._due[name] = due
            heappush(self._timers, (due, name))
        if len(self._timers) > 2 * len(self._due) + 1000:
            self._timers = [(at, one) for one, at in self._due.items()]
            heapify(self._timers)

    def _next_due(self) -> float | None:
        while self._timers and self._due.get(self._timers[0][1]) != self._timers[0][0]:
            heappop(self._timers)
        return self._timers[0][0] if self._timers else None

    def _has_one_due(self) -> bool:
        return (due := self._next_due()) is not None and due <= time.time()

    def _others_wait(self) -> bool:
        return len(self._runs) >= self._runner.concurrency and self._has_one_due()

    def _start_runs(self) -> None:
        """Start the agents that are due. The one that has been due for longest goes first."""
        while len(self._runs) < self._runner.concurrency and self._has_one_due():
            del self._due[name := heappop(self._timers)[1]]
            self._runs[name] = asyncio.create_task(self._attempt(name))

    async def _attempt(self, name: str) -> None:
        began, pacing = time.time(), self._pacing.get(name, Pacing())
        look = (await self._look_at(name))[name]
        # Another worker may have been quicker.
        if look and (due := pacing.due(*look)) is not None and due <= began:
            await self._runner.run(name, self._others_wait)
            if look := (await self._look_at(name))[name]:
                self._pacing[name] = pacing.after(began, time.time(), look[0])

    async def _tick(self) -> None:
        if not (self._scanned or self._changed):
            work: list[asyncio.Future[Any] | None] = [
                self._runner.stop.next_change(),
                self._scan,
                *self._runs.values(),
            ]
            await asyncio.wait(
                filter(None, work), timeout=TICK_SECONDS, return_when="FIRST_COMPLETED"
            )
        for name in [name for name, run in self._runs.items() if run.done()]:
            self._runs.pop(name).result()
            self._changed.add(name)

    def _changed_on_disk(self) -> list[str]:
        earlier = self._stamps
        try:
            self._stamps = {name: _stamp(self._dir, name) for name in scan(self._dir)}
        except UsageError:  # the folder cannot be read just now
            return []
        changed = [name for name, stamp in self._stamps.items() if stamp != earlier.get(name)]
        return [*changed, *(earlier.keys() - self._stamps.keys())]


def _stamp(dir: Path, name: str) -> int:
    """Return a number that changes with each record, checkpoint, message and lease."""
    times = []
    for ending in ("", ".json", "/journal/head.json", "/inbox"):
        try:
            times.append(os.stat(f"{dir}/{name}{ending}").st_mtime_ns)  # noqa: PTH116
        except OSError:
            times.append(0)
    return hash(tuple(times))
