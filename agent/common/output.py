"""Read a saved output: a large result, or what a command printed, as a terminal would show it."""

import codecs
import io
import re
import string
from itertools import count
from os.path import commonprefix
from pathlib import Path
from typing import BinaryIO

from agent.common.text import printable, shorten

PREFIX = "stayer:"
READABLE = re.compile(r"outputs/\w+\.(txt|json)|jobs/[\w-]+/output\.txt")
PACKED = ".done"  # jobs/NAME.done is a job's exit record on one line, and then its output
REACH = 200  # rows that the cursor can go back up
LONGEST_ROW = 1_000_000  # bytes that are held back for a redraw
MOST_WORDINGS = 8
BLOCK = 1 << 18
LONGEST_LINE = 500  # of `last_lines`
_UP_OR_DOWN = re.compile(rb"\x1b\[(\d{0,4})([ABEF])")
_BACK = re.compile(rb"\x1b(?:\[[\d;]{0,9}[DGHfu]|8)")
_ESCAPE = re.compile(
    rb"\x1b(?:\[[0-?]{0,64}[ -/]?[@-~]|\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)|[ -/]?[0-~]|)"
)
_NOT_WORDING = bytes(set(range(256)) - set(f"{string.ascii_letters}\r".encode()))
# Of a very long output the supervisor keeps the start, this note, and the latest bytes.
_GAP = re.compile(rb"\n\[(\d+) bytes were not kept\]\n\Z")
_BYTES_AFTER_GAP = 1_000_000


def open_output(folder: Path, name: str) -> BinaryIO:
    """Open a saved output. A job's output keeps its name after the job has been packed."""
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
    return _with_a_gap(head, file.read(limit - len(head)), size - limit, name, len(head))


def command_excerpt(file: BinaryIO, name: str, span: range, limit: int, head_share: float) -> str:
    """Return the start and end of these bytes of output, as a terminal would have shown them."""
    screen, head, tail, size = _Screen(), b"", b"", 0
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
        shown = _with_a_gap(head, tail[len(head) :], size - limit, name, read_on)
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
    screen = _Screen()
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


class _Screen:
    """Draws output as a terminal would, without the escape codes and the old redraws.

    A row holds the frames that were drawn on it, joined by CR.
    """

    def __init__(self) -> None:
        self._rows, self._cursor = [b""], 0
        self.has_dropped_redraws = False

    def add(self, block: bytes) -> bytes:
        """Draw a block of output, and return the text that can no longer be redrawn."""
        block = block.replace(b"\r\n", b"\n")
        first, *rest = _UP_OR_DOWN.split(block)
        self._write(first)
        for steps, direction, text in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            move = int(steps or 1) * (-1 if direction in b"AF" else 1)
            self._cursor = min(max(self._cursor + move, 0), len(self._rows) - 1)
            self._write(b"\r" + text)
        rows = self._rows
        if b"\r" in block or b"\b" in block or b"\x1b" in block:
            rows[:] = (
                self._without_redraws(row) if b"\r" in row or b"\b" in row else row for row in rows
            )
        if sum(map(len, rows[-REACH:])) > LONGEST_ROW:
            return self.rest()
        settled, self._rows = rows[:-REACH], rows[-REACH:]
        self._cursor = max(self._cursor - len(settled), 0)
        return _shown([*settled, b""])

    def rest(self) -> bytes:
        rows, self._rows, self._cursor = self._rows, [b""], 0
        return _shown(rows)

    def _write(self, text: bytes) -> None:
        if b"\x1b" in text:
            text = _ESCAPE.sub(b"", _BACK.sub(b"\r", text))
        first, *lines = text.split(b"\n")
        self._draw(first)
        above = min(len(lines), len(self._rows) - 1 - self._cursor)
        for line in lines[:above]:
            self._cursor += 1
            self._draw(b"\r" + line)
        self._rows += lines[above:]
        self._cursor += len(lines) - above

    def _draw(self, text: bytes) -> None:
        before = self._rows[self._cursor]
        row = before + text
        # Now and then, so that a row that is redrawn often is not copied whole each time.
        is_due = len(row).bit_length() > max(len(before).bit_length(), 12)
        self._rows[self._cursor] = self._without_redraws(row) if is_due else row

    def _without_redraws(self, row: bytes) -> bytes:
        """Keep the last frame of each wording, so that a progress bar does not erase a warning."""
        *drawn, last = self._without_backspaces(row).split(b"\r")
        frames = list(filter(bytes.strip, drawn))
        is_open = bool(last.strip())  # the next block may add to it
        if is_open:
            frames.append(last)
        wordings = b"\r".join(frames).translate(None, _NOT_WORDING).split(b"\r") if frames else []
        places = sorted(dict(zip(wordings, count())).values())
        kept = [frames[place] for place in (places[-1:] if len(places) > MOST_WORDINGS else places)]
        self.has_dropped_redraws |= len(kept) < len(frames)
        return b"\r".join(kept if is_open else [*kept, last])

    def _without_backspaces(self, row: bytes) -> bytes:
        """Apply the backspaces. Those that nothing follows yet have erased nothing, and stay."""
        if b"\b" not in row:
            return row
        text, cells = row.decode(errors="surrogateescape"), list[str]()
        for back, typed in re.findall(r"(\x08*)([^\x08]*)", text):
            if not typed:
                cells += back[:1000]
                continue
            for _ in back if typed[0] != "\r" else ():
                if cells and cells[-1] != "\r":
                    cells.pop()
                    self.has_dropped_redraws = True
            cells += typed
        return "".join(cells).encode(errors="surrogateescape")


def _shown(rows: list[bytes]) -> bytes:
    text = b"\n".join(rows).replace(b"\b", b"")
    return re.sub(rb"\r[ \t]*+(?=\n|\Z)", b"", text).replace(b"\r", b"\n")


def _with_a_gap(head: bytes, tail: bytes, left_out: int, name: str, read_on: int) -> str:
    note = (
        f"[{left_out:,} bytes left out. Read on with "
        f'read_file(path="{PREFIX}{name}", offset={read_on})]'
    )
    parts = (head.decode(errors="ignore"), note, tail.decode(errors="replace"))
    return "\n".join(filter(None, parts))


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
