"""A command as a cluster job. The same supervisor runs in it, and its folder is still the claim.

So a job that was submitted twice, around a crash, runs once: the second copy finds it claimed.
"""

import asyncio
import json
import math
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from agent import threads
from agent.clock import Clock
from agent.errors import Pause
from agent.fs import Disk
from agent.jobs.dialects import TRANSIENT, Endings
from agent.jobs.folder import JobFolder
from agent.jobs.submission import RefusedError, Submitter
from agent.settings import config_file, env_files
from agent.state.attempt import Job
from agent.state.clean import one_line
from agent.state.exits import Exit

LAG = 90  # seconds for which a shared filesystem may not show a node's last write
SHORTEST_GAP, LONGEST_GAP = 2, 30


def _gap_after(seconds: float) -> float:
    """Return the seconds between two polls of something that has taken this long so far."""
    return min(max(seconds / 10, SHORTEST_GAP), LONGEST_GAP)


class _OutageError(Exception):
    """The scheduler failed to take a job, for a cause that is not the job's."""


class BatchExecutor:
    """A run's use of one scheduler: one query for all its jobs, and retries in an outage."""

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
        self._retry_seconds, self._announce, self._clock = retry_seconds, announce, clock
        self._thread_limit = asyncio.Semaphore(8)
        self._submitting, self._asking = asyncio.Lock(), asyncio.Lock()
        self._watched: set[str] = set()
        self._endings: Endings = {}  # of the jobs that were watched when the last query began
        self._asked_at = -math.inf
        self._failures: dict[str, tuple[float, str]] = {}  # since when, and what was said

    async def start(
        self, job: Job, order: dict[str, Any], env: dict[str, str], secrets: list[str]
    ) -> str | None:
        """Submit the job and return its id. If it is refused, that is its exit, and it has none."""
        async with self._thread_limit:
            await threads.run(partial(self._write_order, job, order, env, secrets))
        try:
            return await self._submit(job, env)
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
                ending = await self._ending(native_id, 0 if exit else age)
                ended = ending is not None and native_id == self._native_id(job)
                if ended and (exit := await threads.run(partial(self._exit_after, job, ending))):
                    break
                await asyncio.sleep(min(0.1 + age / 20, 5))
        finally:
            self._watched -= asked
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

    async def _submit(self, job: Job, env: dict[str, str]) -> str:
        """Submit a job. RefusedError means that the scheduler answers, and refused it twice."""
        import tenacity  # --show imports this module, and never submits

        through_outages = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_OutageError),
            wait=lambda attempt: _gap_after(attempt.idle_for),
            sleep=self._clock.sleep,
        )
        twice = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(RefusedError),
            stop=tenacity.stop_after_attempt(2),
            reraise=True,
        )
        async with self._submitting:
            return await twice(through_outages, self._submit_once, job, env)

    async def _submit_once(self, job: Job, env: dict[str, str]) -> str:
        self._check_deadline("submit")
        order = self._files(job).order
        try:
            native_id = await threads.run(partial(self._submitter.submit, job, order, env))
        except RefusedError as error:
            if TRANSIENT.search(str(error)) or not await self._ask():
                self._note_failure("submit", str(error))
                raise _OutageError from error
            self._failures.pop("submit", None)
            raise
        self._failures.pop("submit", None)
        return native_id

    async def _ending(self, native_id: str, age: float) -> str | None:
        """Say how the scheduler ended a job: "" if it did not, or forgot it. None until then."""
        self._watched.add(native_id)
        async with self._asking:
            if time.monotonic() - self._asked_at >= _gap_after(age):
                await self._ask()
        self._check_deadline("query")
        return self._endings.get(native_id)

    async def _ask(self) -> bool:
        watched = sorted(self._watched)
        try:
            known = await threads.run(partial(self._submitter.query, list(filter(None, watched))))
        except (ValueError, KeyError) as error:
            self._note_failure("query", str(error))
            return False
        finally:
            self._asked_at = time.monotonic()
        self._endings = {name: known.get(name, "") for name in watched}
        if self._failures.pop("query", None):
            self._announce("The scheduler answers again.")
        return True

    def _note_failure(self, kind: str, said: str) -> None:
        if not self._failures:
            self._announce(f"The scheduler failed ({one_line(said, 200)}). Trying again.")
        self._failures.setdefault(kind, (self._clock.now().timestamp(), one_line(said, 200)))

    def _check_deadline(self, kind: str) -> None:
        since, said = self._failures.get(kind, (math.inf, ""))
        if self._clock.now().timestamp() - since >= self._retry_seconds:
            raise Pause("scheduler", f"The scheduler is not answering ({said}). Its jobs go on.")

    def _write_order(
        self, job: Job, order: dict[str, Any], env: dict[str, str], secrets: list[str]
    ) -> None:
        order = order | {
            "format_version": 1,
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
