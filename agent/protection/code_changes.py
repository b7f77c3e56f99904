"""Find the code that has changed since a given time, as opposed to data."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from agent.protection.check_scripts import scripts_of
from agent.protection.walk import walk
from agent.state.workspace_names import CACHES

_SUFFIXES = frozenset(
    "py pyw pyx pth ipynb sh bash zsh ksh csh fish bats awk pl pm rb php lua tcl js mjs cjs jsx ts "
    "tsx r rmd jl m c h cc cpp cxx hpp cu f for f77 f90 f95 f03 f08 rs go java kt scala groovy "
    "gradle swift cs hs ml ex exs erl zig so dylib jar mk make cmake smk nf wdl cwl sbatch slurm "
    "pbs lsf".split()
)
# These tell a build tool, or an interpreter as it starts, what to run.
_NAMES = frozenset(
    "makefile gnumakefile cmakelists.txt meson.build justfile snakefile rakefile gemfile tox.ini "
    "pyproject.toml setup.cfg pytest.ini requirements.txt pyvenv.cfg pixi.toml cargo.toml "
    "package.json pom.xml dvc.yaml .pre-commit-config.yaml .rprofile matplotlibrc".split()
)
_CLOCK_TICK = 0.02  # by which a file's time can lag behind the clock


def changed_files(folders: Sequence[str], since: datetime) -> dict[Path, bool]:
    """Find the files that have changed, each with whether it is code by its name or content."""
    paths = (path for folder in folders for path in _changed_files(Path(folder), since.timestamp()))
    return {path: _is_code(path) for path in paths}


def code_among(changed: dict[Path, bool], root: Path, command: str) -> list[str]:
    """Name the changed files that are code. What `command` runs is code, whatever its name."""
    scripts = {root / name for name in scripts_of([command], root)}
    paths = (path for path, is_code in changed.items() if is_code or path in scripts)
    return sorted(str(path).removeprefix(f"{root}/") for path in paths)


def _changed_files(top: Path, began: float) -> Iterator[Path]:
    """Installed packages are included, since the file history would not show their changes."""
    for folder in walk(top):
        folder.folders = [one for one in folder.folders if one.name not in (".git", *CACHES)]
        for entry in folder.files:
            with suppress(OSError):
                is_new = _is_newer(entry.stat(follow_symlinks=False), began)
                if is_new or _is_newer(entry.stat(), began):
                    yield top / folder.path / entry.name


def _is_newer(status: os.stat_result, began: float) -> bool:
    """No command can set this time. Some filesystems, such as Lustre, round it to a second."""
    return status.st_ctime + (1 if status.st_ctime.is_integer() else _CLOCK_TICK) >= began


def _is_code(path: Path) -> bool:
    if path.suffix.lower()[1:] in _SUFFIXES or path.name.lower() in _NAMES:
        return True
    with suppress(OSError):
        if path.is_file() and os.access(path, os.X_OK):  # on some filesystems, every file is
            with path.open("rb") as file:
                return file.read(4).startswith((b"#!", b"\x7fELF"))
    return False
