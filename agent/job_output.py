"""What a command has printed, as a terminal would have shown it: all, the end, or what is new."""

import codecs
import io
import re
from os.path import commonprefix
from pathlib import Path
from typing import BinaryIO

from agent.output_files import PREFIX, open_output, output_name, with_a_gap
from agent.screen import Screen
from agent.state.clean import printable, shorten

BLOCK = 1 << 18
LONGEST_LINE = 500  # of `last_lines`

# Of a very long output the supervisor keeps the start, this note, and the latest bytes.
_GAP, _BYTES_AFTER_GAP = re.compile(rb"\n\[(\d+) bytes were not kept\]\n\Z"), 1_000_000


def command_excerpt(file: BinaryIO, name: str, span: range, limit: int, head_share: float) -> str:
    """Return the start and end of these bytes of output, as a terminal would have shown them."""
    screen, head, tail, size = Screen(), b"", b"", 0
    file.seek(span.start)
    while True:
        block = _next_block(file, span.stop)
        text = screen.add(block) if block else screen.rest()
        head, tail = head + text[: limit - len(head)], (tail + text[-limit:])[-limit:]
        size += len(text)
        if not block:
            break
    if size <= limit:
        shown = head.decode(errors="replace")
    else:
        head = head[: int(limit * head_share)]
        file.seek(span.start)
        read_on = span.start + len(commonprefix([head, file.read(len(head))]))  # noqa: RUF071
        shown = with_a_gap(head, tail[len(head) :], size - limit, name, read_on)
    if screen.has_dropped_redraws:
        return f"[Redrawn lines are shown once. Every redraw is in {PREFIX}{name}]\n{shown}"
    return shown


def last_lines(folder: Path, job_name: str, count: int) -> list[str]:
    """Return a job's last non-blank lines, safe for a terminal. This reads one block at most."""
    try:
        with open_output(folder, output_name(job_name)) as file:
            start = file.seek(max(file.seek(0, io.SEEK_END) - BLOCK, 0))
            block = file.read(BLOCK)
    except OSError:  # it has not started, or its output stayed on another machine
        return []
    screen = Screen()
    lines = list(filter(bytes.strip, (screen.add(block) + screen.rest()).split(b"\n")))
    whole = lines[1:] if start and len(lines) > 1 else lines
    last = (line.decode(errors="replace").rstrip() for line in whole[max(len(whole) - count, 0) :])
    return [shorten(printable(line[: LONGEST_LINE + 1]), LONGEST_LINE) for line in last]


def new_output(folder: Path, job_name: str, offset: int, limit: int) -> tuple[str, int]:
    """Return an excerpt of what a job has printed since byte `offset`, and the next offset.

    Offsets count the bytes that were not kept too. It can take a second, so call it in a thread.
    """
    name = output_name(job_name)
    is_running = (folder / name).exists() and not (folder / name).with_name("exit.json").exists()
    try:
        file = open_output(folder, name)
    except FileNotFoundError:
        return "", offset
    with file:
        size = file.seek(0, io.SEEK_END)
        gap_at, shift = _gap(file, size)
        end = size - (_unfinished_character(file, size) if is_running else 0)
        span = range(max(min(offset, gap_at), offset - shift), end)
        if not span:
            return "", offset
        return command_excerpt(file, name, span, limit, 0.5), end + shift


def _next_block(file: BinaryIO, end: int) -> bytes:
    """Read a block that does not end inside an escape code."""
    block = file.read(max(min(BLOCK, end - file.tell()), 0))
    if file.tell() < end and (cut := block.rfind(b"\x1b", -2000)) > 0:
        file.seek(cut - len(block), io.SEEK_CUR)
        return block[:cut]
    return block


def _gap(file: BinaryIO, size: int) -> tuple[int, int]:
    """Return where the note of dropped bytes starts, and the shift of the offsets after it."""
    end = max(size - _BYTES_AFTER_GAP, 0)
    start = file.seek(max(end - 64, 0))
    note = _GAP.search(file.read(end - start))
    return (start + note.start(), int(note[1]) - len(note[0])) if note else (size, 0)


def _unfinished_character(file: BinaryIO, size: int) -> int:
    decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
    start = file.seek(max(size - 3, 0))
    decoder.decode(file.read(size - start))
    return len(decoder.getstate()[0])
