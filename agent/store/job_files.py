"""Read and pack the files that a job leaves.

Making jobs/NAME/ claims the job, and so does the packed file that replaces it. That file is synced
before the folder is removed, so a reader that looks in the folder first finds one of the two.
"""

import errno
import json
import os
import shutil
import stat
import time
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

import psutil
from pydantic import BaseModel

from agent.common.fs import Disk, PathLike
from agent.common.output import PACKED, command_excerpt, open_output, output_name
from agent.state.attempt import Exit, Job

LARGEST_PACKED = 250_000  # bytes of output; beside more, the folder is not worth a copy
# These two are part of the folder's format. The supervisor, which is a script, has them too.
HEARTBEAT = 2  # seconds
NO_SPACE = 0o400  # the mode of owner.json while the exit record cannot be written
SILENCE = 10 * HEARTBEAT  # after which a supervisor that we cannot see counts as gone
CLOCK_SKEW = 3600

M = TypeVar("M", bound=BaseModel)


class JobOwner(BaseModel):
    """Identifies the supervisor that has claimed a job."""

    host: str
    boot_id: str
    pid: int
    token: str = ""  # its last argument
    native_id: str | None = None  # of the cluster job that it runs in


class JobFolder:
    def __init__(self, agent_folder: Path, job: Job) -> None:
        self.path = agent_folder / f"jobs/{job.name}"
        self._packed = self.path.with_suffix(PACKED)
        self._agent_folder, self._job = agent_folder, job
        self._beat, self._beat_seen_at = 0.0, time.monotonic()

    @property
    def order(self) -> Path:
        """Return the file that tells a cluster job's supervisor what to run."""
        return self._agent_folder / f"scheduler/{self._job.name}.json"

    @property
    def is_elsewhere(self) -> bool:
        """Return whether another copy of the agent submitted the job, so its id means nothing."""
        return bool(self._job.native_id) and not (self.order.exists() or self.is_claimed)

    @property
    def is_claimed(self) -> bool:
        return self.path.exists() or self.is_packed

    @property
    def is_packed(self) -> bool:
        return os.access(self._packed, os.F_OK)

    @property
    def is_tiny(self) -> bool:
        """Return whether the job is packed into one disk block, and so needs no thread to read."""
        return self.is_packed and self._packed.stat().st_size <= 4096

    @property
    def is_cancelled(self) -> bool:
        return (self.path / "cancel").exists()

    def ended_at(self) -> float:
        """Return the latest time at which the job can have ended, or 0 if it never began here."""
        if (exit := self.exit()) and exit.output_crc is not None:
            paths, margin = [self.path / "exit.json", self._packed], 0
        else:
            paths, margin = [self.path / "owner.json"], 2 * HEARTBEAT
        for path in paths:
            with suppress(OSError):
                return path.stat().st_mtime + margin
        return 0

    def exit(self) -> Exit | None:
        return _read(f"{self.path}/exit.json", Exit) or _read(self._packed, Exit)

    def check_space(self, waited: float) -> None:
        """Raise OSError if the command has ended, and its supervisor cannot write down how."""
        if waited < HEARTBEAT:  # there may be room by now, and it tries again each second
            return
        mode = None
        with suppress(OSError):
            mode = stat.S_IMODE((self.path / "owner.json").stat().st_mode)
        if mode == NO_SPACE and not self.exit():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.path))

    def owner(self) -> JobOwner | None:
        return _read(f"{self.path}/owner.json", JobOwner)

    def heartbeat(self) -> float | None:
        """Return when the supervisor last touched its folder, as it does while it runs."""
        try:
            return self.path.stat().st_mtime
        except FileNotFoundError:
            return None

    def has_supervisor(self) -> bool:
        """Return whether the supervisor is alive, by its pid on this host or else its heartbeat."""
        owner = self.owner()
        if owner and (owner.host, owner.boot_id) == (os.uname().nodename, _boot_id()):
            try:  # a process that merely has the same pid has other arguments
                return psutil.Process(owner.pid).cmdline()[-1] == owner.token
            except (psutil.Error, IndexError, ValueError):
                return False
        if (beat := self.heartbeat()) is None:
            return False
        if beat != self._beat:
            self._beat, self._beat_seen_at = beat, time.monotonic()
        is_long_past = time.time() - beat > CLOCK_SKEW  # a short --no-wait run can tell too
        return time.monotonic() - self._beat_seen_at < SILENCE and not is_long_past

    def request_cancel(self) -> None:
        with suppress(FileNotFoundError):  # it has just been packed
            (self.path / "cancel").touch(0o600)

    def write_exit(self, exit: Exit) -> Exit:
        Disk().replace(self.path / "exit.json", [_encode(exit)])
        return exit

    def end_unstarted(self, exit: Exit) -> bool:
        """Claim the job ourselves, so that no queued copy can run. Return whether we could."""
        try:
            Disk().make_folder(self.path, exclusive=True)
        except FileExistsError:
            return False
        if self.is_packed:
            shutil.rmtree(self.path, ignore_errors=True)
            return False
        for name in ("output.txt", "cancel"):
            (self.path / name).touch(0o600)
        self.write_exit(exit.model_copy(update={"started": False}))
        return True

    def pack(self, exit: Exit, disk: Disk) -> None:
        """Replace the folder with one file. It stays if the output is large or may still grow."""
        if exit.started and exit.output_crc is None:
            return
        with suppress(OSError):  # on a full disk, say; the folder is as good a record
            if self.is_packed:  # by a run that may have died before its sync
                disk.sync_folder(self.path.parent)
            else:
                with (self.path / "output.txt").open("rb") as file:
                    output = file.read(LARGEST_PACKED + 1)
                if len(output) > LARGEST_PACKED or zlib.crc32(output) != (exit.output_crc or 0):
                    return
                disk.replace(self._packed, [_encode(exit) + b"\n" + output])
            for name in ("exit.json", "output.txt", "owner.json", "cancel"):
                disk.remove(self.path / name)
            self.path.rmdir()

    def output(self, exit: Exit, limit: int, head_share: float) -> str:
        name = output_name(self._job.name)
        with suppress(FileNotFoundError), open_output(self._agent_folder, name) as file:
            crc = 0
            while chunk := file.read(1 << 20):
                crc = zlib.crc32(chunk, crc)
            if exit.output_crc in (None, crc):
                return command_excerpt(file, name, range(file.tell()), limit, head_share)
        return f"[The output, {name}, is missing or damaged.]"


def is_running(agent_folder: Path, job: Job) -> bool:
    """Return whether a job is running or queued. A cluster job is judged by its files alone."""
    files = JobFolder(agent_folder, job)
    if job.executor == "local":
        return files.path.exists() and not files.exit() and files.has_supervisor()
    was_submitted = bool(job.native_id or files.is_claimed)
    return was_submitted and not (files.exit() or files.is_packed or files.is_elsewhere)


@cache
def _boot_id() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""


def _encode(exit: Exit) -> bytes:
    return json.dumps({"format_version": 1, **exit.model_dump()}).encode()


def _read(path: PathLike, kind: type[M]) -> M | None:
    try:
        with open(path, "rb") as file:  # noqa: PTH123 (polled, and a Path costs more than the read)
            return kind.model_validate_json(file.readline())
    except (OSError, ValueError):
        return None
