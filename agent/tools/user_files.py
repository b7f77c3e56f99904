"""Load the tools that a `--tools` file declares.

The file's module is named as a submodule of this one, with its path in the name. So a worker that
`multiprocessing` spawns can import it by name, as it must to unpickle the file's functions.
"""

import importlib.util
import os
import sys
import threading
import traceback
import zlib
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from urllib.parse import quote, unquote_to_bytes

from agent.errors import UsageError
from agent.tools.containment import describe
from agent.tools.declare import Tool, is_declared

__path__: list[str] = []  # only a package can have submodules
tool_folders: set[Path] = set()  # which are on sys.path for a tools file's sake


def load_tools(path: Path) -> list[Tool]:
    if not path.is_file():
        raise UsageError(f"There is no tools file {path}.")
    name = f"{__name__}.{quote(bytes(path)).replace('.', '%2E')}"
    spec = _Finder.find_spec(name)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.modules[f"stayer_tools_{zlib.crc32(bytes(path)):x}"] = module  # as 0.1.0's pickles name it
    if str(path.parent) not in sys.path:
        tool_folders.add(path.parent)
        sys.path.append(str(path.parent))  # it may import its neighbours, as a script can
    try:
        spec.loader.exec_module(module)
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


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Always from the source, and with no __pycache__, as for a script."""
        return self.source_to_code(self.get_data(self.path), self.path)

    def exec_module(self, module: ModuleType) -> None:
        module.__package__ = ""  # a script has none
        super().exec_module(module)


class _Finder:
    @staticmethod
    def find_spec(name: str, *_: object) -> ModuleSpec | None:
        package, _dot, quoted = name.rpartition(".")
        if package != __name__:
            return None
        if not (path := os.fsdecode(unquote_to_bytes(quoted))).startswith("/"):
            return None
        return importlib.util.spec_from_file_location(
            name, path, loader=_Loader(name, path), submodule_search_locations=None
        )


sys.meta_path.append(_Finder)
