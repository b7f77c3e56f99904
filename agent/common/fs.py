"""Write files so that they survive a power cut, read them with a limit, and take lock files.

What is made here is private to its owner by default.
"""

import asyncio
import errno
import io
import json
import math
import os
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import SoftFileLease, Timeout

from agent.common import threads
from agent.common.errors import UsageError, cannot_read, not_utf8

PathLike = str | os.PathLike[str]
# On macOS too, Python's fsync is the plain call; docs/guarantees.md has what follows from that.
_sync_data = getattr(os, "fdatasync", os.fsync)
# Another user's file, a read-only folder, an owner with no id here, or a file that is a mount.
_IRREPLACEABLE = (
    errno.EPERM,
    errno.EACCES,
    errno.EROFS,
    errno.EINVAL,
    errno.ENOTSUP,
    errno.EBUSY,
)
EMPTY_SECONDS = 2  # after which an empty lock file counts as abandoned


class Disk:
    """Performs file operations, and is passed in so that a test can fail each one in turn."""

    def create(self, path: Path, mode: int = 0o600) -> int:
        """Open a file that must not exist yet."""
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)

    def append(self, path: Path, data: bytes) -> None:
        with naming(path), self.closing(os.open(path, os.O_WRONLY | os.O_APPEND)) as descriptor:
            self.write(descriptor, data)
            self.sync(descriptor)

    def write(self, descriptor: int, data: bytes) -> None:
        while data:
            data = data[os.write(descriptor, data) :]

    def sync(self, descriptor: int) -> None:
        _sync_data(descriptor)

    def close(self, descriptor: int) -> None:
        os.close(descriptor)

    def rename(self, source: Path, target: Path) -> None:
        source.replace(target)

    def remove(self, path: Path) -> None:
        path.unlink(missing_ok=True)

    def sync_file(self, path: Path) -> None:
        """Sync the file of another process, which may have died before it could."""
        _sync_path(path)

    def sync_folder(self, folder: Path) -> None:
        _sync_path(folder)

    def make_folder(self, folder: Path, *, exclusive: bool = False) -> None:
        if not exclusive and folder.is_dir():
            return
        self.make_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=not exclusive)
        self.sync_folder(folder.parent)

    def move(self, source: Path, target: Path) -> None:
        """Rename a file or a folder durably. The folder that it goes into is made if need be."""
        self.make_folder(target.parent)
        self.rename(source, target)
        self.sync_folder(target.parent)

    def replace(
        self, path: Path, chunks: Iterable[bytes], mode: int = 0o600, *, like: Path | None = None
    ) -> None:
        """Write a file whole or not at all, with the owner, mode and attributes of `like`."""
        draft = path.with_name(f".{draft_name(path.name)}.{os.urandom(4).hex()}.tmp")
        try:
            with naming(path):
                self.make_folder(path.parent)
                with self.closing(self.create(draft, mode)) as descriptor:
                    for chunk in chunks:
                        self.write(descriptor, chunk)
                    if like:
                        _copy_attributes(like, descriptor)
                    self.sync(descriptor)
                self.rename(draft, path)
                self.sync_folder(path.parent)
        except Exception:
            with suppress(OSError):
                self.remove(draft)
            raise

    def rewrite(self, path: Path, data: bytes) -> None:
        """Change a file's content and nothing else about it.

        The change is atomic where a new file can take its place, and is otherwise made in place.
        Its hard links, which may be anywhere, keep the old content.
        """
        if sys.platform == "linux":  # others have no os.setxattr
            try:
                return self.replace(path, [data], like=path)
            except OSError as error:
                if error.errno not in _IRREPLACEABLE:
                    raise
        if (status := path.stat()).st_nlink > 1:
            return self.replace(path, [data], stat.S_IMODE(status.st_mode))
        with naming(path), self.closing(os.open(path, os.O_WRONLY)) as descriptor:
            size = os.lseek(descriptor, 0, os.SEEK_END)
            try:  # grow it first, so that a full disk leaves the old content
                self.write(descriptor, data[size:])
                self.sync(descriptor)
            except OSError:
                os.ftruncate(descriptor, size)
                raise
            os.lseek(descriptor, 0, os.SEEK_SET)
            self.write(descriptor, data[:size])
            os.ftruncate(descriptor, len(data))
            self.sync(descriptor)

    @contextmanager
    def closing(self, descriptor: int) -> Iterator[int]:
        try:
            yield descriptor
        finally:
            self.close(descriptor)


