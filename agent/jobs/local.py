"""Run commands on this machine, each under a supervisor that outlives the runner."""

import asyncio
import errno
import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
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


class ForkServer:
    """Forks the supervisors from one small process, which costs far less than a new Python each.

    All agents in a process share it, and it runs only while one of them is starting commands. The
    methods block, and may be called from any thread.
    """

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
            _hang_up(channel)
            process.wait()


SERVER = ForkServer()


class LocalExecutor:
    """Starts, awaits and cancels one run's local commands."""

    def __init__(self, agent_folder: Path) -> None:
        self._files = partial(JobFolder, agent_folder)
        self._orphaned, self._killing = set[str](), asyncio.Lock()
        self._channel: socket.socket | None = None  # to the fork server
        self._spares: list[socket.socket] = []  # to supervisors that wait for another job
        self._connecting, self._descriptor_limit = asyncio.Lock(), asyncio.Semaphore(32)
        self._starting = 0
        self._idle: asyncio.TimerHandle | None = None

    async def start(
        self, job: Job, order: dict[str, Any], env: dict[str, str], secrets: list[str]
    ) -> None:
        """Hand over an order, and return once a supervisor has the job."""
        line = json.dumps(order | {"env": env, "secrets": secrets}).encode() + b"\n"
        self._starting += 1
        if self._idle:
            self._idle.cancel()
        try:
            async with self._descriptor_limit:
                code = await self._deliver(line)
        finally:
            self._starting -= 1
            if not self._starting:
                self._idle = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._release)
        if code is None:
            raise OSError(errno.ECHILD, "Its supervisor could not be started", order["folder"])
        if code:
            raise OSError(code, os.strerror(code), order["folder"])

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
        """Ask the job's supervisor, on any host, to end the command and all that it started."""
        files = self._files(job)
        if files.is_claimed and not files.exit():
            files.request_cancel()
            with suppress(TimeoutError):
                await asyncio.wait_for(self.wait(job), 5)

    async def close(self) -> None:
        if self._idle:
            self._idle.cancel()
        if self in SERVER.clients or self._spares:
            await self._release()

    def _release(self) -> "asyncio.Future[None]":
        while self._spares:
            _hang_up(self._spares.pop())
        self._channel = None
        SERVER.clients.discard(self)
        return threads.run(SERVER.stop_if_unused)

    async def _deliver(self, order: bytes) -> int | None:
        """Give an order to a spare supervisor or a new one, and return its answer."""
        while self._spares:
            with suppress(ConnectionError):
                return await self._send(self._spares.pop(), order)
        import tenacity  # --show imports this module, and starts no command

        channel = None
        async for attempt in tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(ConnectionError),
            stop=tenacity.stop_after_attempt(TRIES),
            retry_error_callback=lambda _: None,
        ):
            async with self._connecting:
                if self._channel is None or self._channel is channel:  # which has just failed
                    SERVER.clients.add(self)
                    self._channel = await threads.run(partial(SERVER.connect, channel))
                channel = self._channel
            with attempt:  # a Ctrl+C can kill the server before it has detached
                return await self._send(await _fork_supervisor(channel), order)
        return None

    async def _send(self, connection: socket.socket, order: bytes) -> int:
        """Return the supervisor's answer, 0 or an errno. Keep it as a spare if it is soon free."""
        loop, is_free = asyncio.get_running_loop(), False
        try:
            await loop.sock_sendall(connection, order)
            if not (answer := await loop.sock_recv(connection, 1)):
                raise ConnectionError
            with suppress(TimeoutError, ConnectionError):
                async with asyncio.timeout(SHORT_COMMAND):
                    is_free = bool(await loop.sock_recv(connection, 1))
            return answer[0]
        finally:
            (self._spares.append if is_free else _hang_up)(connection)

    async def _kill_orphans(self, name: str) -> None:
        """Kill what has outlived the job. Jobs that end together share a pass over processes."""
        self._orphaned.add(name)
        async with self._killing:
            if name in self._orphaned:
                names, self._orphaned = self._orphaned, set()
                await threads.run(partial(_kill_processes_of, names))


async def _fork_supervisor(channel: socket.socket) -> socket.socket:
    """Ask the fork server for a supervisor, and return the connection to it."""
    ours, theirs = socket.socketpair()
    with theirs, ExitStack() as on_failure:
        on_failure.enter_context(ours).setblocking(False)
        while channel.fileno() >= 0:  # or else another run has replaced a dead server
            with suppress(BlockingIOError):  # the server's queue is full
                socket.send_fds(channel, [b"."], [theirs.fileno()])
                on_failure.pop_all()
                return ours
            await asyncio.sleep(0.01)
        raise ConnectionError


def _hang_up(connection: socket.socket) -> None:
    with connection, suppress(OSError):  # closing is not enough if a tool's fork has a copy
        connection.shutdown(socket.SHUT_RDWR)


def _runs_for_another_copy(name: str) -> bool:
    """Return whether a supervisor of this job runs, going by the folder of each process."""
    folders = (process.info["cwd"] or "" for process in psutil.process_iter(["cwd"]))
    return any(path.name == name and path.is_dir() for path in map(Path, folders))


def _kill_processes_of(jobs: set[str]) -> None:
    """Kill by the variable STAYER_JOB, which finds those that have left the job's session too."""
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get("STAYER_JOB") in jobs:
                process.kill()
