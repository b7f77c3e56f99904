"""Give a worktree what the person's checkout has and git does not: data, environments and `.env`.

Folders and large files are linked, so the sandbox keeps them read-only. Small files are copied,
since a script that is a link would import the checkout's code.
"""

import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote

from agent.common.fs import start_of
from agent.common.git import git, without_git_locations
from agent.common.settings import is_env_file
from agent.state.options import Branch
from agent.store.ownership import is_stored, stored_names
from agent.workspace.diff import CACHE
from agent.workspace.walk import is_environment

LARGEST_COPIED = 1_000_000  # bytes
OUTPUT = re.compile(
    r"(^|/)(_?build|dist|target|out(puts?)?|results?|te?mp|logs?|runs|checkpoints|htmlcov"
    r"|coverage|\.(tox|nox|next|gradle)|[^/]*\.egg-info)/|\.(o|log|coverage)$"
)


def untracked(checkout: Path, *flags: str) -> list[str]:
    return git(checkout, "ls-files", "-oz", "--exclude-standard", *flags).split("\0")[:-1]


def ignored(checkout: Path) -> Iterator[str]:
    """Yield the ignored paths, but for caches and output, which tools must be able to write."""
    names = sorted(untracked(checkout, "--ignored", "--directory"))
    for name, following in pairwise((*names, "")):
        # Git also lists a folder that merely holds nothing else, and then what is in it.
        is_a_parent = name.endswith("/") and following.startswith(name)
        if is_a_parent and not is_environment(str(checkout / name)):
            continue
        if CACHE.search(name) or OUTPUT.search(name):
            continue
        if name.endswith("node_modules/"):  # each package by itself, since caches go there too
            inner = os.listdir(checkout / name)
            yield from (name + one for one in inner if not one.startswith((".cache", ".vite")))
        else:
            yield name


def borrow(checkout: Path, worktree: Path, names: Iterable[str]) -> dict[str, int]:
    """Link or copy these paths, and return each with its time, which shows a later change."""
    times = {}
    for name in names:
        source, path = checkout / name, worktree / name
        is_a_store = os.access(f"{source}/", os.R_OK) and stored_names(source)
        if is_a_store or is_stored(str(source.parent), source.name) or os.path.lexists(path):
            continue
        if path.parent.resolve() != path.parent or path.parent.is_file() or not source.exists():
            continue  # since the worktree was first made, one of the two has changed
        path.parent.mkdir(parents=True, exist_ok=True)
        is_small = source.is_file() and source.stat().st_size < LARGEST_COPIED
        may_be_private = source.is_symlink() or is_env_file(source.name)
        if is_small and not may_be_private and os.access(source, os.R_OK):
            shutil.copy2(source, path)
        else:
            path.symlink_to(source)
        times[name.rstrip("/")] = path.lstat().st_mtime_ns
    return times


def editable_installs(checkout: Path, names: Iterable[str]) -> tuple[list[str], list[str]]:
    """List the checkout's folders that Python imports from, and the installs that name none.

    It reads the active environments, and any among the checkout's ignored `names`.
    """
    python = Path(shutil.which("python") or shutil.which("python3") or sys.executable)
    prefixes = {python.parents[1], Path(sys.prefix), Path.home() / ".local"}
    prefixes.update(checkout / name for name in names if name.endswith("/"))
    paths, others = os.environ.get("PYTHONPATH", "").split(os.pathsep), []
    for site in sorted(one for top in prefixes for one in top.glob("lib/python*/site-packages")):
        found = [line for file in site.glob("*.pth") for line in _text(file).splitlines()]
        for finder in site.glob("__editable___*_finder.py"):  # setuptools' for a flat layout
            for package, path in re.findall(r"'([\w.]+)': '(/[^']*)'", _text(finder)):
                tail = "/" + package.replace(".", "/")
                found += [path.removesuffix(tail)] if path.endswith(tail) else []
        for record in site.glob("*.dist-info/direct_url.json"):
            url = re.search(r'"file://([^"]*)"', text := _text(record))
            if url and '"editable": true' in text and _inside([unquote(url[1])], checkout):
                others += [] if _inside(found, Path(unquote(url[1]))) else [record.parent.stem]
        paths += found
    return _inside(paths, checkout), others


def environment_in(branch: Branch, env: dict[str, str]) -> dict[str, str]:
    """Adjust a command's variables, so that Python and git use the worktree."""
    paths = [
        *(str(Path(branch.worktree, one)) for one in branch.python_path),
        env.get("PYTHONPATH"),
    ]
    own = {"PYTHONPATH": os.pathsep.join(filter(None, paths))} if branch.python_path else {}
    if (branch.root / ".venv").is_symlink():  # or uv would install the worktree into the person's
        own["UV_NO_SYNC"] = "1"
    return without_git_locations(env) | own


def _inside(paths: list[str], folder: Path) -> list[str]:
    real = dict.fromkeys(Path(os.path.realpath(one)) for one in paths if one.startswith("/"))
    return [str(one.relative_to(folder)) for one in real if one.is_relative_to(folder)]


def _text(path: Path) -> str:
    return os.fsdecode(start_of(path, 100_000))
