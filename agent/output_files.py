"""Reading a saved output by its name: a large result, or what a command printed."""

import io
import re
from pathlib import Path
from typing import BinaryIO

PREFIX = "stayer:"
READABLE = re.compile(r"outputs/\w+\.(txt|json)|jobs/[\w-]+/output\.txt")
PACKED = ".done"  # jobs/NAME.done is a job's exit record on one line, and then its output


def open_output(folder: Path, name: str) -> BinaryIO:
    """A packed job's output keeps the name that it had in the job's folder."""
    path = folder / name
    try:
        return path.open("rb")
    except FileNotFoundError:
        if not name.startswith("jobs/"):
            raise
    return io.BytesIO(path.parent.with_suffix(PACKED).read_bytes().partition(b"\n")[2])


def excerpt(file: BinaryIO, name: str, limit: int, head_share: float = 0.5) -> str:
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    if size <= limit:
        return file.read(limit).decode(errors="replace")
    head = file.read(int(limit * head_share))
    file.seek(size - (limit - len(head)))
    tail = file.read(limit - len(head))
    note = (
        f"[{size - limit:,} bytes left out. Read on with "
        f'read_file(path="{PREFIX}{name}", offset={len(head)})]'
    )
    parts = (head.decode(errors="ignore"), note, tail.decode(errors="replace"))
    return "\n".join(filter(None, parts))