class Lock:
    """Locks with a file, which needs no flock and can be taken from a holder that was killed."""

    def __init__(self, path: Path, seconds: float) -> None:
        self.lease = SoftFileLease(path, lease_duration=seconds, mode=0o600, thread_local=False)
        self._path = path
        self._empty_since: float | None = None

    @contextmanager
    def held(self, wait_seconds: float = math.inf, busy: Exception | None = None) -> Iterator[None]:
        """Block until the lock is ours. Raise `busy` if that takes more than `wait_seconds`."""
        deadline = time.monotonic() + wait_seconds
        while not self.try_to_take():
            if busy and time.monotonic() > deadline:
                raise busy
        try:
            yield
        finally:
            self.release()

    async def take(self, while_waiting: Callable[[], object] = lambda: None) -> None:
        """Wait until the lock is ours. The caller must release it, even after a cancellation."""
        is_contended = False
        while not await threads.run_to_end(self.try_to_take, may_wait=is_contended):
            is_contended = True
            while_waiting()
            await asyncio.sleep(0.05)

    def try_to_take(self) -> bool:
        try:
            self.lease.acquire(timeout=0.05, poll_interval=0.005)
        except Timeout:
            self._break_if_left_empty()
            return False
        return True

    def release(self) -> None:
        with suppress(OSError):
            self.lease.release()

    def _break_if_left_empty(self) -> None:
        """Break a lock whose holder died before it wrote the file: filelock would wait on."""
        since, self._empty_since = self._empty_since or time.monotonic(), None
        with suppress(FileNotFoundError):
            if self._path.stat().st_size == 0:
                if time.monotonic() - since < EMPTY_SECONDS:
                    self._empty_since = since
                else:
                    self.lease.force_break()


def read_bytes(path: Path, most_bytes: int) -> bytes:
    """Read a person's file, or raise UsageError. The limit also ends an endless device or pipe."""
    try:
        with naming(path), path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise cannot_read(error) from None
    if len(data) > most_bytes:
        limit = f"{most_bytes / 1e6:g} MB" if most_bytes >= 1e6 else f"{most_bytes / 1e3:g} kB"
        raise UsageError(f"{path} is over the limit of {limit}.")
    return data


def read_text(path: Path, most_bytes: int) -> str:
    """Read a person's text file with any line endings, or raise UsageError."""
    try:
        return io.StringIO(decoded(read_bytes(path, most_bytes)), newline=None).read()
    except UnicodeDecodeError:
        raise not_utf8(path) from None


def decoded(data: bytes, errors: str = "strict") -> str:
    """Decode UTF-8, or the UTF-16 that Excel and PowerShell write."""
    return data.decode(json.detect_encoding(data), errors)


def read_quickly(path: str) -> bytes:
    """Read one of our own small files. `--list` reads thousands, and pathlib doubles the cost."""
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        return file.readall()


def start_of(path: PathLike, size: int = 4096) -> bytes:
    """Read the first bytes of a file, or none if it is no regular file or cannot be read."""
    with suppress(OSError):
        if Path(path).is_file():  # a pipe would block
            with Path(path).open("rb") as file:
                return file.read(size)
    return b""


def checkout_of(folder: Path) -> Path | None:
    """Return the top of the git checkout that this folder is in, if it is in one."""
    return next((one for one in (folder, *folder.parents) if os.path.lexists(one / ".git")), None)


def folders_from_checkout(folder: Path) -> list[Path]:
    """List the folders from the top of this folder's checkout, if it has one, down to it."""
    top = checkout_of(folder) or folder
    return [one for one in (*reversed(folder.parents), folder) if one.is_relative_to(top)]


def is_recent(ctime_ns: int) -> bool:
    """Return whether a file changed so lately that another change could leave its times alone."""
    tick = 50_000_000 if ctime_ns % 1_000_000_000 else 2_000_000_000  # some count whole seconds
    return time.time_ns() - ctime_ns < tick


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Add the path to an OSError, since one from a write or a sync has none."""
    try:
        yield
    except OSError as error:
        error.filename, error.filename2 = str(path), None
        raise


def draft_name(name: str) -> str:
    """Return the part of a file's name that its temporary file has."""
    return name if len(os.fsencode(name)) <= 200 else name[:50]


def _copy_attributes(source: Path, descriptor: int) -> None:
    """Copy the owner, mode and ACLs. Unlike shutil.copystat, fail if one cannot be copied."""
    status = source.stat()
    os.fchown(descriptor, status.st_uid, status.st_gid)
    wanted, inherited = _extended_attributes(source), _extended_attributes(descriptor)
    for name in inherited.keys() - wanted.keys():
        os.removexattr(descriptor, name)
    for name, value in wanted.items() - inherited.items():
        os.setxattr(descriptor, name, value)
    os.fchmod(descriptor, stat.S_IMODE(status.st_mode))


def _extended_attributes(file: Path | int) -> dict[str, bytes]:
    try:
        return {name: os.getxattr(file, name) for name in os.listxattr(file)}
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return {}


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with naming(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
