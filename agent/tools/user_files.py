"""Load the tools of a `--tools` file, with a copy for each user of it and of its local modules.

The copies are in `sys.modules` as submodules of this one, under names that hold a key for the user
and a path. So a process that `multiprocessing` spawns can import them.

A copy calls itself by its plain name, so that its pickles are the same as a script's. What
`sys.modules` has under that name is a proxy, which gives a library the copy of whoever called it.
"""

import builtins
import gc
import hashlib
import importlib
import importlib.util
import logging
import os
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial, reduce
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder, SourceFileLoader
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any
from urllib.parse import quote, unquote_to_bytes

from agent.common.containment import describe
from agent.common.errors import UsageError
from agent.tools.declare import Tool, is_declared

__path__: list[str] = []  # only a package can have submodules, which the users' copies are
MOST_IDLE = 16  # sets of copies that no run uses; beyond it, the older half is dropped
PREFIX = "agent.tools.user_files."  # users' pickles hold it, so this module keeps its name
has_one_user = False  # then there are no copies of local modules, as in a script
_kept: dict[str, "UserModules"] = {}  # by package, in the order in which they came into use
_of_this_run: ContextVar[tuple["UserModules", ...]] = ContextVar("user_modules", default=())
_programs_path = sys.path.copy()  # without what is there only for a tools file's sake
_added: set[str] = set()  # to sys.path by tools files, as of the end of the last run
_lock = threading.Lock()


class UserModules:
    """Holds one user's copies of the tools files in one folder, and of their local modules."""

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
        """Return whether a path is in this folder, and not in a deeper one of another run."""
        path = Path(path).resolve()
        around = [one.folder for one in (self, *_in_use()) if path.is_relative_to(one.folder)]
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
        others = _in_use()
        for other in (one for one in others if one.key != self.key):
            if not ((own := self.find(name)) and (theirs := other.find(name))):
                continue
            is_public = any(Path(one).resolve() == own.parent.resolve() for one in _programs_path)
            is_theirs = other.owns(own) and not (self.owns(own) or is_public)
            came_later = self not in others[: others.index(other)]
            if is_theirs or (came_later and not _is_the_same(own, theirs)):
                raise ImportError(
                    f"Another user's run in this process has a module named {name}. "
                    "Rename yours, or try again once that run has ended."
                )


@contextmanager
def modules_of(user: str, folder: Path) -> Iterator[UserModules]:
    """Use this user's copies for the length of a run."""
    key = "" if has_one_user else hashlib.sha256(os.fsencode(user)).hexdigest()[:24]
    with _lock:
        if not _in_use():
            _programs_path[:] = [one for one in sys.path if one not in _added]
        modules = _kept.setdefault((new := UserModules(key, folder)).package, new)
        if not modules.runs:
            _kept[modules.package] = _kept.pop(modules.package)
            sys.path.extend([one for one in modules.path if one not in sys.path])
        modules.runs += 1
    earlier = _of_this_run.get()
    _of_this_run.set((modules, *(one for one in earlier if one.key == key)))
    try:
        _check_again(modules)
        yield modules
    finally:
        _of_this_run.set(earlier)
        with _lock:
            modules.runs -= 1
            if key and not modules.runs:
                _leave_sys_path(modules)
                _drop_the_oldest()


def load_tools(path: Path, modules: UserModules, *, reuse: bool) -> list[Tool]:
    """Import the file anew or, with `reuse`, only if it has changed since this user's last run."""
    if not path.is_file():
        raise UsageError(f"There is no tools file {path}.")
    name = modules.name_of(path)
    with modules.locks[path]:
        try:
            source = path.read_bytes()
            if not (reuse and modules.sources.get(path) == source):
                sys.modules.pop(name, None)
            module = importlib.import_module(name)
        except BaseException as error:
            on_main_thread = threading.current_thread() is threading.main_thread()
            if isinstance(error, KeyboardInterrupt) and on_main_thread:  # it may be a Ctrl+C
                raise
            raise UsageError(_import_failure(path, modules, error)) from None
        modules.sources[path] = source
    functions = dict.fromkeys(filter(is_declared, vars(module).values()))
    if not functions:
        raise UsageError(f"{path} declares no tools. Put @tool, from `agent`, on a function.")
    return [Tool.of(function) for function in functions]


def _import_failure(path: Path, modules: UserModules, error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(path)]
    place = f"{path}, line {lines[-1]}" if lines else path
    failure = f"{place}: {describe(error)}"
    if any(one.sources.get(path) for one in _kept.copy().values() if one is not modules):
        failure += ". The file runs once for each user, and has run for another in this process."
    return failure


