"""Run git outside the sandbox, in such a way that it starts nothing that a model may have written.

That rules out hooks, a file system monitor, a remote's helper, and a program in the working
folder. A command that reads or writes the files' contents needs `filters_off` as well.
"""

import os
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from agent.common.errors import UsageError
from agent.common.fs import checkout_of
from agent.common.text import counted, one_line

_NO_HELPERS = ("-c", "core.fsmonitor=false", "-c", "core.hooksPath=/dev/null")
_OWN_VARIABLES = {"GIT_ALLOW_PROTOCOL": "none", "LC_ALL": "C", "STAYER_EMPTY": ""}
_LOCATIONS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_NAMESPACE")
_FILTER_KEYS = ("clean", "smudge", "process", "required")


class GitError(UsageError):
    """Git is missing, has failed, or took too long."""


def git(
    folder: Path, *words: str, given: bytes = b"", timeout: float = 30, held: Sequence[int] = ()
) -> str:
    """Return what git prints. It inherits the `held` locks, since it may outlive this process."""
    env = without_git_locations(os.environ) | _OWN_VARIABLES
    env["PATH"] = os.pathsep.join(filter(os.path.isabs, os.get_exec_path()))
    try:
        ran = subprocess.run(
            ["git", *_NO_HELPERS, *words],
            cwd=folder,
            env=env,
            input=given,
            capture_output=True,
            timeout=timeout,
            pass_fds=held,
            start_new_session=True,  # so that Ctrl-C does not cut it off
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise GitError(f"git took more than {timeout:g} s.") from None
    except OSError as error:
        raise GitError(f"git could not be started: {error.strerror}: {error.filename}") from None
    if ran.returncode:
        raise GitError(f"git says: {one_line(ran.stderr.decode(errors='replace'), 500)}")
    return os.fsdecode(ran.stdout).removesuffix("\n")


def ask_git(folder: Path, *words: str, given: bytes = b"", timeout: float = 30) -> str:
    """Return what git prints, or nothing if it fails or there is no repository."""
    with suppress(GitError):
        return git(folder, *words, given=given, timeout=timeout) if checkout_of(folder) else ""
    return ""


def without_git_locations(env: Mapping[str, str]) -> dict[str, str]:
    """Leave out the variables, set in a hook for example, that point git at another checkout."""
    return {name: value for name, value in env.items() if name not in _LOCATIONS}


def filters_in(config: str) -> set[str]:
    """Name the filters that the output of `git config --list -z` defines."""
    keys = (entry.partition("\n")[0] for entry in config.split("\0"))
    return {key[7:].rpartition(".")[0] for key in keys if key.startswith("filter.")}


def filters_off(names: Iterable[str]) -> list[str]:
    """Return git's options that turn these filters off. With -c, a name could not hold a `=`."""
    return [f"--config-env=filter.{n}.{key}=STAYER_EMPTY" for n in names for key in _FILTER_KEYS]


def changed_paths(root: Path, timeout: float = 30) -> list[str]:
    """List what `git status` would, from the top of the checkout, without writing to it."""
    off = filters_off(filters_in(git(root, "config", "--list", "-z", timeout=timeout)))
    status = ("status", "--porcelain", "-z", "--no-renames", "--ignore-submodules=dirty")
    printed = git(root, *off, "--no-optional-locks", *status, timeout=timeout)
    return [entry[3:] for entry in printed.split("\0")[:-1]]


def git_state(root: Path) -> str:
    """Describe the branch and its changes in about a second. Outside a repository, return ""."""
    state = ""
    with suppress(GitError):
        branch = git(root, "branch", "--show-current", timeout=0.5)
        state = f"git branch {one_line(branch, 100)}" if branch else "git with a detached HEAD"
        state += f", {counted(len(changed_paths(root, timeout=1)), 'uncommitted change')}"
    return state
