"""Wait for an agent's lease, and say why the wait is long."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import cache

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
    """Hold the agent's lease. Its folder is made if need be, and removed if it stays empty."""
    lease, announce = Lease(home, seconds), cache(announce)  # each text once

    def while_waiting() -> None:
        stop.check()
        if holder := lease.watched:
            announce(f"Held by {holder}; watching it for {holder.duration:g} s.")

    def release() -> None:
        if lease.token:
            lease.release()
            note_change(home)
        remove_if_empty(home.folder)

    try:
        await threads.run_to_end(lambda: disk.make_folder(home.folder))
        await lease.take(while_waiting)
        note_change(home)
        yield lease
    finally:
        await threads.run_to_end(release)
