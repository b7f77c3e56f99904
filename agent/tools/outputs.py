"""Large values go to files in the agent's folder; the model gets an excerpt and can read on."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from agent.fs import Disk
from agent.output_files import PREFIX as PREFIX
from agent.output_files import READABLE, excerpt, open_output
from agent.state.clean import Cleaner

EXCERPT = 12_000
IMAGE = re.compile(r"outputs/\w+\.(?:png|jpeg)")
_CHUNK = 1_000_000


class Excerpt(str):
    """A result that has been cut to size already."""


class Outputs:
    def __init__(self, folder: Path, disk: Disk, cleaner: Cleaner) -> None:
        self._folder, self._disk, self._cleaner = folder, disk, cleaner
        self.limit = EXCERPT  # lowered for a model with a small window

    def clip(self, text: str) -> str:
        limit = self.limit
        if len(text) <= limit:
            return self._cleaner.text(text)
        name = self.save(text, ".txt")
        with self.open(name) as file:
            return excerpt(file, name, limit)

    def save(self, text: str, suffix: str) -> str:
        name = f"outputs/{os.urandom(6).hex()}{suffix}"
        self._disk.replace(self._folder / name, self._clean_chunks(text))
        return name

    def save_image(self, data: bytes, suffix: str) -> str:
        """Store an image once, under a digest of its content, and return its reference."""
        name = f"outputs/{hashlib.sha256(data).hexdigest()[:12]}{suffix}"
        if not (self._folder / name).exists():
            self._disk.replace(self._folder / name, [data])
        return PREFIX + name

    def image_at(self, reference: str) -> Path | None:
        name = reference.removeprefix(PREFIX)
        return self._folder / name if name != reference and IMAGE.fullmatch(name) else None

    def open(self, name: str) -> BinaryIO:
        return open_output(self._folder, name)

    def path_of(self, name: str) -> Path | None:
        return self._folder / name if READABLE.fullmatch(name) else None

    def _clean_chunks(self, text: str) -> Iterator[bytes]:
        """Redact the text a piece at a time, so that a huge result is not copied whole."""
        start, known, stream = 0, self._cleaner.without_shapes(), self._cleaner.stream()
        while start < len(text):
            end = start + _CHUNK
            for secret in self._cleaner.secrets:
                cut = text.find(secret, max(end - len(secret) + 1, 0), end + len(secret) - 1)
                end = end if cut < 0 else cut + len(secret)
            yield stream.add(known.text(text[start:end]), is_last=end >= len(text)).encode()
            start = end
