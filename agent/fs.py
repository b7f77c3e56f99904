"""Writes that survive a power cut. What they make is private to its owner by default."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PathLike = str | os.PathLike[str]

# On macOS too, Python's fsync is the plain call; docs/guarantees.md has what follows from that.
_sync_data = getattr(os, "fdatasync", os.fsync)


class Disk:
    """File operations, passed in so that a test can fail each one in turn."""

    def create(self, path: Path, mode: int = 0o600) -> int:
        """Open a file that must not exist yet."""
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)

    def append(self, path: Path, data: bytes) -> None:
        with naming(path):
            descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
            try:
                self.write(descriptor, data)
                self.sync(descriptor)
            finally:
                self.close(descriptor)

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
        """Of another process, which may have died between its write and its sync."""
        _sync_path(path)

    def sync_folder(self, folder: Path) -> None:
        _sync_path(folder)

    def make_folder(self, folder: Path, *, exclusive: bool = False) -> None:
        if not exclusive and folder.is_dir():
            return
        self.make_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=not exclusive)
        self.sync_folder(folder.parent)

    def replace(self, path: Path, chunks: Iterable[bytes], mode: int = 0o600) -> None:
        """Write a file whole or not at all."""
        draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
        try:
            with naming(path):
                self.make_folder(path.parent)
                descriptor = self.create(draft, mode)
                try:
                    for chunk in chunks:
                        self.write(descriptor, chunk)
                    self.sync(descriptor)
                finally:
                    self.close(descriptor)
                self.rename(draft, path)
                self.sync_folder(path.parent)
        except OSError:
            with suppress(OSError):
                self.remove(draft)
            raise


def read_text(path: Path, most_bytes: int) -> str:
    """As UTF-8. Raises OverflowError past the limit: a device or a pipe may never end."""
    with path.open("rb") as file:
        data = file.read(most_bytes + 1)
    if len(data) > most_bytes:
        raise OverflowError
    return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with naming(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Put the path on an error: one from a write or a sync has none."""
    try:
        yield
    except OSError as error:
        error.filename, error.filename2 = str(path), None
        raise
