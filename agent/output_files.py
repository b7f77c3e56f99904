"""Reading a saved output by its name: a large result, or what a command printed."""

import io
import re
from pathlib import Path
from typing import BinaryIO

PREFIX = "stayer:"
READABLE = re.compile(r"outputs/\w+\.(txt|json)|jobs/[\w-]+/output\.txt")
PACKED = ".done"  # jobs/NAME.done is a job's exit record on one line, and then its output


def open_output(folder: Path, name: str) -> BinaryIO:
    """Open a saved output. A packed job's keeps the name that it had in the job's folder."""
    path = folder / name
    try:
        return path.open("rb")
    except FileNotFoundError:
        if not name.startswith("jobs/"):
            raise
    return io.BytesIO(path.parent.with_suffix(PACKED).read_bytes().partition(b"\n")[2])


def output_name(job_name: str) -> str:
    return f"jobs/{job_name}/output.txt"


def excerpt(file: BinaryIO, name: str, limit: int) -> str:
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    if size <= limit:
        return file.read(limit).decode(errors="replace")
    head = file.read(limit // 2)
    file.seek(size - (limit - len(head)))
    return with_a_gap(head, file.read(limit - len(head)), size - limit, name, len(head))


def with_a_gap(head: bytes, tail: bytes, left_out: int, name: str, read_on: int) -> str:
    note = (
        f"[{left_out:,} bytes left out. Read on with "
        f'read_file(path="{PREFIX}{name}", offset={read_on})]'
    )
    parts = (head.decode(errors="ignore"), note, tail.decode(errors="replace"))
    return "\n".join(filter(None, parts))
