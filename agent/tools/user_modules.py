"""Keep a copy for each user of a tools file, and of the local modules that it imports.

The copies are in `sys.modules` as submodules of `user_files`, under names that hold a key for the
user and a path. So a process that `multiprocessing` spawns can import them.
"""

import gc
import hashlib
import logging
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes

from agent.errors import UsageError

MOST_IDLE = 16  # sets of copies that no run uses; beyond it, the older half is dropped
PREFIX = "agent.tools.user_files."

has_one_user = False  # then there are no copies of local modules, as in a script
kept: dict[str, "UserModules"] = {}  # by package, in the order in which they came into use
of_this_run: ContextVar[tuple["UserModules", ...]] = ContextVar("user_modules", default=())
programs_path = sys.path.copy()  # without what is there only for a tools file's sake
_added: set[str] = set()  # to sys.path by tools files, as of the end of the last run
_lock = threading.Lock()


class UserModules:
    """One user's copies of the tools files in one folder, and of their local modules."""

    def __init__(self, key: str, folder: Path) -> None:
        self.key, self.folder, self.runs = key, folder.resolve(), 0
        self.package = self.name_of(f"{self.folder}/")
        self.sources: dict[Path, bytes] = {}  # of its tools files, as they were imported
        self.locks = defaultdict[Path, threading.Lock](threading.Lock)
        self.path = [str(self.folder)]  # what it needs on sys.path while a run uses it
        self.loaded: set[str] = set()  # the top-level names of its local modules

    def name_of(self, path: Path | str) -> str:
        return PREFIX + self.key + quote(os.fsencode(path)).replace(".", "%2E")

    def owns(self, path: Path | str) -> bool:
        """Whether the path is in this folder, and not in a deeper one that another run uses."""
        path = Path(path).resolve()
        around = [one.folder for one in (self, *in_use()) if path.is_relative_to(one.folder)]
        return max(around, default=None) == self.folder

    def search_path(self) -> list[str]:
        """List the folders that local modules come from, the nearest to the tools file first."""

        def nearness(entry: str) -> tuple[bool, int]:
            return self.owns(entry), len(os.path.commonpath([Path(entry).resolve(), self.folder]))

        entries = dict.fromkeys([*sys.path, *self.path])  # a thread may outlast the run
        return sorted(filter(_is_local, entries), key=nearness, reverse=True)

    def find(self, name: str) -> Path | None:
        """Return the file or folder of a local module, unless the name means an installed one."""
        if not (own := PathFinder.find_spec(name, local := self.search_path())):
            return None
        installed = PathFinder.find_spec(name, [one for one in sys.path if one not in local])
        if installed and (first := PathFinder.find_spec(name)) and first.origin == installed.origin:
            return None
        place = Path(next(iter(own.submodule_search_locations or [own.origin or ""])))
        files = (place, *place.rglob("*"))  # compiled code cannot be loaded twice
        return None if any(one.name.endswith(tuple(EXTENSION_SUFFIXES)) for one in files) else place

    def check(self, name: str) -> None:
        """Refuse another user's file, and a name that could mean theirs in a child process."""
        others = in_use()
        for other in (one for one in others if one.key != self.key):
            if not ((own := self.find(name)) and (theirs := other.find(name))):
                continue
            is_public = any(Path(one).resolve() == own.parent.resolve() for one in programs_path)
            is_theirs = other.owns(own) and not (self.owns(own) or is_public)
            came_later = self not in others[: others.index(other)]
            if is_theirs or (came_later and not _is_the_same(own, theirs)):
                raise ImportError(
                    f"Another user's run in this process has a module named {name}. "
                    "Rename yours, or try again once that run has ended."
                )


def in_use() -> list[UserModules]:
    return [one for one in kept.copy().values() if one.runs]


def parse(name: str) -> tuple[UserModules, str, str]:
    """Split a copy's name into its owner, the path in it, and a local module's plain name."""
    first, _, plain = name.removeprefix(PREFIX).partition(".")
    key, slash, quoted = first.partition("/")
    path = slash + os.fsdecode(unquote_to_bytes(quoted))
    new = UserModules(key, Path(path.rpartition("/")[0] or "/"))
    return kept.setdefault(new.package, new), path, plain


@contextmanager
def modules_of(user: str, folder: Path) -> Iterator[UserModules]:
    """Use this user's copies for the length of a run."""
    key = "" if has_one_user else hashlib.sha256(os.fsencode(user)).hexdigest()[:24]
    with _lock:
        if not in_use():
            programs_path[:] = [one for one in sys.path if one not in _added]
        modules = kept.setdefault((new := UserModules(key, folder)).package, new)
        if not modules.runs:
            kept[modules.package] = kept.pop(modules.package)
            sys.path.extend([one for one in modules.path if one not in sys.path])
        modules.runs += 1
    earlier = of_this_run.get()
    of_this_run.set((modules, *(one for one in earlier if one.key == key)))
    try:
        _check_again(modules)
        yield modules
    finally:
        of_this_run.set(earlier)
        with _lock:
            modules.runs -= 1
            if key and not modules.runs:
                _leave_sys_path(modules)
                _drop_the_oldest()


def _check_again(modules: UserModules) -> None:
    try:
        for name in modules.loaded.copy():
            modules.check(name)
    except ImportError as error:
        raise UsageError(str(error)) from None


def _leave_sys_path(modules: UserModules) -> None:
    added = [one for one in dict.fromkeys(sys.path) if one not in programs_path]
    modules.path = list(filter(modules.owns, added))
    unused = [one for one in modules.path if not any(other.owns(one) for other in in_use())]
    sys.path[:] = [one for one in sys.path if one not in unused]
    _added.clear()
    _added.update(set(added).difference(unused))


def _drop_the_oldest() -> None:
    if len(idle := [one for one in kept.copy().values() if not one.runs]) <= MOST_IDLE:
        return
    parent = vars(sys.modules[PREFIX[:-1]])  # a submodule is an attribute too
    for old in idle[: MOST_IDLE // 2]:
        del kept[old.package]
        own = {name.removeprefix(PREFIX) for name in (old.package, *map(old.name_of, old.sources))}
        for names in (sys.modules, logging.Logger.manager.loggerDict, parent):
            for name in names.copy():
                if name.removeprefix(PREFIX).partition(".")[0] in own:
                    names.pop(name, None)
        for entry in old.path:
            sys.path_importer_cache.pop(entry, None)
    gc.collect()  # modules are cycles, and the collector does not see how much data they hold


def _is_local(entry: str) -> bool:
    """Whether this entry of sys.path was added for a tools file, or is in the folder of one."""
    path, folders = Path(entry).resolve(), (one.folder for one in kept.copy().values())
    if path.name in ("site-packages", "dist-packages"):
        return False
    return entry not in programs_path or any(map(path.is_relative_to, folders))


def _is_the_same(one: Path, other: Path) -> bool:
    """Two files with one text are the same module, unless it looks for files beside itself."""
    with suppress(IsADirectoryError):
        if (source := one.read_bytes()) == other.read_bytes() and b"__file__" not in source:
            return True
    return one == other
