"""What a terminal would have shown of a command's output: no escape codes, and no old redraws."""

import re
import string
from itertools import count

REACH = 200  # rows that the cursor can go back up
LONGEST_ROW = 1_000_000  # bytes that are held back for a redraw
MOST_WORDINGS = 8

_UP_OR_DOWN = re.compile(rb"\x1b\[(\d{0,4})([ABEF])")
_BACK = re.compile(rb"\x1b(?:\[[\d;]{0,9}[DGHfu]|8)")
_ESCAPE = re.compile(
    rb"\x1b(?:\[[0-?]{0,64}[ -/]?[@-~]|\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)|[ -/]?[0-~]|)"
)
_NOT_WORDING = bytes(set(range(256)) - set(f"{string.ascii_letters}\r".encode()))


class Screen:
    """Takes the output in blocks. A row is the frames that were drawn on it, joined by CR."""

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
