"""Let a sandboxed command commit under `--writable .git`, but not change what git will run."""

import os
import shlex
from contextlib import suppress
from pathlib import Path

from agent.common.fs import checkout_of
from agent.state.options import Options
from agent.workspace.protection import git_folders
from agent.workspace.walk import escaped

# These name programs for git to run, or lead to the settings that do.
SETTINGS = ("config", "config.worktree", "hooks", "commondir", "gitdir", "modules")
# Runs a command while the index marks the hidden paths as unchanged. The last command to end
# removes the marks, and those that a killed one has left. A person's own marks stay.
_WITH_MARKS = """
exec 9<> {marks} && flock -s 9 || exit
{git} ls-files -zv -- {names} | sed -zn 's/^[Hh] //p' | tee -a {marks} |
    xargs -0r flock {folder} {git} update-index --skip-worktree -- || exit
trap : HUP INT TERM
"$@"
code=$?
exec 9<> {marks}
flock -n 9 && xargs -0r {git} ls-files -z -- < {marks} |
    xargs -0r {git} update-index --no-skip-worktree -- && : > {marks}
exit $code
"""


def writable_git_folders(options: Options) -> list[Path]:
    """List the git folders that --writable names. `.git` stands for those of its checkout."""
    named = [Path(one) for one in options.writable]
    checkouts = (checkout_of(one.parent) for one in named if one.name == ".git")
    folders = [folder for one in checkouts if one for folder in git_folders(one)]
    own = git_folders(checkout_of(options.root) or options.root)
    return folders if {*folders, *named}.isdisjoint(own) else list(dict.fromkeys(folders + own))


def with_marks(checkout: Path, folder: Path, names: list[str]) -> list[str]:
    """List the words to put before a command, so that it cannot commit these paths as empty.

    A copy of the index will not do here, since git cannot replace a file that is mounted.
    """
    words = {
        "git": ["git", "-C", str(checkout), "--literal-pathspecs"],
        "folder": [str(folder)],
        "marks": [str(folder / "stayer-marks")],
        "names": names,
    }
    script = _WITH_MARKS.format_map({key: shlex.join(value) for key, value in words.items()})
    return ["/bin/sh", "-c", script, "sh"]


def excluding(exclude: Path, names: list[str]) -> bytes:
    """Return git's list of paths to ignore, with these, so that `git add -A` passes over them."""
    with suppress(OSError):  # only what exists can be replaced
        exclude.parent.mkdir(exist_ok=True)
        exclude.touch(exist_ok=False)
    return exclude.read_bytes() + os.fsencode("".join(f"\n/{escaped(one)}" for one in names))
