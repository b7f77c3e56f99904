"""A pack holds compressed blocks, a compressed JSON index, and the index's length in 8 bytes.

Each pack is one snapshot. It counts only once the journal names it, which is after it is synced.
"""

import hashlib
import json
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from agent.common.errors import UsageError
from agent.common.fs import Disk, naming
from agent.state.base import FORMAT_VERSION, refuse_newer

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

WRITE_BYTES = 1_000_000
_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.checksum_flag: 1,
}
_as_json = json.JSONEncoder(separators=(",", ":")).encode


class DamagedError(UsageError):
    def __init__(self, path: Path) -> None:
        damaged = f"The file history is damaged: {path} is missing or altered."
        absent = "The file history is not here. A mirror carries it only with --mirror-files."
        super().__init__(damaged if path.parent.is_dir() else absent)
        self.path = path


class BlockAddress(NamedTuple):
    pack: str
    offset: int
    length: int


class PackIndex(NamedTuple):
    parent: str | None  # the pack before it
    steps: list[Any]  # the file history's, as JSON holds them
    is_trimmed: bool = False  # its first step stands for older ones, which were dropped


def block_digest(block: bytes) -> str:
    return hashlib.sha256(block).hexdigest()[:32]


def compress(data: bytes) -> bytes:
    return zstd.compress(data, options=_OPTIONS)


def write_pack(
    disk: Disk, path: Path, blocks: Iterable[tuple[str, bytes]], index: PackIndex
) -> dict[str, BlockAddress]:
    """Write compressed blocks, each given with its digest. `blocks` may still change the index."""
    places: dict[str, BlockAddress] = {}
    held, offset = bytearray(), 0
    disk.make_folder(folder := path.parent)
    try:  # it needs no draft, since its name is new, and a rename would cost the disk a commit
        with naming(path), disk.closing(disk.create(path)) as descriptor:
            for digest, data in blocks:
                places[digest] = BlockAddress(path.name, offset, len(data))
                offset += len(data)
                held += data
                if len(held) >= WRITE_BYTES:
                    disk.write(descriptor, bytes(held))
                    held.clear()
            fields = {"format_version": FORMAT_VERSION, **index._asdict()}
            fields["blocks"] = {digest: place[1:] for digest, place in places.items()}
            data = compress(_as_json(fields).encode())
            disk.write(descriptor, bytes(held) + data + len(data).to_bytes(8))
            disk.sync(descriptor)
        disk.sync_folder(folder)
    except Exception:
        with suppress(OSError):
            disk.remove(path)
        raise
    return places


def read_index(path: Path) -> tuple[PackIndex, dict[str, BlockAddress]]:
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(max(size - 8, 0))
            file.seek(max(size - 8 - (length := int.from_bytes(file.read())), 0))
            fields = json.loads(zstd.decompress(file.read(min(length, size))))
    except (FileNotFoundError, zstd.ZstdError, ValueError):
        raise DamagedError(path) from None
    refuse_newer(fields["format_version"], path)
    places = {digest: BlockAddress(path.name, *span) for digest, span in fields["blocks"].items()}
    return PackIndex(fields["parent"], fields["steps"], fields["is_trimmed"]), places


def read_compressed(folder: Path, place: BlockAddress) -> bytes:
    try:
        with (folder / place.pack).open("rb") as file:
            return os.pread(file.fileno(), place.length, place.offset)
    except FileNotFoundError:
        raise DamagedError(folder / place.pack) from None


def read_block(folder: Path, place: BlockAddress, digest: str) -> bytes:
    try:
        block = zstd.decompress(read_compressed(folder, place))
    except zstd.ZstdError:
        block = b""
    if block_digest(block) != digest:
        raise DamagedError(folder / place.pack)
    return block