def _in_use() -> list[UserModules]:
    return [one for one in _kept.copy().values() if one.runs]


def _parse(name: str) -> tuple[UserModules, str, str]:
    """Split a copy's name into its owner, the path in it, and a local module's plain name."""
    first, _, plain = name.removeprefix(PREFIX).partition(".")
    key, slash, quoted = first.partition("/")
    path = slash + os.fsdecode(unquote_to_bytes(quoted))
    new = UserModules(key, Path(path.rpartition("/")[0] or "/"))
    return _kept.setdefault(new.package, new), path, plain


def _check_again(modules: UserModules) -> None:
    try:
        for name in modules.loaded.copy():
            modules.check(name)
    except ImportError as error:
        raise UsageError(str(error)) from None


def _leave_sys_path(modules: UserModules) -> None:
    added = [one for one in dict.fromkeys(sys.path) if one not in _programs_path]
    modules.path = list(filter(modules.owns, added))
    unused = [one for one in modules.path if not any(other.owns(one) for other in _in_use())]
    sys.path[:] = [one for one in sys.path if one not in unused]
    _added.clear()
    _added.update(set(added).difference(unused))


def _drop_the_oldest() -> None:
    if len(idle := [one for one in _kept.copy().values() if not one.runs]) <= MOST_IDLE:
        return
    parent = vars(sys.modules[PREFIX[:-1]])  # a submodule is an attribute too
    for old in idle[: MOST_IDLE // 2]:
        del _kept[old.package]
        own = {name.removeprefix(PREFIX) for name in (old.package, *map(old.name_of, old.sources))}
        for names in (sys.modules, logging.Logger.manager.loggerDict, parent):
            for name in names.copy():
                if name.removeprefix(PREFIX).partition(".")[0] in own:
                    names.pop(name, None)
        for entry in old.path:
            sys.path_importer_cache.pop(entry, None)
    gc.collect()  # modules are cycles, and the collector does not see how much data they hold


def _is_local(entry: str) -> bool:
    """Return whether an entry of sys.path was added for a tools file, or is in its folder."""
    path, folders = Path(entry).resolve(), (one.folder for one in _kept.copy().values())
    if path.name in ("site-packages", "dist-packages"):
        return False
    return entry not in _programs_path or any(map(path.is_relative_to, folders))


def _is_the_same(one: Path, other: Path) -> bool:
    """Return whether two files are one module: they have one text, and it has no `__file__`."""
    with suppress(IsADirectoryError):
        if (source := one.read_bytes()) == other.read_bytes() and b"__file__" not in source:
            return True
    return one == other


def _has(owner: UserModules, name: str) -> bool:
    """Return whether the user has a copy of a module. One that the program imported is shared."""
    if (top := name.partition(".")[0]) in owner.loaded:
        return True
    is_shared = top in sys.modules and type(sys.modules[top]) is not _ModuleProxy
    return bool(owner.key and not (is_shared or top in sys.stdlib_module_names) and owner.find(top))


def _import_module(owner: UserModules, name: str, package: str | None = None) -> ModuleType:
    name = importlib.util.resolve_name(name, package)
    return importlib.import_module(f"{owner.package}.{name}" if _has(owner, name) else name)


def _builtins_for(owner: UserModules) -> dict[str, Any]:
    def import_own(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        # C code, such as pickle's, passes an empty list, and then looks for the plain name.
        if fromlist == [] or not (level or _has(owner, name)):
            module = builtins.__import__(name, globals, locals, fromlist, level)
            return own_importlib if module is importlib and fromlist != [] else module
        module = _import_module(owner, "." * level + name, (globals or {}).get("__package__"))
        if not fromlist:
            return _import_module(owner, name.partition(".")[0])
        if hasattr(module, "__path__") and module.__spec__:
            for part in getattr(module, "__all__", ()) if "*" in fromlist else fromlist:
                submodule = f"{module.__spec__.name}.{part}"
                if not hasattr(module, part) and importlib.util.find_spec(submodule):
                    importlib.import_module(submodule)
        return module

    own_importlib = ModuleType("importlib")
    vars(own_importlib).update(
        import_module=partial(_import_module, owner), __getattr__=partial(getattr, importlib)
    )
    return vars(builtins) | {"__import__": import_own, "__owner__": owner}


def _of_the_caller() -> Sequence[UserModules]:
    """Find whose code is running, by the nearest user's frame on the stack or else by the run."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if owner := frame.f_builtins.get("__owner__"):
            return (owner, *(one for one in _of_this_run.get() if one.key == owner.key))
    return _of_this_run.get()


def _owner_of(name: str) -> UserModules:
    candidates = _of_the_caller() or _in_use() or [*reversed(_kept.copy().values())]
    if len({one.key for one in candidates}) > 1:
        raise ImportError(
            f"Each user has their own {name}, and this code runs for none of them. "
            "Use it in a function of the tools file, or import it before the first run."
        )
    if owner := next((one for one in candidates if _has(one, name)), None):
        return owner
    raise ModuleNotFoundError(f"No module named {name!r}", name=name)


class _ModuleProxy(ModuleType):
    def __getattribute__(self, attribute: str) -> Any:
        name = super().__getattribute__("__name__")
        if not attribute.startswith("__"):
            return getattr(_import_module(_owner_of(name), name), attribute)
        with suppress(ImportError, KeyError):  # a walk over sys.modules must not fail, or import
            owner = _owner_of(name)
            if attribute in ("__spec__", "__path__"):  # which an import asks for
                _import_module(owner, name)
            return getattr(sys.modules[f"{owner.package}.{name}"], attribute)
        return super().__getattribute__(attribute)

    def __setattr__(self, attribute: str, value: object) -> None:
        if type(value) is not _ModuleProxy:
            setattr(_import_module(_owner_of(self.__name__), self.__name__), attribute, value)


class _ProxyLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        sys.modules[self.name] = _ModuleProxy(self.name)
        _import_module(_owner_of(self.name), self.name)


class _CopyLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType | None:
        """Compile a tools file from its source, with no __pycache__, as a script is compiled."""
        if _parse(self.name)[2]:
            return super().get_code(self.name)
        return self.source_to_code(self.get_data(self.path), self.path)

    def exec_module(self, module: ModuleType) -> None:
        owner, _, plain = _parse(self.name)
        if owner.key:
            vars(module)["__builtins__"] = _builtins_for(owner)
        if plain:
            module.__name__ = plain
        else:
            module.__package__ = ""  # a script has none
        super().exec_module(module)
        if plain and type(sys.modules.get(plain)) is not _ModuleProxy:  # it has replaced itself
            sys.modules[self.name] = sys.modules.get(plain, module)
            sys.modules[plain] = _ModuleProxy(plain)


class _Finder:
    @staticmethod
    def find_spec(name: str, places: Sequence[str] | None, *_: object) -> ModuleSpec | None:
        if name.startswith(PREFIX):
            return _spec_of_a_copy(name, places) if "/" in name else None
        if not any(one.key for one in _kept.copy().values()):
            return None
        callers = _of_the_caller()
        if not (owner := next((one for one in callers or _in_use() if _has(one, name)), None)):
            return None
        if not callers and PathFinder.find_spec(name, _programs_path):
            return None  # the program imports it for itself
        if spec := PathFinder.find_spec(name, places or owner.search_path()):
            spec.loader = _ProxyLoader(name, spec.origin or "")
        return spec


def _spec_of_a_copy(name: str, places: Sequence[str] | None) -> ModuleSpec | None:
    owner, path, plain = _parse(name)
    if not path.endswith("/"):  # a tools file
        return importlib.util.spec_from_file_location(
            name, path, loader=_CopyLoader(name, path), submodule_search_locations=None
        )
    if not plain:
        return ModuleSpec(name, None, is_package=True)
    if "." not in plain:
        owner.check(plain)
        owner.loaded.add(plain)
        places = owner.search_path()
    if spec := PathFinder.find_spec(name, places):
        sys.modules.setdefault(plain, _ModuleProxy(plain))
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = _CopyLoader(name, spec.loader.path)
    return spec


def _look_up(package: str, module: str, qualified_name: str) -> object:
    importlib.import_module(package)  # which installs the finder in a spawned process
    return reduce(getattr, qualified_name.split("."), _import_module(_parse(package)[0], module))


def _reduce_for_a_pool(_: object, value: object) -> object:
    """Name the owner of a class or a function, since a pool pickles in threads that have none."""
    if isinstance(value, type | FunctionType):
        for package in _kept.copy():
            where = (package, value.__module__, value.__qualname__)
            with suppress(AttributeError):
                if f"{package}.{value.__module__}" in sys.modules and _look_up(*where) is value:
                    return _look_up, where
    return NotImplemented


logging.getLogger(__name__)  # or a placeholder would keep the loggers of every copy
sys.meta_path.insert(0, _Finder)
ForkingPickler.reducer_override = _reduce_for_a_pool  # type: ignore[method-assign,assignment]
