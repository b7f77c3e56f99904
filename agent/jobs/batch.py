"""A command as a cluster job. The same supervisor runs in it, and its folder is still the claim.

So a job that was submitted twice, around a crash, runs once: the second copy finds it claimed.
"""

import asyncio
import json
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from agent import threads
from agent.fs import Disk
from agent.jobs.folder import Exit, JobFolder, Owner
from agent.jobs.scheduler import Scheduler
from agent.jobs.submission import RefusedError, Submitter
from agent.settings import command_environment, config_file, env_files
from agent.state.model import Job

LAG = 90  # seconds for which a shared filesystem may not show a node's last write


def submitter_for(agent_folder: Path, executor: str) -> Submitter:
    return Submitter(executor, agent_folder / "scheduler")


def _places_of(secrets: list[str], workspace: Path) -> Iterator[tuple[str, int, int]]:
    """A secret that is only in a file: the file, the length and a checksum find it on the node."""
    for path in (config_file(), Path(".env").absolute(), *env_files(workspace)):
        with suppress(OSError):
            data = path.read_bytes() if path.is_file() else b""
            for secret in (one.encode(errors="replace") for one in secrets):
                if secret in data:
                    yield str(path), len(secret), zlib.crc32(secret)


class BatchJob(JobFolder):
    def __init__(self, agent_folder: Path, job: Job) -> None:
        super().__init__(agent_folder, job)
        self._order = agent_folder / "scheduler" / f"{job.name}.json"
        self._submitter = partial(submitter_for, agent_folder, job.executor)

    @property
    def is_running(self) -> bool:
        """Or queued, for all that its folder can tell."""
        was_submitted = bool(self.job.native_id or self.is_claimed)
        return was_submitted and not (self.has_ended or self._is_elsewhere)

    @property
    def _is_elsewhere(self) -> bool:
        """Another copy of the agent submitted it. Here its id may be that of a stranger's job."""
        return bool(self.job.native_id) and not (self._order.exists() or self.is_claimed)

    async def submit(
        self, scheduler: Scheduler, disk: Disk, workspace: Path, secrets: list[str]
    ) -> str | None:
        """None if the scheduler refuses it, which then stands as its end."""
        hidden = [name for name, value in command_environment().items() if value in secrets]
        order = {**self.job.model_dump(), "workspace": str(workspace), "secret_names": hidden}
        order |= {"format_version": 1, "folder": str(self._path)}
        order |= {"secret_places": list(_places_of(secrets, workspace))}
        disk.make_folder(self._path.parent)
        disk.replace(self._order, [json.dumps(order).encode()])
        try:
            return await scheduler.submit(self.job, self._order)
        except RefusedError as error:
            self._close_unstarted(Exit(ended="scheduler", detail=f"was refused: {error}"))
            return None

    async def collect(self, scheduler: Scheduler) -> Exit:
        if self._is_elsewhere:
            return Exit(ended="elsewhere")
        began, asked = time.monotonic(), set()
        try:
            while not ((exit := self._exit()) and self._speaks_for_itself(exit)):
                asked.add(native_id := self._native_id())
                age = time.monotonic() - began
                verdict = await scheduler.verdict(native_id, 0 if exit else age)
                ended = verdict is not None and native_id == self._native_id()
                if ended and (exit := self._after_its_end(verdict or "")):
                    break
                await asyncio.sleep(min(0.1 + age / 20, 5))
        finally:
            for native_id in asked:
                scheduler.forget(native_id)
        self._order.unlink(missing_ok=True)
        scheduler.submitter.tidy(self.job, self._native_id())
        return exit

    async def end(self) -> None:
        """It ends even if the scheduler does not answer: it finds itself cancelled, or claimed."""
        if self.has_ended or self._is_elsewhere:
            return
        if not self._close_unstarted(Exit(ended="cancelled")):
            (self._path / "cancel").touch(0o600)
        for native_id in filter(None, {self._native_id(), self.job.native_id}):
            with suppress(TimeoutError):
                cancelling = threads.run(partial(self._submitter().cancel, native_id))
                await asyncio.wait_for(cancelling, 5)
        if not self.has_ended:  # the scheduler may kill its supervisor before that can say so
            self._write(Exit(ended="cancelled"))

    def _exit(self) -> Exit | None:
        return self._read("exit.json", Exit)

    def _native_id(self) -> str:
        """Of the copy that has claimed the job, if one has."""
        owner = self._read("owner.json", Owner)
        return (owner and owner.native_id) or self.job.native_id or ""

    def _speaks_for_itself(self, exit: Exit) -> bool:
        by_a_signal = exit.ended == "exited" and not 0 <= (exit.code or 0) <= 128
        unasked = exit.ended == "cancelled" and not (self._path / "cancel").exists()
        return not (by_a_signal or unasked)

    def _after_its_end(self, verdict: str) -> Exit | None:
        """None while its record may yet come."""
        if exit := self._exit():
            if self._speaks_for_itself(exit) or (exit.ended == "exited" and not verdict):
                return exit
            detail = verdict or "was cancelled, was preempted or ran out of time"
            return self._write(exit.model_copy(update={"ended": "scheduler", "detail": detail}))
        if not self.is_claimed and (complaint := self._submitter().complaint(self.job)):
            verdict = verdict or f"could not start: {complaint}"
        exit = Exit(ended="scheduler", detail=verdict) if verdict else Exit(ended="lost")
        if not self.is_claimed:
            return self._exit() if self._close_unstarted(exit) else None
        if verdict or time.time() - self._path.stat().st_mtime > LAG:
            return self._write(exit)
        return None

    def _close_unstarted(self, exit: Exit) -> bool:
        """Claim the job ourselves, so that no copy of it in the queue can run."""
        try:
            Disk().make_folder(self._path, exclusive=True)
        except FileExistsError:
            return False
        for name in ("output.txt", "cancel"):
            (self._path / name).touch(0o600)
        self._write(exit.model_copy(update={"started": False}))
        return True

    def _write(self, exit: Exit) -> Exit:
        record = {"format_version": 1, **exit.model_dump()}
        Disk().replace(self._path / "exit.json", [json.dumps(record).encode()])
        return exit
