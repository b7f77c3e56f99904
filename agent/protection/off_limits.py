"""What both the file tools and the sandbox keep from a model. These paths need not exist."""

import os
import site
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

import platformdirs

from agent.settings import config_file, env_files
from agent.state.options import Options
from agent.state.workspace_names import CREDENTIALS


def state_folder() -> Path:
    return platformdirs.user_state_path("stayer")


def hidden_paths(options: Options) -> list[Path]:
    """List what a model may not see: credentials, `.env` files and Stayer's own user folders."""
    credentials = _not_loosened(map(Path.home().joinpath, CREDENTIALS), options)
    settings = [*env_files(options.root), *env_files(Path.cwd()), config_file()]
    own = [config_file().parent, state_folder()]
    return [*credentials, *settings, *_not_around(own, options)]


def read_only_paths(options: Options) -> list[Path]:
    """List what a model may not change: Stayer, and the Python environment that it runs from."""
    package = Path(__file__).parents[1]
    installed = [*map(sysconfig.get_path, ("stdlib", "scripts")), *site.getsitepackages()]
    installed += [site.getusersitepackages(), f"{sys.prefix}/pyvenv.cfg"]
    paths = [*map(Path, (sys.prefix, sys.base_prefix, *installed))]
    paths += [package, package.with_name("main.py")]
    return _not_around(_not_loosened(paths, options), options)


def _not_loosened(paths: Iterable[Path], options: Options) -> list[Path]:
    """Leave out those that --writable names, and what lies inside them."""
    real = {path: Path(os.path.realpath(path)) for path in paths}
    named = [one for one in real.values() if str(one) in options.writable]
    return [path for path, one in real.items() if not any(map(one.is_relative_to, named))]


def _not_around(paths: Iterable[Path], options: Options) -> list[Path]:
    """Leave out a folder that holds the workspace, as the prefix /usr holds /usr/src/app."""
    return [path for path in paths if not options.root.is_relative_to(os.path.realpath(path))]
