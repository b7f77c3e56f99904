"""The runner's side of a command: start its supervisor or find it again, and learn its end."""

import asyncio
import os
import signal
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeVar

import psutil
from pydantic import BaseModel

from agent.fs import Disk
from agent.jobs import supervisor
from agent.jobs.fork_server import ForkServer
from agent.state.model import Job

SILENCE = 10 * supervisor.HEARTBEAT  # after which a supervisor that we cannot see counts as gone
CLOCK_SKEW = 3600
TIMED_OUT = 124  # the exit code of timeout(1)

M = TypeVar("M", bound=BaseModel)


class Exit(BaseModel):
    ended: Literal["exited", "timeout", "cancelled", "lost", "scheduler", "elsewhere"]
    detail: str = ""  # what the scheduler did
    code: int | None = None
    seconds: float = 0
    output_crc: int | None = None
    started: bool = True  # a cluster job can end in the queue

    @property
    def cut_off(self) -> bool:
        return self.ended in ("cancelled", "lost", "elsewhere")

    @property
    def ended_early(self) -> bool:
        """By a timeout, a scheduler or a signal, so that any part of its effect may be there."""
        if self.ended == "exited":  # a shell gives 128+n for a child that signal n killed
            code = self.code or 0
            by_signal = code < 0 or 128 < code < 128 + signal.NSIG
            return code == TIMED_OUT or (by_signal and code != 128 + signal.SIGPIPE)
        return self.started

    @property
    def succeeded(self) -> bool:
        return self.ended == "exited" and self.code == 0


class Owner(BaseModel):
    host: str
    boot_id: str
    pid: int
    token: str = ""  # its last argument
    native_id: str | None = None  # of the cluster job that it runs in


class JobFolder:
    def __init__(self, agent_folder: Path, job: Job) -> None:
        self.job = job
        self.output = f"jobs/{job.name}/output.txt"
        self._path = agent_folder / "jobs" / job.name
        self._beat = (0, time.monotonic())

    @property
    def is_claimed(self) -> bool:
        return self._path.exists()

    @property
    def has_ended(self) -> bool:
        return self._read("exit.json", Exit) is not None

    @property
    def is_running(self) -> bool:
        return self.is_claimed and not self.has_ended and self._is_supervised()

    async def launch(
        self, fork_server: ForkServer, disk: Disk, workspace: Path, secrets: list[str]
    ) -> None:
        """Returns once a supervisor has the job."""
        disk.make_folder(self._path.parent)
        order = {**self.job.model_dump(), "workspace": str(workspace), "secrets": secrets}
        await fork_server.start(self._path, order)

    async def wait(self) -> Exit:
        await _until(lambda: self.has_ended or not self._is_supervised())
        if record := self._read("exit.json", Exit):
            if record.ended in ("timeout", "cancelled"):
                await _end_survivors(self.job.name)
            return record
        if not self.is_claimed and self._runs_for_another_copy():
            return Exit(ended="elsewhere")
        await _end_survivors(self.job.name)
        return Exit(ended="lost")

    async def end(self) -> None:
        """End the command and all that it started. Its supervisor does that, on any host."""
        if not self.is_claimed or self.has_ended:
            return
        (self._path / "cancel").touch(0o600)
        with suppress(TimeoutError):
            await asyncio.wait_for(self.wait(), 5)

    def output_is_whole(self, exit: Exit) -> bool:
        crc = 0
        try:
            with (self._path / "output.txt").open("rb") as file:
                while chunk := file.read(1 << 20):
                    crc = zlib.crc32(chunk, crc)
        except FileNotFoundError:
            return False
        return exit.output_crc in (None, crc)

    def _is_supervised(self) -> bool:
        owner = self._read("owner.json", Owner)
        if owner and (owner.host, owner.boot_id) == (os.uname().nodename, supervisor.boot_id()):
            try:  # a process that merely has the same pid has other arguments
                return psutil.Process(owner.pid).cmdline()[-1] == owner.token
            except (psutil.Error, IndexError, ValueError):
                return False
        try:
            beat = self._path.stat().st_mtime_ns
        except FileNotFoundError:
            return False
        if beat != self._beat[0]:
            self._beat = (beat, time.monotonic())
        is_long_past = time.time() - beat / 1e9 > CLOCK_SKEW  # a short --no-wait run can tell too
        return time.monotonic() - self._beat[1] < SILENCE and not is_long_past

    def _runs_for_another_copy(self) -> bool:
        """A supervisor works in its job's folder."""
        folders = (process.info["cwd"] or "" for process in psutil.process_iter(["cwd"]))
        return any(path.name == self.job.name and path.is_dir() for path in map(Path, folders))

    def _read(self, name: str, kind: type[M]) -> M | None:
        try:
            return kind.model_validate_json((self._path / name).read_bytes())
        except (OSError, ValueError):
            return None


_to_end: dict[asyncio.AbstractEventLoop, set[str]] = {}


async def _end_survivors(name: str) -> None:
    """Kill what has left the supervisor's session, or outlived it, by the job's variable.

    Jobs that end together share one pass over the processes.
    """
    loop = asyncio.get_running_loop()
    _to_end.setdefault(loop, set()).add(name)
    try:
        await asyncio.sleep(0.02)
    finally:
        names = _to_end.pop(loop, set())
        for process in psutil.process_iter() if names else ():
            with suppress(psutil.Error, OSError):
                if process.environ().get("STAYER_JOB") in names:
                    process.kill()


async def _until(condition: Callable[[], bool]) -> None:
    """Looks often at first, so that a short command is not kept waiting."""
    began = time.monotonic()
    while not condition():
        await asyncio.sleep(min(0.002 + (time.monotonic() - began) / 20, 0.25))
