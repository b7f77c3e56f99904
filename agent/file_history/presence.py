"""Which of this user's agents have a call or a command running, and in which workspace.

Each workspace has a folder outside it, in which an agent keeps a marker file while it is at work.
So the folder's modification time says when any agent last began or ended there, and a marker's own
time says since when its agent's changes have not been recorded. A file tool changes only one path,
so it leaves a stamp for that path instead: a file with the agent's name and the time.
"""

import hashlib
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

from agent.errors import UsageError
from agent.file_history.authors import last_sign_of_work
from agent.protection.off_limits import state_folder
from agent.state.model import AgentState
from agent.store.layout import WORKERS, Home
from agent.store.lease import holder_of, live_holder
from agent.store.recovery import load

KEPT_SECONDS = 30 * 86_400  # a stamp, or the folder of a workspace in which no agent works


class Presence:
    def __init__(self, home: Home, workspace: Path) -> None:
        self._home, self._workspace = home, workspace
        self._own = _name_of(folder := home.folder.resolve())
        self._text = os.fsencode(folder)
        # The second serves an account whose home folder cannot be written.
        self._tops = (state_folder() / "at-work", home.dir / WORKERS / "at-work")
        self._markers = [top / _name_of(workspace) / self._own for top in self._tops]
        self._places = lru_cache(256)(lambda folder: [top / _name_of(folder) for top in self._tops])
        self.is_marked: bool | None = None  # None while an earlier run's marker may be there

    def enter(self) -> None:
        """Mark the agent as at work. A marker that an earlier run has left keeps its time."""
        if not self.is_marked:
            _in_either(self._markers, self._mark)
            self.is_marked = True

    def leave(self) -> None:
        if self.is_marked is not False:
            for marker in self._markers:
                with suppress(OSError):
                    marker.unlink()
        self.is_marked = False

    def stamp(self, paths: Iterable[str]) -> None:
        """Note that a file tool changes these paths of the workspace at this moment."""
        for name in (_stamp_of(f"{self._workspace}/{path}") for path in paths):
            _in_either([top / name for top in self._tops], self._stamp)

    def recorded_until(self, nanoseconds: int) -> None:
        """Note that all that changed before this moment is in the agent's file history."""
        for marker in self._markers:
            with suppress(OSError):
                if marker.stat().st_mtime_ns < nanoseconds:
                    os.utime(marker, ns=(nanoseconds, nanoseconds))

    def overlaps(self) -> Callable[[str], bool]:
        """Return a test of whether another agent could have made an unrecorded change of a path."""
        since, known = max(map(_time_of, self._markers)), dict[str, bool]()

        def was_used(folder: str) -> bool:
            if folder not in known:
                here = any(self._has_another_since(one, since) for one in self._places(folder))
                known[folder] = here or (folder != "/" and was_used(os.path.dirname(folder)))
            return known[folder]

        def is_contested(path: str) -> bool:
            absolute = f"{self._workspace}/{path}"
            return was_used(os.path.dirname(absolute)) or self._another_wrote(absolute, since)

        return lambda path: bool(since) and is_contested(path)

    def _mark(self, marker: Path) -> None:
        try:
            with marker.open("xb", buffering=0) as file:
                file.write(self._text)
            os.utime(marker)  # so that it is never older than its folder
        except FileExistsError:
            pass
        except FileNotFoundError:
            _prepare(marker.parents[1])
            marker.parent.mkdir(exist_ok=True)
            self._mark(marker)

    def _stamp(self, stamp: Path) -> None:
        _prepare(stamp.parent)
        stamp.write_bytes(self._text)
        os.utime(stamp, ns=(time.time_ns(),) * 2)  # the filesystem's own clock lags

    def _another_wrote(self, absolute: str, since: int) -> bool:
        stamps = (top / _stamp_of(absolute) for top in self._tops)
        return any(_time_of(one) > since and one.read_bytes() != self._text for one in stamps)

    def _has_another_since(self, place: Path, since: int) -> bool:
        try:
            names = os.listdir(place)
        except OSError:
            return False
        others = (place / name for name in names if name != self._own)
        return any(_has_worked_since(one, since) for one in others) or _time_of(place) > since


def _in_either(paths: list[Path], write: Callable[[Path], None]) -> None:
    try:
        write(paths[0])
    except OSError:
        write(paths[1])


def _has_worked_since(marker: Path, since: int) -> bool:
    """Whether the marker's agent has. A marker outlasts a run that crashes or leaves a command."""
    with suppress(OSError, UsageError):
        folder = Path(os.fsdecode(marker.read_bytes()))
        home = Home(folder.parent, folder.name)
        if not folder.name or live_holder(home):  # it is empty while it is being written
            return True
        if state := _state_of(home, _time_of(home.checkpoint)):
            until = last_sign_of_work(home, state, holder_of(home))
            return until is None or until > since / 1e9
    return False


@lru_cache(maxsize=16)
def _state_of(home: Home, _saved_at: int) -> AgentState | None:
    """Load an idle agent only once, until its next run saves a checkpoint."""
    return loaded.state if (loaded := load(home)) else None


def _prepare(top: Path) -> None:
    top.mkdir(0o700, parents=True, exist_ok=True)
    _remove_old(top)


@cache
def _remove_old(top: Path) -> None:
    """Once in each process, remove old stamps, and the folders of workspaces no longer used."""
    for path in top.iterdir():
        if _time_of(path) / 1e9 < time.time() - KEPT_SECONDS:
            with suppress(OSError):
                (path.rmdir if path.is_dir() else path.unlink)()


def _time_of(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return 0


def _stamp_of(path: str) -> str:
    return f"{_name_of(path)}.written"


def _name_of(path: Path | str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:32]
