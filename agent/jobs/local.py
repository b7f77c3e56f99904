"""A command on this machine, under a supervisor that outlives the runner."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from agent import threads
from agent.jobs.folder import JobFolder
from agent.jobs.fork_server import ForkClient
from agent.state.attempt import Job
from agent.state.exits import Exit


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
