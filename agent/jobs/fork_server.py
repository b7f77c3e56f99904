"""Forks supervisors from one small process, which costs far less than a new Python each."""

import asyncio
import errno
import json
import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from agent.jobs import supervisor
from agent.settings import command_environment

SUPERVISOR = (sys.executable, "-I", "-S", "-X", "utf8", supervisor.__file__)
TRIES = 3
SHORT_COMMAND = 0.1  # seconds; its end is heard at once, and a longer one's is looked for


class ForkServer:
    def __init__(self) -> None:
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._few_descriptors = asyncio.Semaphore(32)

    async def start(self, folder: Path, order: dict[str, object]) -> None:
        """Returns once a supervisor has the job."""
        data = json.dumps({**order, "folder": str(folder), "env": command_environment()}).encode()
        async with self._few_descriptors:
            for _ in range(TRIES):  # a Ctrl+C can catch the nursery before it has detached
                with suppress(ConnectionError):
                    if code := await self._hand_over(data):
                        raise OSError(code, os.strerror(code), str(folder))
                    return
        raise OSError(errno.ECHILD, "Its supervisor could not be started", str(folder))

    def close(self) -> None:
        if self._running:
            (process, channel), self._running = self._running, None
            with suppress(OSError):  # closing is not enough if a tool's fork has a copy
                channel.shutdown(socket.SHUT_RDWR)
            channel.close()
            process.wait()

    async def _hand_over(self, data: bytes) -> int:
        loop = asyncio.get_running_loop()
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                socket.send_fds(self._channel(), [b"."], [theirs.fileno()])
            ours.setblocking(False)
            await loop.sock_sendall(ours, data + b"\n")
            if not (answer := await loop.sock_recv(ours, 1)):
                raise ConnectionError
            with suppress(TimeoutError, ConnectionError):
                async with asyncio.timeout(SHORT_COMMAND):
                    await loop.sock_recv(ours, 1)
            return answer[0]

    def _channel(self) -> socket.socket:
        if self._running and self._running[0].poll() is not None:
            self.close()
        if self._running is None:
            channel, theirs = socket.socketpair()
            with theirs:
                process = subprocess.Popen(
                    [*SUPERVISOR, "--nursery", os.urandom(8).hex()],
                    env=command_environment(),
                    cwd="/",
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                )
            self._running = process, channel
        return self._running[1]
