"""`head.json`: a copy of the journal's last position, which tells truncation from a crash.

It is written after each sync and is never synced itself, so it may lag and never leads.
"""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from agent.state.base import FORMAT_VERSION
from agent.store.records import add_sum, is_sound

_FORM = b'{"format_version":%d,"segment":%12d,"seq":%16d,"effect":%16d}'  # fixed width


class Head(NamedTuple):
    segment: int
    seq: int
    effect: int  # the last record that let a tool or command start


def read_head(journal: Path) -> Head | None:
    try:
        line = (journal / "head.json").read_bytes()
    except OSError:
        return None
    if not is_sound(line):
        return None
    fields = json.loads(line)
    return Head(fields["segment"], fields["seq"], fields["effect"])


class HeadFile:
    """Opened for each write, so that a sleeping agent holds no descriptor for it."""

    def __init__(self, journal: Path) -> None:
        self._path, self._sized = str(journal / "head.json"), False
        os.close(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600))

    def note(self, head: Head) -> None:
        line = add_sum(_FORM % (FORMAT_VERSION, *head))
        with suppress(OSError):  # the journal is complete without it
            descriptor = os.open(self._path, os.O_WRONLY)
            try:
                os.write(descriptor, line)
                if not self._sized:
                    os.ftruncate(descriptor, len(line))
                    self._sized = True
            finally:
                os.close(descriptor)
