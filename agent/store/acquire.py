"""Wait for an agent's lease, and say why the wait is long."""

import asyncio
from collections.abc import Callable

from agent.stopping import StopRequest
from agent.store.layout import Home
from agent.store.lease import Lease


async def take_lease(
    home: Home, seconds: float, stop: StopRequest, announce: Callable[[str], None]
) -> Lease:
    lease, announced = Lease(home, seconds), False
    while not lease.try_to_take():
        stop.check()
        if lease.watched and not announced:
            announced = True
            announce(f"Held by {lease.watched}; watching it for {lease.watched.duration:g} s.")
        await asyncio.sleep(0.05)
    return lease
