"""Record events for an agent that is not running, here and in its mirror."""

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, replace

from agent.backends import Backends
from agent.jobs.runner import cancel_all
from agent.mirror.sync import Announce, Mirror, mirror_of
from agent.runtime import EventLog, end_of_work, repairs
from agent.settings import Settings
from agent.state import events as ev
from agent.state.attempt import Job
from agent.state.clean import Cleaner
from agent.state.next_run import is_stopped
from agent.stopping import STOPPED, StopRequest
from agent.store.acquire import hold_lease
from agent.store.catalog import must_load
from agent.store.layout import Home
from agent.store.lease import Lease
from agent.store.recovery import Loaded, audit
from agent.store.writer import Writer


@dataclass(frozen=True)
class OpenAgent:
    home: Home
    loaded: Loaded
    lease: Lease
    mirror: Mirror | None
    backends: Backends
    warn: Callable[[str], object]

    async def append(self, cleaner: Cleaner, *events: ev.Event, cancel: Iterable[Job] = ()) -> None:
        async with self.open_log(cleaner, cancel) as log:
            log.record(*events)

    @asynccontextmanager
    async def open_log(
        self, cleaner: Cleaner, cancel: Iterable[Job] = ()
    ) -> AsyncIterator[EventLog]:
        """An agent that a person has stopped stays stopped, whatever is recorded."""
        home, loaded = self.home, self.loaded
        audit(home, loaded)
        if self.mirror:
            await self.mirror.claim()
        await cancel_all(home.folder, cancel)
        with closing(Writer(home, self.backends.disk, self.lease, loaded, self.warn)) as writer:
            log = EventLog(loaded.state, writer, self.backends.clock, cleaner)
            log.record(*repairs(loaded), *end_of_work(home, loaded.state, self.lease))
            yield log
            if is_stopped(loaded.state) and not is_stopped(log.state) and log.state.stop:
                log.record(ev.Stopped(stop=replace(STOPPED, detail=log.state.stop.detail)))
            await log.write(lambda: writer.keep_damaged_files(loaded.problems))
            await log.checkpoint()
        if self.mirror:
            await self.mirror.send(*log.synced())


@asynccontextmanager
async def open_agent(
    home: Home, settings: Settings, backends: Backends, announce: Announce, lease_seconds: float
) -> AsyncIterator[OpenAgent]:
    stop, disk = StopRequest(), backends.disk

    def notice(text: str) -> None:
        announce(text, ev.Notice)

    async with hold_lease(home, disk, lease_seconds, stop, notice) as lease:
        loaded = must_load(home)
        options = loaded.state.options
        mirror = mirror_of(
            home, options.mirror, settings, stop, announce, is_required=bool(options.temporal)
        )
        if mirror and await mirror.catch_up(loaded, disk):
            loaded = must_load(home)
        yield OpenAgent(home, loaded, lease, mirror, backends, notice)
