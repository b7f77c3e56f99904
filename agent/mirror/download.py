"""Make the local copy of an agent from the mirror, whole or not at all."""

import gzip
import re
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from agent.errors import UsageError
from agent.fs import Disk
from agent.mirror.manifest import Manifest, Remote, SegmentIndex, digest_of
from agent.state.file_history import PACK
from agent.store.head import Head, HeadFile
from agent.store.layout import Home
from agent.store.ownership import own_backups
from agent.store.segments import segment_path

_FILE = re.compile(rf"outputs/\w+\.\w+|jobs/[\w-]+(\.done|/output\.txt|/exit\.json)|history/{PACK}")


@dataclass(frozen=True)
class Download:
    """The state that one manifest names. Every method blocks, and calls `check_stop` often."""

    remote: Remote
    manifest: Manifest
    disk: Disk
    check_stop: Callable[[], None] = lambda: None

    def restore(self, home: Home) -> Path | None:
        """Make the local copy. Returns where the one that it replaces was put, if there was one."""
        manifest, disk = self.manifest, self.disk
        with tempfile.TemporaryDirectory(prefix=".restore-", dir=home.folder) as aside:
            self.fetch_records(draft := Home(Path(aside), home.id))
            if manifest.owner:
                warning = (
                    f"The last run, {manifest.owner}, did not stop cleanly. The mirror has its "
                    f"work up to {manifest.at:%Y-%m-%d %H:%M:%S} UTC; work after that may have "
                    "gone unrecorded."
                )
                disk.replace(draft.unrecorded, [warning.encode()])
            self._fetch_files(home, draft.folder / "download")
            self.check_stop()
            # In this order, what a crash leaves is the mirror's journal, or no agent at all.
            replaced = _set_aside(home, disk)
            disk.move(draft.journal, home.journal)
            if manifest.checkpoint:
                disk.move(draft.checkpoint, home.checkpoint)
        return replaced

    def fetch_records(self, draft: Home) -> None:
        """Write the journal and the checkpoint."""
        part: Manifest | SegmentIndex | None = self.manifest
        while part:
            for number, blobs in part.segments.items():
                self._write(segment_path(draft.journal, int(number)), map(self._blob, blobs))
            part = SegmentIndex.model_validate_json(self._blob(part.older)) if part.older else None
        HeadFile(draft.journal).note(Head(self.manifest.end.segment, self.manifest.end.seq, 0))
        if self.manifest.checkpoint:
            self._write(draft.checkpoint, [self._blob(self.manifest.checkpoint)])

    def _fetch_files(self, home: Home, draft: Path) -> None:
        """Fetch each file by way of the draft, so that a broken download leaves nothing behind."""
        remote = self.remote
        names = set(filter(_FILE.fullmatch, remote.bucket.keys(remote.files)))
        for name in sorted(names, reverse=True):  # a command's output before its exit
            is_whole = name.replace("output.txt", "exit.json") in names
            if is_whole and not (path := home.folder / name).exists():
                self._write(draft, remote.bucket.download(f"{remote.files}/{name}"))
                self.disk.move(draft, path)
        if any(name.startswith("history/") for name in names):
            self.disk.replace(home.restoring, [])

    def _write(self, path: Path, chunks: Iterable[bytes]) -> None:
        def until_stopped() -> Iterator[bytes]:
            for chunk in chunks:
                self.check_stop()
                yield chunk

        self.disk.replace(path, until_stopped())

    def _blob(self, name: str) -> bytes:
        with suppress(gzip.BadGzipFile, EOFError, zlib.error):
            data = gzip.decompress(self.remote.bucket.get(self.remote.blob_key(name)) or b"")
            if name.endswith(f"-{digest_of(data)}"):
                return data
        raise UsageError(
            f"The mirror of {self.remote.id} is damaged: blobs/{name} is missing or altered. "
            "Nothing was changed."
        )


def _set_aside(home: Home, disk: Disk) -> Path | None:
    stored = [*map(home.backup, own_backups(home, latest=0)), home.checkpoint, home.journal]
    if not (present := [path for path in stored if path.exists()]):
        return None
    evidence = home.damaged("replaced")
    for path in present:
        disk.move(path, evidence / path.name)
    disk.sync_folder(home.dir)
    return evidence
