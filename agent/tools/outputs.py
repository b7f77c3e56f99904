"""Large values go to files in the agent's folder; the model gets an excerpt and can read on."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from agent.fs import Disk
from agent.state.clean import Cleaner

PREFIX = "stayer:"
EXCERPT = 12_000
READABLE = re.compile(r"outputs/\w+\.(txt|json)|jobs/[\w-]+/output\.txt")
_CHUNK = 1_000_000


class Outputs:
    def __init__(self, folder: Path, disk: Disk, cleaner: Cleaner) -> None:
        self._folder, self._disk, self._cleaner = folder, disk, cleaner
        self.limit = EXCERPT  # lowered for a model with a small window

    def clip(self, text: str, limit: int | None = None) -> str:
        limit = limit or self.limit
        if len(text) <= limit:
            return self._cleaner.text(text)
        return self.excerpt(self.save(text, ".txt"), limit)

    def save(self, text: str, suffix: str) -> str:
        name = f"outputs/{os.urandom(6).hex()}{suffix}"
        self._disk.replace(self._folder / name, self._clean_chunks(text))
        return name

    def excerpt(self, name: str, limit: int | None = None, *, head_share: float = 0.5) -> str:
        limit = limit or self.limit
        with (self._folder / name).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size <= limit:
                return file.read(limit).decode(errors="replace")
            head = file.read(int(limit * head_share))
            file.seek(size - (limit - len(head)))
            tail = file.read(limit - len(head))
        note = (
            f"[{size - limit:,} bytes left out. Read on with "
            f'read_file(path="{PREFIX}{name}", offset={len(head)})]'
        )
        return "\n".join(
            p for p in (head.decode(errors="ignore"), note, tail.decode(errors="replace")) if p
        )

    def path_of(self, name: str) -> Path | None:
        return self._folder / name if READABLE.fullmatch(name) else None

    def _clean_chunks(self, text: str) -> Iterator[bytes]:
        """A piece at a time, so that a huge result is not copied whole."""
        start = 0
        while start < len(text):
            end = start + _CHUNK
            for secret in self._cleaner.secrets:
                cut = text.find(secret, max(end - len(secret) + 1, 0), end + len(secret) - 1)
                end = end if cut < 0 else cut + len(secret)
            yield self._cleaner.text(text[start:end]).encode()
            start = end
