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
    lease = None

    def release() -> None:
        if lease:
            lease.release()
            note_change(home)
        remove_if_empty(home.folder)

    try:
        await threads.run_to_end(lambda: disk.make_folder(home.folder))
        lease = await take_lease(home, seconds, stop, announce)
        note_change(home)
        yield lease
    finally:
        await threads.run_to_end(release)


async def take_lease(
    home: Home, seconds: float, stop: StopRequest, announce: Callable[[str], None]
) -> Lease:
    lease, announced = Lease(home, seconds), False
    while not await _try_to_take(lease):
        stop.check()
        if lease.watched and not announced:
            announced = True
            announce(f"Held by {lease.watched}; watching it for {lease.watched.duration:g} s.")
        await asyncio.sleep(0.05)
    return lease


async def _try_to_take(lease: Lease) -> bool:
    # With a holder to watch, each attempt sleeps, which would hold up other agents' disk work.
    attempt = (threads.run if lease.watched else threads.run_io)(lease.try_to_take)
    try:
        return await asyncio.shield(attempt)
    except asyncio.CancelledError:
        await asyncio.gather(attempt, return_exceptions=True)  # it may still take the lease
        lease.release()
        raise
