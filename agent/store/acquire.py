"""Wait for an agent's lease, and say why the wait is long."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from agent import threads
from agent.fs import Disk
from agent.stopping import StopRequest
from agent.store.changes import note_change
from agent.store.layout import Home
from agent.store.lease import Lease
from agent.store.ownership import remove_if_empty


@asynccontextmanager
async def hold_lease(
    home: Home, disk: Disk, seconds: float, stop: StopRequest, announce: Callable[[str], None]
) -> AsyncIterator[Lease]:
    """In the agent's folder, which is made if need be, and removed again if it stays empty."""
    lease = Lease(home, seconds)

    def release() -> None:
        if lease.token:
            lease.release()
            note_change(home)
        remove_if_empty(home.folder)

    try:
        await threads.run_to_end(lambda: disk.make_folder(home.folder))
        await _take(lease, stop, announce)
        note_change(home)
        yield lease
    finally:
        await threads.run_to_end(release)


async def _take(lease: Lease, stop: StopRequest, announce: Callable[[str], None]) -> None:
    announced, run = False, threads.run_to_end
    while not await run(lease.try_to_take):
        stop.check()
        if lease.watched and not announced:
            # Each attempt now sleeps, which would hold up other agents' disk work.
            announced, run = True, threads.run_blocking_write
            announce(f"Held by {lease.watched}; watching it for {lease.watched.duration:g} s.")
        await asyncio.sleep(0.05)
