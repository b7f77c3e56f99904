"""Load the tools that a `--tools` file declares."""

import importlib
import logging
import sys
import threading
import traceback
from pathlib import Path

from agent.errors import UsageError
from agent.tools import user_imports
from agent.tools.containment import describe
from agent.tools.declare import Tool, is_declared
from agent.tools.user_modules import UserModules, kept

__path__: list[str] = []  # only a package can have submodules, which the users' copies are
logging.getLogger(__name__)  # or a placeholder would keep the loggers of every copy
user_imports.install()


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
    if any(one.sources.get(path) for one in kept.copy().values() if one is not modules):
        failure += ". The file runs once for each user, and has run for another in this process."
    return failure
