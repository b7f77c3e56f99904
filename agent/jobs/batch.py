"""A command as a cluster job. The same supervisor runs in it, and its folder is still the claim.

So a job that was submitted twice, around a crash, runs once: the second copy finds it claimed.
"""

import asyncio
import json
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from agent import threads
from agent.clock import Clock
from agent.fs import Disk
from agent.jobs.batch_queue import BatchScheduler
from agent.jobs.environment import JobContext
from agent.jobs.folder import JobFolder
from agent.jobs.submission import RefusedError, Submitter
from agent.settings import config_file, env_files
from agent.state.attempt import Job
from agent.state.exits import Exit

LAG = 90  # seconds for which a shared filesystem may not show a node's last write


class BatchExecutor:
    def __init__(
        self,
        name: str,
        agent_folder: Path,
        disk: Disk,
        retry_seconds: float,
        announce: Callable[[str], None],
        clock: Clock,
    ) -> None:
        self._files, self._disk = partial(JobFolder, agent_folder), disk
        self._submitter = Submitter(name, agent_folder / "scheduler")
        self._scheduler = BatchScheduler(self._submitter, retry_seconds, announce, clock)
        self._thread_limit = asyncio.Semaphore(8)

    async def start(self, job: Job, context: JobContext) -> str | None:
        """Submit the job and return its id. If it is refused, that is its exit, and it has none."""
        async with self._thread_limit:
            await threads.run(partial(self._write_order, job, context))
        try:
            return await self._scheduler.submit(job, self._files(job).order, context.env)
        except RefusedError as error:
            refused = Exit(ended="scheduler", detail=f"was refused: {error}")
            await threads.run(partial(self._files(job).end_unstarted, refused))
            return None

    async def wait(self, job: Job) -> Exit:
        files = self._files(job)
        if files.is_packed:
            return files.exit() or Exit(ended="lost")
        if files.is_elsewhere:
            return Exit(ended="elsewhere")
        began, asked = time.monotonic(), set()
        try:
            while not ((exit := files.exit()) and _is_final(exit, files)):
                asked.add(native_id := self._native_id(job))
                files.check_space(age := time.monotonic() - began)
                ending = await self._scheduler.ending(native_id, 0 if exit else age)
                ended = ending is not None and native_id == self._native_id(job)
                if ended and (exit := await threads.run(partial(self._exit_after, job, ending))):
                    break
                await asyncio.sleep(min(0.1 + age / 20, 5))
        finally:
            for native_id in asked:
                self._scheduler.forget(native_id)
        await threads.run(partial(self._tidy, job))
        return exit

    async def cancel(self, job: Job) -> None:
        """End the job. If the scheduler does not answer, the job finds itself cancelled."""
        files, cancelled = self._files(job), Exit(ended="cancelled")
        if files.exit() or files.is_packed or files.is_elsewhere:
            return
        if not await threads.run(partial(files.end_unstarted, cancelled)):
            files.request_cancel()
        for native_id in filter(None, {self._native_id(job), job.native_id}):
            with suppress(TimeoutError):
                await asyncio.wait_for(threads.run(partial(self._submitter.cancel, native_id)), 5)
        if not files.exit():  # the scheduler may kill its supervisor before that can say so
            await threads.run(partial(files.write_exit, cancelled))

    def _write_order(self, job: Job, context: JobContext) -> None:
        order, env, secrets = context
        order = order | {
            "format_version": 1,
            "folder": str(self._files(job).path),
            "secret_names": [name for name, value in env.items() if value in secrets],
            "secret_places": list(_places_of(secrets, Path(order["workspace"]))),
        }
        self._disk.replace(self._files(job).order, [json.dumps(order).encode()])

    def _tidy(self, job: Job) -> None:
        self._files(job).order.unlink(missing_ok=True)
        self._submitter.tidy(job, self._native_id(job))

    def _native_id(self, job: Job) -> str:
        """Return the id of the copy that has claimed the job, or else the recorded id."""
        owner = self._files(job).owner()
        return (owner and owner.native_id) or job.native_id or ""

    def _exit_after(self, job: Job, ending: str | None) -> Exit | None:
        """Return the exit of a job that the scheduler has ended, unless its record may yet come."""
        files = self._files(job)
        if exit := files.exit():
            if _is_final(exit, files) or (exit.ended == "exited" and not ending):
                return exit
            detail = ending or "was cancelled, was preempted or ran out of time"
            exit = exit.model_copy(update={"ended": "scheduler", "detail": detail})
            return files.write_exit(exit)
        if not files.is_claimed and (error := self._submitter.start_error(job)):
            ending = ending or f"could not start: {error}"
        exit = Exit(ended="scheduler", detail=ending) if ending else Exit(ended="lost")
        if not files.is_claimed:
            return files.exit() if files.end_unstarted(exit) else None
        if ending or time.time() - (files.heartbeat() or 0) > LAG:
            return files.write_exit(exit)
        return None


def _is_final(exit: Exit, files: JobFolder) -> bool:
    """After a signal that we did not ask for, only the scheduler knows the cause."""
    by_a_signal = exit.ended == "exited" and not 0 <= (exit.code or 0) <= 128
    return not (by_a_signal or (exit.ended == "cancelled" and not files.is_cancelled))


def _places_of(secrets: list[str], workspace: Path) -> Iterator[tuple[str, int, int]]:
    """Yield the file, length and checksum by which a node finds each secret that is in a file."""
    for path in (config_file(), Path(".env").absolute(), *env_files(workspace)):
        with suppress(OSError):
            data = path.read_bytes() if path.is_file() else b""
            for secret in (one.encode(errors="replace") for one in secrets):
                if secret in data:
                    yield str(path), len(secret), zlib.crc32(secret)
