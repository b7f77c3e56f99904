"""A command on this machine, under a supervisor that outlives the runner."""

import asyncio
import errno
import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from agent.common import threads
from agent.common.settings import command_environment
from agent.jobs import supervisor
from agent.state.attempt import Exit, Job
from agent.store.job_files import JobFolder

SUPERVISOR = (sys.executable, "-I", "-S", "-X", "utf8", supervisor.__file__)
TRIES = 3
SHORT_COMMAND = 0.1  # seconds for which a command's end is awaited on its socket, and not polled
IDLE_SECONDS = 2


class LocalExecutor:
    def __init__(self, agent_folder: Path) -> None:
        self._files = partial(JobFolder, agent_folder)
        self._fork_client = ForkClient()
        self._orphaned, self._killing = set[str](), asyncio.Lock()

    async def start(
        self, job: Job, order: dict[str, Any], env: dict[str, str], secrets: list[str]
    ) -> None:
        await self._fork_client.start(order | {"env": env, "secrets": secrets})

    async def wait(self, job: Job) -> Exit:
        files, began = self._files(job), time.monotonic()
        while not (exit := files.exit()) and files.has_supervisor():
            files.check_space(waited := time.monotonic() - began)
            # Often at first, so that a short command is not kept waiting.
            await asyncio.sleep(min(0.002 + waited / 20, 0.25))
        exit = exit or files.exit() or Exit(ended="lost")  # a supervisor writes it, and then ends
        if not files.is_claimed and await threads.run(partial(_runs_for_another_copy, job.name)):
            return Exit(ended="elsewhere")
        if exit.ended != "exited":
            await asyncio.shield(self._kill_orphans(job.name))
        return exit

    async def cancel(self, job: Job) -> None:
        """Its supervisor ends the command and all that it started, on any host."""
        files = self._files(job)
        if files.is_claimed and not files.exit():
            files.request_cancel()
            with suppress(TimeoutError):
                await asyncio.wait_for(self.wait(job), 5)

    async def close(self) -> None:
        await self._fork_client.close()

    async def _kill_orphans(self, name: str) -> None:
        """Kill what has outlived the job. Jobs that end together share a pass over processes."""
        self._orphaned.add(name)
        async with self._killing:
            if name in self._orphaned:
                names, self._orphaned = self._orphaned, set()
                await threads.run(partial(_kill_processes_of, names))


def _runs_for_another_copy(name: str) -> bool:
    """Whether a supervisor of this job runs, going by the working directory of each process."""
    folders = (process.info["cwd"] or "" for process in psutil.process_iter(["cwd"]))
    return any(path.name == name and path.is_dir() for path in map(Path, folders))


def _kill_processes_of(jobs: set[str]) -> None:
    """Kill by the variable STAYER_JOB, which finds those that have left the job's session too."""
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get("STAYER_JOB") in jobs:
                process.kill()


# MERGED: Forks supervisors from one small process, which costs far less than a new Python each.
# All agents in a process share it, and it runs only while one of them is starting commands.


class ForkServer:
    """The process. Its methods block, and may be called from any thread."""

    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self.clients: set[object] = set()
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def connect(self, broken: socket.socket | None = None) -> socket.socket:
        with self._lock:
            if self._running and self._running[1] is broken:
                self._stop()
            if self._running is None:
                channel, theirs = socket.socketpair()
                channel.setblocking(False)
                with theirs:
                    process = subprocess.Popen(
                        [*SUPERVISOR, "--fork-server", os.urandom(8).hex()],
                        env=command_environment(),
                        cwd="/",
                        stdin=theirs.fileno(),
                        stdout=subprocess.DEVNULL,
                        stderr=subprocess.DEVNULL,
                        start_new_session=True,
                    )
                self._running = process, channel
            return self._running[1]

    def stop_if_unused(self) -> None:
        with self._lock:
            if not self.clients:
                self._stop()

    def _stop(self) -> None:
        if self._running:
            (process, channel), self._running = self._running, None
            with suppress(OSError):  # closing is not enough if a tool's fork has a copy
                channel.shutdown(socket.SHUT_RDWR)
            channel.close()
            process.wait()


SERVER = ForkServer()


class ForkClient:
    """One run's use of the server."""

    def __init__(self) -> None:
        self._channel: socket.socket | None = None
        self._connecting, self._descriptor_limit = asyncio.Lock(), asyncio.Semaphore(32)
        self._starting = 0
        self._idle: asyncio.TimerHandle | None = None

    async def start(self, order: dict[str, object]) -> None:
        """Hand over an order, and return once a supervisor has the job."""
        self._starting += 1
        if self._idle:
            self._idle.cancel()
        try:
            async with self._descriptor_limit:
                code = await self._deliver(order)
        finally:
            self._starting -= 1
            if not self._starting:
                self._idle = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._release)
        if code is None:
            raise OSError(errno.ECHILD, "Its supervisor could not be started", order["folder"])
        if code:
            raise OSError(code, os.strerror(code), order["folder"])

    async def close(self) -> None:
        if self._idle:
            self._idle.cancel()
        if self in SERVER.clients:
            await self._release()

    def _release(self) -> "asyncio.Future[None]":
        self._channel = None
        SERVER.clients.discard(self)
        return threads.run(SERVER.stop_if_unused)

    async def _deliver(self, order: dict[str, object]) -> int | None:
        """Send an order, and return the supervisor's answer: 0 or an errno."""
        import tenacity  # --show imports this module, and starts no command

        data, channel = json.dumps(order).encode(), None
        async for attempt in tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(ConnectionError),
            stop=tenacity.stop_after_attempt(TRIES),
            retry_error_callback=lambda _: None,
        ):
            channel = await self._connect(broken=channel)
            with attempt:  # a Ctrl+C can kill the server before it has detached
                return await _send(channel, data)
        return None

    async def _connect(self, broken: socket.socket | None) -> socket.socket:
        async with self._connecting:
            if self._channel is None or self._channel is broken:
                SERVER.clients.add(self)
                self._channel = await threads.run(lambda: SERVER.connect(broken))
            return self._channel


async def _send(channel: socket.socket, data: bytes) -> int:
    loop = asyncio.get_running_loop()
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            while not _pass_descriptor(channel, theirs):
                await asyncio.sleep(0.01)
        ours.setblocking(False)
        await loop.sock_sendall(ours, data + b"\n")
        if not (answer := await loop.sock_recv(ours, 1)):
            raise ConnectionError
        with suppress(TimeoutError, ConnectionError):
            async with asyncio.timeout(SHORT_COMMAND):
                await loop.sock_recv(ours, 1)
        return answer[0]


def _pass_descriptor(channel: socket.socket, passed: socket.socket) -> bool:
    """Pass a socket to the server. Returns False while the server's queue is full."""
    if channel.fileno() < 0:  # another client has replaced a dead server
        raise ConnectionError
    try:
        return bool(socket.send_fds(channel, [b"."], [passed.fileno()]))
    except BlockingIOError:
        return False
