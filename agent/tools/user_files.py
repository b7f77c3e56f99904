"""Load the tools that a `--tools` file declares, with globals that belong to one run.

Each run gets its own copy of the file, and of the modules that it imports from its folder. The
copies are named as submodules of this one, with a key for the run and their path in the name. So a
worker that `multiprocessing` spawns can import them by name, as it must to unpickle a function.

The first run of a program has no key, and imports its neighbours just as a script does.
"""

import builtins
import gc
import importlib.util
import logging
import os
import sys
import threading
import traceback
import typing
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from importlib.abc import Loader
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any
from urllib.parse import quote, unquote_to_bytes

import psutil

from agent.errors import UsageError
from agent.tools.containment import describe
from agent.tools.declare import Tool, is_declared

__path__: list[str] = []  # only a package can have submodules
_PREFIX = f"{__name__}."

_lock = threading.Lock()
_programs_modules: set[str] = set()  # what was imported before the first run, which stays shared
_folders: dict[str, set[str]] = {}  # of each live run's tools files, by its key
_added: set[str] = set()  # the folders that are on sys.path only for a tools file's sake
_collect_at_bytes = 0
logging.getLogger(__name__)  # or a placeholder would keep the loggers of every copy


@contextmanager
def modules_of_a_run(paths: Sequence[Path], *, in_a_worker: bool) -> Iterator[str]:
    """Give a key to load these files with, and drop the run's copies at the end."""
    with _lock:
        key = os.urandom(6).hex() if _programs_modules or in_a_worker else ""
        _programs_modules.update(() if _programs_modules else sys.modules.copy())
        _folders[key] = {str(path.parent) for path in paths}
        _added.update(new := _folders[key].difference(sys.path))
        sys.path.extend(new)
    try:
        yield key
    finally:
        if key:
            with _lock:
                del _folders[key]
                _drop_unused()
            _collect_if_grown()


def load_tools(path: Path, key: str) -> list[Tool]:
    if not path.is_file():
        raise UsageError(f"There is no tools file {path}.")
    try:
        module = importlib.import_module(_module_name(key, str(path)))
    except BaseException as error:
        on_main_thread = threading.current_thread() is threading.main_thread()
        if isinstance(error, KeyboardInterrupt) and on_main_thread:  # it may be the user's Ctrl+C
            raise
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise UsageError(f"{place}: {describe(error)}") from None
    functions = dict.fromkeys(filter(is_declared, vars(module).values()))
    if not functions:
        raise UsageError(f"{path} declares no tools. Put @tool, from `agent`, on a function.")
    return [Tool.of(function) for function in functions]


def _module_name(key: str, path: str) -> str:
    """A path that ends in a slash names the package that holds a run's neighbours."""
    return _PREFIX + key + quote(os.fsencode(path)).replace(".", "%2E")


def _key_and_path(name: str) -> tuple[str, str]:
    key, slash, quoted = name.removeprefix(_PREFIX).partition(".")[0].partition("/")
    return key, slash + os.fsdecode(unquote_to_bytes(quoted))


def _drop_unused() -> None:
    """Remove all that would keep an ended run's modules in memory."""
    loggers = logging.Logger.manager.loggerDict
    for names in (sys.modules, loggers):
        for name in [name for name in names.copy() if name.startswith(_PREFIX)]:
            if (key := _key_and_path(name)[0]) and key not in _folders:
                names.pop(name, None)
                globals().pop(name.removeprefix(_PREFIX), None)  # a submodule is an attribute too
    for folder in _added.difference(*_folders.values()):
        _added.remove(folder)
        sys.path_importer_cache.pop(folder, None)
        while folder in sys.path:  # a tools file may have added it again
            sys.path.remove(folder)


def _collect_if_grown() -> None:
    """Modules are reference cycles, and Python's collector does not see how much data they hold."""
    global _collect_at_bytes
    if psutil.Process().memory_info().rss > _collect_at_bytes:
        for clear_cache in getattr(typing, "_cleanups", ()):  # they hold the modules' classes
            clear_cache()
        gc.collect()
        _collect_at_bytes = psutil.Process().memory_info().rss * 5 // 4


def _is_a_neighbour(folder: str, name: str) -> bool:
    """Whether this name means Python source in the folder. An installed module comes first."""
    if name in _programs_modules or name in sys.stdlib_module_names:
        return False
    if not (own := PathFinder.find_spec(name, [folder])):
        return False
    places = _places(own)
    installed = PathFinder.find_spec(name, [one for one in sys.path if one not in _added])
    if installed and _places(installed) != places:
        return False
    # Compiled code cannot be loaded twice.
    files = (file for place in places for file in (place, *place.rglob("*")))
    return not any(file.name.endswith(tuple(EXTENSION_SUFFIXES)) for file in files)


def _places(spec: ModuleSpec) -> set[Path]:
    return {Path(one).resolve() for one in spec.submodule_search_locations or [spec.origin or ""]}


def _builtins_for(prefix: str, folder: str) -> dict[str, Any]:
    """Return builtins with which `import helper` gives the module `helper` under this prefix."""

    @cache
    def is_own(name: str) -> bool:
        return _is_a_neighbour(folder, name)

    def import_own(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        top = name.partition(".")[0]
        # C code, such as pickle's, passes an empty list, and then looks for the plain name.
        if level or fromlist == [] or not is_own(top):
            module = builtins.__import__(name, globals, locals, fromlist, level)
            return own_importlib if module is importlib and fromlist != [] else module
        module = builtins.__import__(prefix + name, globals, locals, fromlist)
        return module if fromlist else sys.modules[prefix + top]

    def import_module(name: str, package: str | None = None) -> ModuleType:
        is_relative = name.startswith(".")
        own = prefix if not is_relative and is_own(name.partition(".")[0]) else ""
        return importlib.import_module(own + name, package)

    own_importlib = ModuleType("importlib")
    vars(own_importlib).update(import_module=import_module, __getattr__=partial(getattr, importlib))
    return vars(builtins) | {"__import__": import_own}


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Always from the source, and with no __pycache__, as for a script."""
        return self.source_to_code(self.get_data(self.path), self.path)

    def exec_module(self, module: ModuleType) -> None:
        key, path = _key_and_path(module.__name__)
        if key:
            folder = path.rpartition("/")[0] + "/"
            package = importlib.import_module(_module_name(key, folder))
            vars(module)["__builtins__"] = package.__builtins__
        if not path.endswith("/"):
            module.__package__ = ""  # a script has none
        super().exec_module(module)


class _PackageLoader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = _builtins_for(f"{module.__name__}.", module.__path__[0])


class _Finder:
    @staticmethod
    def find_spec(name: str, places: Sequence[str] | None, *_: object) -> ModuleSpec | None:
        if not name.startswith(_PREFIX) or not (path := _key_and_path(name)[1]):
            return None
        if "." in name.removeprefix(_PREFIX):  # a neighbour, or a part of one
            spec = PathFinder.find_spec(name, places)
            if spec and isinstance(spec.loader, SourceFileLoader):
                spec.loader = _Loader(name, spec.loader.path)
            return spec
        if path.endswith("/"):
            spec = ModuleSpec(name, _PackageLoader())
            spec.submodule_search_locations = [str(Path(path))]
            return spec
        return importlib.util.spec_from_file_location(
            name, path, loader=_Loader(name, path), submodule_search_locations=None
        )


sys.meta_path.insert(0, _Finder)
