"""Load the tools that a `--tools` file declares."""

import importlib.util
import sys
import traceback
import zlib
from importlib.machinery import SourceFileLoader
from pathlib import Path

from agent.errors import UsageError
from agent.tools.declare import Tool, is_declared


def load_tools(path: Path) -> list[Tool]:
    if not path.is_file():
        raise UsageError(f"There is no tools file {path}.")
    name = f"stayer_tools_{zlib.crc32(bytes(path)):x}"
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # it may import its neighbours, as a script can
    try:
        exec(loader.source_to_code(path.read_bytes(), str(path)), vars(module))
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise UsageError(f"{place}: {type(error).__name__}: {error}") from None
    functions = dict.fromkeys(filter(is_declared, vars(module).values()))
    if not functions:
        raise UsageError(f"{path} declares no tools. Put @tool, from `agent`, on a function.")
    return [Tool.of(function) for function in functions]
