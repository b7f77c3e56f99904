"""What git knows of the workspace: where its branches are, and which caches it ignores."""

import os
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

from agent.state.words import some_of

_CACHE = re.compile(
    r"(^|/)(__pycache__|\.\w*cache|\.parcel-cache|\.hypothesis|\.ipynb_checkpoints)/|\.py[co]$"
)


def branches(root: Path) -> tuple[str, ...]:
    """List each branch with its commit. The one that is checked out begins with a star."""
    printed = _git(root, "branch", "--format=%(HEAD)%(refname:short) at %(objectname:short)")
    return tuple(line.strip() for line in printed.decode(errors="replace").splitlines())


def what_stays(root: Path, before: tuple[str, ...] | None) -> str:
    """Describe how the branches have moved since `before`, which an undo does not take back."""
    if before is None or (now := branches(root)) == before:
        return ""

    def listed(lines: tuple[str, ...], others: tuple[str, ...]) -> str:
        moved = (line for line in lines if line not in others)
        return some_of(re.sub(r"^\*(.*)", r"\1 (checked out)", line) for line in moved) or "none"

    return (
        "An undo does not take back git's commits or a change of branch, so `git status` may show "
        f"the undone files as changes. Branches before: {listed(before, now)}. "
        f"Now: {listed(now, before)}."
    )


def ignored_caches(root: Path, paths: Iterable[str]) -> set[str]:
    """Select the paths that are in a cache and that git ignores. Ignored results are no cache."""
    if not (caches := [os.fsencode(f"./{path}") for path in paths if _CACHE.search(path)]):
        return set()
    printed = _git(root, "check-ignore", "--stdin", "-z", given=b"\0".join(caches))
    return {os.fsdecode(path).removeprefix("./") for path in printed.split(b"\0") if path}


def _git(root: Path, *words: str, given: bytes = b"") -> bytes:
    """Return what git prints, which is nothing where there is no repository or no git.

    A model may have written the repository's configuration, so git starts no helper program.
    """
    if not any(os.path.lexists(folder / ".git") for folder in (root, *root.parents)):
        return b""
    command = ["git", "-c", "core.fsmonitor=false", *words]
    env = os.environ | {"GIT_ALLOW_PROTOCOL": "none", "LC_ALL": "C"}
    try:
        ran = subprocess.run(
            command, cwd=root, env=env, input=given, capture_output=True, timeout=30, check=False
        )
    except (OSError, subprocess.TimeoutExpired):
        return b""
    return ran.stdout
