"""`Worker` runs many agents in one process, as its folder or Temporal schedules them.

Either scheduler takes a `Runner`, and its `run` returns whether any agent is still to go on.
"""

import asyncio
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import replace
from datetime import UTC, datetime
from heapq import heapify, heappop, heappush
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio

from agent.api.agent import Agent
from agent.api.config import as_list, check_callbacks
from agent.api.notify import Notifier
from agent.api.results import Outcome
from agent.api.temporal import checked_address
from agent.api.worker_runs import Pacing, PerAgent, Runner
from agent.common import threads
from agent.common.errors import UsageError, write_failure
from agent.common.fs import PathLike
from agent.state.readiness import NextRun
from agent.store.inbox import Backoff, ChangeReader
from agent.store.layout import AgentPaths, scan
from agent.store.lease import is_held

if TYPE_CHECKING:
    from agent.llm.providers import Model

MOST_AT_ONCE = 1000
TICK_SECONDS = 0.2
HELD_SECONDS = 1  # between two looks at an agent that another process runs
SCAN_SECONDS = 60  # between two checks of every agent, for what the change log has missed
BATCH = 50  # agents that are looked at between two ticks, after a scan
_AT_ONCE = NextRun(at=datetime.fromtimestamp(0, UTC))
_Look = tuple[NextRun, Backoff] | None  # None while another process runs it


class Worker:
    """A worker runs every agent in a folder that can go on. It installs no signal handlers.

    `tools`, `deps`, `model` and `notify` go to every agent, as the keywords of `Agent`. `per_agent`
    takes an agent's id and user, and returns keywords for that one. `on_outcome` gets the end of
    each run, and `on_notice` other messages as text. All three may be async.
    """

    def __init__(
        self,
        dir: PathLike | None = None,
        *,
        concurrency: int = 10,
        tools: Iterable[Callable[..., Any]] = (),
        deps: object = None,
        model: "Model | str | None" = None,
        notify: str | None = None,
        per_agent: PerAgent | None = None,
        temporal: str | None = None,
        mirror: PathLike | None = None,
        no_wait: bool = False,
        trust: bool = False,
        on_outcome: Callable[[Outcome], object] | None = None,
        on_notice: Callable[[str], object] | None = None,
    ) -> None:
        if not (type(concurrency) is int and 1 <= concurrency <= MOST_AT_ONCE):
            raise UsageError(f"concurrency is a whole number from 1 to {MOST_AT_ONCE}.")
        check_callbacks(per_agent=per_agent, on_outcome=on_outcome, on_notice=on_notice)
        if not all(map(callable, tools := as_list(tools))):
            raise UsageError("A worker's tools are functions. An agent remembers its own files.")
        self._temporal = None if temporal == "off" else checked_address(temporal)
        if mirror is not None and not self._temporal:
            raise UsageError("A worker's mirror needs temporal. An agent remembers its own.")
        if no_wait and self._temporal:
            raise UsageError("no_wait (--no-wait) does not go with temporal.")
        config = Agent(dir=dir, model=model, notify=notify, mirror=mirror, trust=trust)._config
        config.settings.check_trust()
        if config.notify:
            Notifier(config.notify)  # a wrong URL would hold back every agent
        url = None if mirror == "off" else config.options.get("mirror")
        keywords = {"tools": tools, "deps": deps, "model": model, "notify": notify, "mirror": url}
        queue = config.settings.stayer_temporal_queue if self._temporal else None
        callbacks = (per_agent, on_outcome, on_notice)
        self._runner = Runner(config.dir, queue, concurrency, config.settings, keywords, *callbacks)
        self._no_wait, self._is_running = no_wait, False

    def run(self) -> int:
        """Run until `interrupt` or, with `no_wait`, until idle. Returns the exit code.

        KeyboardInterrupt drains it, and is then raised again.
        """
        return threads.run_loop(self.arun, self.interrupt)

    async def arun(self) -> int:
        """Run as `run` does, on the caller's event loop. Cancelling this drains the worker."""
        if self._is_running:
            raise UsageError("This Worker is running already.")
        self._is_running, work = True, asyncio.create_task(self._work())
        try:
            has_more = await asyncio.shield(work)
            if stop := self._runner.stop.stop:
                return stop.exit_code
            return 75 if has_more else 0
        finally:
            await self._drain(work)
            self._runner, self._is_running = replace(self._runner), False  # with no stop or run

    def interrupt(self, signal_number: int = signal.SIGINT) -> None:
        """Drain: queue the running agents for another worker. A second call cuts off their tools.

        It is safe to call from any thread or signal handler.
        """
        self._runner.drain(signal_number)

    async def _work(self) -> bool:
        try:
            if not self._temporal:
                return await FolderScheduler(self._runner, no_wait=self._no_wait).run()
            from agent.api.temporal_worker import TemporalScheduler

            return await TemporalScheduler(self._runner, self._temporal).run()
        except OSError as error:
            raise write_failure(error) from None

    async def _drain(self, work: "asyncio.Task[bool]") -> None:
        """Drain the work. Each cancellation counts as a signal, except an anyio scope's repeats."""
        with anyio.CancelScope(shield=True):
            while not work.done():
                self._runner.drain()
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([work])


class FolderScheduler:
    """This runs a folder's agents as they fall due, and keeps few numbers on those that wait."""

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
                if is_held(AgentPaths(self._dir, name)):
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
