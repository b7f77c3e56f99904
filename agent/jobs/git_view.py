"""Keep git's view true in the sandbox, where a tracked file that is hidden would look changed."""

import hashlib
import os
import subprocess
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from agent.jobs.bubblewrap import Confinement, Policy

# Prints a copy of the index in which git takes these paths to be unchanged. A repository's
# settings can name programs for git to run, so this runs in the sandbox too.
_MARK = """
cd "$1" && copy=$(mktemp -p /dev/shm) && cp -p "$2" "$copy" && shift 2 || exit
export GIT_INDEX_FILE=$copy GIT_LITERAL_PATHSPECS=1
git ls-files -z -- "$@" | git -c core.splitIndex=false update-index -z --skip-worktree --stdin
cat "$copy"
"""


def git_folders(checkout: Path) -> list[Path]:
    """List where git keeps a checkout's records. For a linked worktree, that is elsewhere."""
    folders = [checkout / ".git"]
    with suppress(OSError, ValueError):
        folders[0] = checkout / folders[0].read_text().removeprefix("gitdir:").strip()
        folders.append(folders[0] / (folders[0] / "commondir").read_text().strip())
    return [one.resolve() for one in folders if os.path.isfile(one / "HEAD")]  # noqa: PTH113


def checkout_of(path: Path) -> Path | None:
    return next((one for one in path.parents if os.path.lexists(one / ".git")), None)


class Indexes:
    """Copies of git's index files, each made again only when its original has changed."""

    def __init__(self) -> None:
        self._copies: dict[Path, tuple[object, Path | None]] = {}

    def replacing(self, hidden: Iterable[Path], policy: Policy) -> dict[str, str]:
        """Return each index that may list a hidden path, with the copy to show in its place."""
        by_checkout = defaultdict[Path, list[str]](list)
        for path in sorted(hidden):
            if checkout := checkout_of(path):
                by_checkout[checkout].append(str(path.relative_to(checkout)))
        replaced = {}
        for checkout, names in by_checkout.items():
            with suppress(OSError, IndexError, subprocess.SubprocessError):  # git needs no copy
                index = git_folders(checkout)[0] / "index"
                version = index.stat().st_ctime_ns, names
                known, copy = self._copies.get(index, (None, None))
                if known != version or (copy and not copy.exists()):
                    self._copies[index] = version, None
                    self._copies[index] = version, (copy := _marked(checkout, index, names, policy))
                if copy:
                    replaced[str(index)] = str(copy)
        return replaced


def _marked(checkout: Path, index: Path, names: list[str], policy: Policy) -> Path | None:
    content, written = index.read_bytes(), index.stat().st_mtime_ns
    is_compressed = content[7:8] == b"\4"  # version 4 shortens the names
    if not (is_compressed or any(os.fsencode(name) in content for name in names)):
        return None
    sandbox = Confinement(policy, {"PATH": os.environ.get("PATH", os.defpath)})
    command = ["/bin/sh", "-c", _MARK, "sh", str(checkout), str(index), *names]
    code, marked = sandbox.run(command, stderr=subprocess.DEVNULL)
    if code:
        return None
    copy = Path(policy["scratch"], f"index-{hashlib.sha256(bytes(index)).hexdigest()[:16]}")
    copy.unlink(missing_ok=True)  # a running command keeps the old one
    copy.write_bytes(marked)
    os.utime(copy, ns=(written, written))  # git compares this with the files' times
    return copy
