"""Make the local copy of an agent from the mirror, whole or not at all."""

import gzip
import re
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from agent.errors import UsageError
from agent.fs import Disk
from agent.mirror.manifest import Index, Manifest, Remote, digest_of
from agent.state.file_history import PACK
from agent.store.head import Head, HeadFile
from agent.store.layout import Home
from agent.store.ownership import own_backups
from agent.store.segments import segment_path

_FILE = re.compile(rf"outputs/\w+\.\w+|jobs/[\w-]+(\.done|/output\.txt|/exit\.json)|history/{PACK}")


def restore(
    home: Home, remote: Remote, manifest: Manifest, disk: Disk, check_stop: Callable[[], None]
) -> Path | None:
    """Returns where the local copy that it replaces has been put, if there was one."""
    with tempfile.TemporaryDirectory(prefix=".restore-", dir=home.folder) as aside:
        draft = Home(Path(aside), home.id)
        fetch_records(draft, remote, manifest, disk, check_stop)
        if manifest.owner:
            warning = (
                f"The last run, {manifest.owner}, did not stop cleanly. The mirror has its work up "
                f"to {manifest.at:%Y-%m-%d %H:%M:%S} UTC; work after that may have gone unrecorded."
            )
            disk.replace(draft.unrecorded, [warning.encode()])
        _fetch_files(home, draft, remote, disk, check_stop)
        check_stop()
        # In this order, what a crash leaves is the mirror's journal, or no agent at all.
        replaced = _set_aside(home, disk)
        disk.rename(draft.journal, home.journal)
        disk.sync_folder(home.folder)
        if manifest.checkpoint:
            disk.rename(draft.checkpoint, home.checkpoint)
            disk.sync_folder(home.dir)
    return replaced


def fetch_records(
    draft: Home, remote: Remote, manifest: Manifest, disk: Disk, check_stop: Callable[[], None]
) -> None:
    for number, blobs in _segments(remote, manifest):
        blocks = _until_stopped((_blob(remote, name) for name in blobs), check_stop)
        disk.replace(segment_path(draft.journal, int(number)), blocks)
    HeadFile(draft.journal).note(Head(manifest.end.segment, manifest.end.seq, 0))
    if manifest.checkpoint:
        disk.replace(draft.checkpoint, [_blob(remote, manifest.checkpoint)])


def _segments(remote: Remote, part: Manifest | Index) -> Iterator[tuple[str, tuple[str, ...]]]:
    yield from part.segments.items()
    while part.older:
        part = Index.model_validate_json(_blob(remote, part.older))
        yield from part.segments.items()


def _fetch_files(
    home: Home, draft: Home, remote: Remote, disk: Disk, check_stop: Callable[[], None]
) -> None:
    """Each by way of the draft, so that a download that breaks off leaves nothing behind."""
    names = set(filter(_FILE.fullmatch, remote.bucket.keys(remote.files)))
    for name in sorted(names, reverse=True):  # a command's output before its exit
        is_whole = name.replace("output.txt", "exit.json") in names
        if is_whole and not (path := home.folder / name).exists():
            chunks = remote.bucket.download(f"{remote.files}/{name}")
            disk.replace(draft.folder / "download", _until_stopped(chunks, check_stop))
            disk.make_folder(path.parent)
            disk.rename(draft.folder / "download", path)
            disk.sync_folder(path.parent)
    if any(name.startswith("history/") for name in names):
        disk.replace(home.restoring, [])


def _until_stopped(chunks: Iterable[bytes], check_stop: Callable[[], None]) -> Iterator[bytes]:
    for chunk in chunks:
        check_stop()
        yield chunk


def _blob(remote: Remote, name: str) -> bytes:
    with suppress(gzip.BadGzipFile, EOFError, zlib.error):
        data = gzip.decompress(remote.bucket.get(remote.blob_key(name)) or b"")
        if name.endswith(f"-{digest_of(data)}"):
            return data
    raise UsageError(
        f"The mirror of {remote.id} is damaged: blobs/{name} is missing or altered. "
        "Nothing was changed."
    )


def _set_aside(home: Home, disk: Disk) -> Path | None:
    stored = [*map(home.backup, own_backups(home, latest=0)), home.checkpoint, home.journal]
    if not (present := [path for path in stored if path.exists()]):
        return None
    evidence = home.folder / "damaged" / f"{time.time_ns()}-replaced"
    disk.make_folder(evidence)
    for path in present:
        disk.rename(path, evidence / path.name)
    for folder in (evidence, home.dir):
        disk.sync_folder(folder)
    return evidence
