"""One connection pool for all the agents on an event loop that have the same network settings."""

import asyncio
import os
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from agent import threads
from agent.network import Network

if TYPE_CHECKING:
    from agent.llm.http_client import Pool


class SharedPool:
    """Built in a thread for its first user, and closed when its last user releases it."""

    def __init__(self, network: Network) -> None:
        self._users = 0
        self._pool = threads.run(partial(_build, network))

    @classmethod
    def acquire(cls, network: Network) -> "SharedPool":
        key = (asyncio.get_running_loop(), network, os.environ.get("SSLKEYLOGFILE"))
        shared = _pools.get(key)
        if shared is None or not shared._users:
            shared = _pools[key] = cls(network)
        shared._users += 1
        return shared

    async def built(self) -> "Pool":
        return await asyncio.shield(self._pool)  # other agents wait for it too

    async def release(self) -> None:
        self._users -= 1
        # A pool that is still being built has no connection to close.
        if not self._users and not self._pool.cancel() and not self._pool.exception():
            await self._pool.result().close()


_pools: WeakValueDictionary[object, SharedPool] = WeakValueDictionary()


def _build(network: Network) -> "Pool":
    from agent.llm.http_client import Pool

    return Pool(network)
