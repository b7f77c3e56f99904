"""A second note of how far the journal got, which tells a journal cut short from a crash.

It is written after each sync and is never synced itself, so it may lag and never leads.
"""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from agent.state.base import FORMAT_VERSION
from agent.store.records import add_sum, is_sound

_FORM = b'{"format_version":%d,"segment":%12d,"seq":%16d,"effect":%16d}'  # of one width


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
    def __init__(self, journal: Path) -> None:
        self._descriptor = os.open(journal / "head.json", os.O_WRONLY | os.O_CREAT, 0o600)
        self._sized = False

    def note(self, head: Head) -> None:
        line = add_sum(_FORM % (FORMAT_VERSION, *head))
        with suppress(OSError):  # the journal is whole without it
            os.pwrite(self._descriptor, line, 0)
            if not self._sized:
                os.ftruncate(self._descriptor, len(line))
                self._sized = True

    def close(self) -> None:
        with suppress(OSError):
            os.close(self._descriptor)
