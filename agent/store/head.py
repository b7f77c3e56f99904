"""`head.json`: a copy of the journal's last position, which tells truncation from a crash.

It is written after each sync and is never synced itself, so it may lag and never leads. Inside a
repository there is a second copy, which shows that git has put back an earlier state of the agent.
"""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from agent.fs import read_quickly
from agent.state.base import FORMAT_VERSION
from agent.store.records import add_sum, is_sound

_FORM = b'{"format_version":%d,"segment":%12d,"seq":%16d,"effect":%16d}'  # fixed width
# Git tracks nothing in a folder named .git, so no reset, checkout or stash takes this copy back.
UNTRACKED_COPY = ".git/head.json"


class Head(NamedTuple):
    segment: int
    seq: int
    effect: int  # the last record that let a tool or command start


def read_head(journal: Path) -> Head | None:
    heads = (_read(f"{journal}/{name}") for name in ("head.json", UNTRACKED_COPY))
    return max(filter(None, heads), default=None)


def _read(path: str) -> Head | None:
    with suppress(OSError):
        if is_sound(line := read_quickly(path)):
            fields = json.loads(line)
            return Head(fields["segment"], fields["seq"], fields["effect"])
    return None


class HeadFile:
    """Writes the head. It opens the file each time, so a sleeping agent holds no descriptor."""

    def __init__(self, journal: Path) -> None:
        self._paths, self._sized = [str(journal / "head.json")], False
        copy = journal / UNTRACKED_COPY
        if copy.exists() or any((folder / ".git").exists() for folder in journal.parents):
            copy.parent.mkdir(mode=0o700, exist_ok=True)
            self._paths.append(str(copy))
        for path in self._paths:
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))

    def note(self, head: Head) -> None:
        line = add_sum(_FORM % (FORMAT_VERSION, *head))
        with suppress(OSError):  # the journal is complete without it
            for path in self._paths:
                descriptor = os.open(path, os.O_WRONLY)
                try:
                    os.write(descriptor, line)
                    if not self._sized:
                        os.ftruncate(descriptor, len(line))
                finally:
                    os.close(descriptor)
            self._sized = True
