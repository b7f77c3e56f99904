"""One connection pool for all the agents on an event loop that have the same network settings."""

import asyncio
import os
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from agent import threads

if TYPE_CHECKING:
    from agent.llm.http_client import Client, Pool

_CERTIFICATE_SETTINGS = ("SSL_CERT_FILE", "SSL_CERT_DIR", "SSLKEYLOGFILE")


class SharedPool:
    """Built in a thread for its first user, and closed when its last user releases it."""

    def __init__(self, certificate_settings: object) -> None:
        self._users = 0
        self._pool = threads.run(partial(_build, certificate_settings))

    @classmethod
    def acquire(cls) -> "SharedPool":
        certificates = tuple(map(os.environ.get, _CERTIFICATE_SETTINGS))
        proxies = {(n, os.environ.get(n)) for n in os.environ if n.lower().endswith("_proxy")}
        key = (asyncio.get_running_loop(), certificates, frozenset(proxies))
        shared = _pools.get(key)
        if shared is None or not shared._users:
            shared = _pools[key] = cls(certificates)
        shared._users += 1
        return shared

    async def client(self, headers: dict[str, str]) -> "Client":
        pool = await asyncio.shield(self._pool)  # other agents wait for it too
        from agent.llm.http_client import Client

        return Client(pool, headers)

    async def release(self) -> None:
        self._users -= 1
        # A pool that is still being built has no connection to close.
        if not self._users and not self._pool.cancel() and not self._pool.exception():
            await self._pool.result().close()


_pools: WeakValueDictionary[object, SharedPool] = WeakValueDictionary()


def _build(certificate_settings: object) -> "Pool":
    from agent.llm.http_client import Pool

    return Pool(certificate_settings)
