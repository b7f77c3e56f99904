"""A command on this machine, under a supervisor that outlives the runner."""

import asyncio
import os
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from agent import threads
from agent.jobs.environment import JobContext
from agent.jobs.folder import JobFolder
from agent.jobs.fork_server import ForkClient
from agent.state.attempt import Job
from agent.state.exits import Exit


class LocalExecutor:
    def __init__(self, agent_folder: Path) -> None:
        self._files = partial(JobFolder, agent_folder)
        self._fork_client = ForkClient()

    async def start(self, job: Job, context: JobContext) -> None:
        order = context.order | {"env": context.env, "secrets": context.secrets}
        await self._fork_client.start(self._files(job).path, order)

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
            await asyncio.wrap_future(_orphans.kill(job.name))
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


def _runs_for_another_copy(name: str) -> bool:
    """A supervisor's working directory is its job's folder."""
    folders = (process.info["cwd"] or "" for process in psutil.process_iter(["cwd"]))
    return any(path.name == name and path.is_dir() for path in map(Path, folders))


class _Orphans:
    """Kills what left a supervisor's session, or outlived it, by its STAYER_JOB variable.

    Jobs that end together share one pass over the processes.
    """

    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._names: set[str] = set()

    def kill(self, name: str) -> "Future[None]":
        with self._lock:
            if not self._names:
                self._next_pass = threads.start(self._pass)
            self._names.add(name)
            return self._next_pass

    def _pass(self) -> None:
        time.sleep(0.02)
        with self._lock:
            names, self._names = self._names, set()
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if process.environ().get("STAYER_JOB") in names:
                    process.kill()


_orphans = _Orphans()
