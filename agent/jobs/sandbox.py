"""Decide what a run's sandboxed commands may change and see, and whether that can be enforced."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from agent.common.errors import Pause, UsageError
from agent.common.fs import checkout_of, start_of
from agent.common.settings import config_file
from agent.common.text import one_line
from agent.common.threads import Throttle
from agent.jobs.bubblewrap import FEW_PATHS, Confinement, Policy, Scratch, caches
from agent.jobs.writable_git import SETTINGS, excluding, with_marks, writable_git_folders
from agent.state.attempt import Job
from agent.state.options import Options
from agent.store.layout import IGNORE_FILE
from agent.store.ownership import is_stored
from agent.workspace.hiding import Hiding
from agent.workspace.protection import (
    PARTLY_SEARCHED,
    Found,
    git_folders,
    hidden_paths,
    read_only_paths,
    search,
)
from agent.workspace.walk import Memos, Patterns

_MOST_MOUNTS = 2000  # bubblewrap takes 9,000 arguments at most
_MOST_SCRIPTS = 1000  # that are read to see if one saves to checkpoints/
_SCRIPT_BYTES = 100_000
_CHECKPOINTS = re.compile(rb"\bcheckpoints\b(?!/\*)")  # a glob names no new file
_TOO_MANY = (
    f"The sandbox can guard {_MOST_MOUNTS:,} paths in the workspace, so it leaves the deepest .git "
    "folders and protected files writable. Choose a smaller --workspace, or protect whole folders."
)
_INSTALL = "`apt install bubblewrap`, `dnf install bubblewrap` or conda-forge's `bubblewrap`"
_NAMESPACES = (
    "It needs user namespaces. In Ubuntu 24.04 AppArmor blocks them, and so do most containers; "
    "docs/safety.md has the settings."
)
# Prints a copy of the index in which git takes these paths to be unchanged. A repository's
# settings can name programs for git to run, so this runs in the sandbox too.
_MARK = """
cd "$1" && copy=$(mktemp -p /dev/shm) && cp -p "$2" "$copy" && shift 2 || exit
export GIT_INDEX_FILE=$copy GIT_LITERAL_PATHSPECS=1
git ls-files -z -- "$@" | git -c core.splitIndex=false update-index -z --skip-worktree --stdin
cat "$copy"
"""


class Sandbox:
    """Guards the `trusted` files, which tell the agent what to do, and hides the `stores`."""

    def __init__(
        self, options: Options, trusted: Sequence[Path], stores: Sequence[Path], hiding: Hiding
    ) -> None:
        self._options, self._trusted, self._stores, self._hiding = options, trusted, stores, hiding
        self._patterns, self._program = Patterns(options.protect), shutil.which("bwrap")
        self._indexes: dict[Path, tuple[object, Path | None]] = {}  # the version and copy of each
        self._own_names = {store: set[str]() for store in stores}  # so that each is judged once
        self._found, self._memos, self._shares_checkpoints = Found(), Memos(), False
        self._throttle, self._lock = Throttle(), threading.Lock()

    def probe(self) -> None:
        """Raise UsageError unless a command can be confined here."""
        if cause := self.obstacle():
            raise UsageError(f"--sandbox cannot be enforced, so nothing was run: {cause}")

    def obstacle(self) -> str:
        """Say why no command can be confined here, and what to install. Return "" if one can."""
        if sys.platform != "linux":
            return "bubblewrap exists only on Linux. Use a Linux container or machine."
        if not self._program:
            return f"`bwrap` is not on the PATH. Install it with {_INSTALL}."
        try:
            _abilities(self._program, *caches(os.environ).values())
        except subprocess.SubprocessError as error:
            return f"{self._program} failed ({one_line(str(error), 300)}). {_NAMESPACES}"
        except OSError as error:
            return f"it could not be started ({error})."
        return ""

    def policy(self, folder: Path, job: Job) -> tuple[Policy, set[str]]:
        """Make a job's policy, and any warnings about it. This searches, so use a thread."""
        with self._lock:
            self._shares_checkpoints |= bool(_CHECKPOINTS.search(os.fsencode(job.command)))
            stored = self._search()
            warnings = set() if self._found.is_whole else {PARTLY_SEARCHED}
            policy = self._paths(stored, self._scratch(folder), warnings)
            with suppress(OSError, subprocess.SubprocessError):  # the command will say why
                abilities = _abilities(policy["program"], *caches(os.environ).values())
                policy["nsenter"], policy["overlays"] = abilities
            replaced, wrapper = self._for_git(policy)
        for path in (folder / IGNORE_FILE for folder in (*self._stores, *stored)):
            if is_stored(str(path.parent), IGNORE_FILE) and self._is_writable(path):
                replaced[str(path)] = str(path)  # or `git clean` would try to remove its folder
        if job.executor != "local":  # the node has its own temporary folder, and its own kernel
            policy.update({"scratch": "", "nsenter": "", "overlays": False})
        return policy | {"replaced": replaced, "wrapper": wrapper}, warnings

    def _paths(self, stored: list[Path], scratch: Scratch, warnings: set[str]) -> Policy:
        options, root, found = self._options, self._options.root, self._found
        program, environment = self._program or "bwrap", read_only_paths(options)
        if self._is_writable(settings := config_file().parent):
            with suppress(OSError):  # what does not exist cannot be hidden
                settings.mkdir(0o700, parents=True, exist_ok=True)
        hidden = [*hidden_paths(options), *stored, *map(root.joinpath, found.env_files)]
        hidden = [path for path in dict.fromkeys(hidden) if _is_to_hide(path)]
        by_pattern = self._hidden_by_pattern(warnings)
        hidden += by_pattern
        git = writable_git_folders(options)
        named = (Path(one) for one in options.writable if not one.endswith("/.git"))
        writable = _outside(by_pattern, (*named, *git))
        # The workspace's own is guarded whoever made it, since Stayer and the person run git there.
        repositories = (one for one in found.repositories if not _is_made_in(scratch, root / one))
        guarded = [*map(root.joinpath, (".git", *repositories, *found.protected))]
        guarded += filter(self._is_writable, map(Path, found.link_targets))
        guarded.sort(key=lambda path: len(path.parts))
        if len(guarded) > (budget := max(_MOST_MOUNTS - len(hidden), FEW_PATHS)):
            warnings.add(_TOO_MANY)
        checkout = checkout_of(root)
        repository = _outside(by_pattern, git_folders(checkout or root))
        read_only = [*guarded[:budget], *repository, *self._trusted, *environment, Path(program)]
        settings_of_git = [folder / name for folder in git for name in SETTINGS]
        if git:
            read_only = [path for path in read_only if Path(os.path.realpath(path)) not in git]
            read_only += [*settings_of_git, *(folder / "worktrees" for folder in git)]
        if git and options.branch:  # those of the person's own checkout
            read_only += [Path(options.branch.repository, name) for name in ("index", "HEAD")]
        trusted = [Path(".env").absolute(), root / ".env", *self._trusted, *environment]
        trusted = [*filter(self._is_writable, trusted), *settings_of_git]
        shown = [Path.home(), *([options.branch.checkout] if options.branch else [])]
        return Policy(
            program=program,
            network=options.network is True,
            writable=list(map(str, (root, *writable))),
            read_only=list(map(str, read_only)),
            hidden=list(map(str, hidden)),
            trusted=list(dict.fromkeys(map(str, trusted))),
            visible=list(map(str, (*environment, *repository, checkout or root, *shown))),
            scratch=str(scratch.path),
        )

    def _hidden_by_pattern(self, warnings: set[str]) -> list[Path]:
        """Search for what --hide covers. This is never put off, since a new file may match."""
        known = len(self._hiding.repositories)
        try:
            paths = self._hiding.search()
        except UsageError as error:
            raise Pause("workspace", str(error)) from None
        warnings.update(list(self._hiding.repositories.values())[known:])
        return paths

    def _search(self) -> list[Path]:
        """Search the workspace, unless that was done too lately, and list all agents' files."""
        root, starts = self._options.root, {"", *self._patterns.starts}
        if self._throttle.is_due:
            with self._throttle.timed():
                left_out = set(map(str, self._in_the_stores()))
                self._found = search(root, self._patterns, starts, left_out, self._memos)
            scripts = map(root.joinpath, self._found.scripts[:_MOST_SCRIPTS])
            if not self._shares_checkpoints:  # as a script that trains a model often does
                texts = (start_of(script, _SCRIPT_BYTES) for script in scripts)
                self._shares_checkpoints = any(map(_CHECKPOINTS.search, texts))
        found = map(root.joinpath, self._found.stored)
        others = (one for one in found if {one, one.parent}.isdisjoint(self._stores))
        return [path for path in (*self._in_the_stores(), *others) if path.name != IGNORE_FILE]

    def _in_the_stores(self) -> Iterator[Path]:
        """Yield each store, or only what is Stayer's in it if the user's files go there too.

        Hiding all of it is faster, and covers what is saved while a command runs.
        """
        root = self._options.root
        for store in self._stores:
            names = set(os.listdir(store) if store.is_dir() else ())  # noqa: PTH208
            may_hide_all, own = not root.is_relative_to(store), self._own_names[store]
            if may_hide_all and len(names) > _MOST_MOUNTS:
                yield store
                continue
            own &= names
            own |= {name for name in names - own if is_stored(str(store), name)}
            is_shared = self._shares_checkpoints and store == root / "checkpoints"
            is_shared |= any(os.path.lexists(store / name) for name in names - own)
            yield from [store] if may_hide_all and not is_shared else map(store.joinpath, own)

    def _for_git(self, policy: Policy) -> tuple[dict[str, str], list[str]]:
        """Return a policy's `replaced` and `wrapper`, which keep git off the hidden paths.

        Without them, a tracked file that is hidden would look changed, and be committed as empty.
        """
        by_checkout, replaced, wrapper = defaultdict[Path, list[str]](list), {}, []
        for path in sorted(filter(self._is_writable, map(Path, policy["hidden"]))):
            if checkout := checkout_of(path.parent):
                by_checkout[checkout].append(str(path.relative_to(checkout)))
        for checkout, names in by_checkout.items():
            with suppress(OSError, IndexError, subprocess.SubprocessError):  # git needs no copy
                git = git_folders(checkout)
                index, exclude = git[0] / "index", git[-1] / "info/exclude"
                if can_commit := str(git[0]) in policy["writable"]:
                    replaced[str(exclude)] = str(
                        _copy_of(exclude, excluding(exclude, names), policy)
                    )
                version = index.stat().st_ctime_ns, names
                known, copy = self._indexes.get(index, (None, None))
                if known != version or (copy and not copy.exists()):
                    self._indexes[index] = version, None  # so that a failure is not repeated
                    copy = _marked(checkout, index, names, policy)
                    self._indexes[index] = version, copy
                if copy and can_commit and not index.with_suffix(".lock").exists():
                    wrapper += with_marks(checkout, git[0], names)
                elif copy:
                    replaced[str(index)] = str(copy)
        return replaced, wrapper

    def _scratch(self, folder: Path) -> Scratch:
        usual, other = map(Scratch, sorted(_scratch_folders(folder), key=self._is_writable))
        try:
            usual.make()
        except OSError:
            return other
        return usual

    def _is_writable(self, path: Path) -> bool:
        return any(map(path.is_relative_to, (self._options.workspace, *self._options.writable)))


def remove_temporary_files(folder: Path) -> None:
    """Delete the /tmp and the caches of the sandbox of the agent that has this folder."""
    for path in _scratch_folders(folder):
        Scratch(path).remove()


def _scratch_folders(folder: Path) -> list[Path]:
    """List where the scratch may be. The second serves if TMPDIR is unusable or writable."""
    name = f"stayer-{os.getuid()}/{hashlib.sha256(bytes(folder)).hexdigest()[:16]}"
    return [Path(os.environ.get("TMPDIR") or "/tmp", name).resolve(), Path("/var/tmp", name)]


def _is_made_in(scratch: Scratch, git: Path) -> bool:
    """Return whether one of the agent's sandboxed commands made this repository."""
    return any(os.path.lexists(one / scratch.git_mark) for one in git_folders(git.parent)[:1])


def _outside(hidden: list[Path], paths: Iterable[Path]) -> list[Path]:
    """Leave out the paths that are in a hidden folder, since mounting one would show it."""
    return [path for path in paths if not any(map(path.is_relative_to, hidden))]


def _is_to_hide(path: Path) -> bool:
    """Return whether the path exists and is no virtualenv, as a folder named .env may be."""
    return os.path.exists(path) and not os.path.exists(path / "pyvenv.cfg")  # noqa: PTH110


@cache
def _abilities(program: str, *caches: str) -> tuple[str, bool]:
    """Find by trial the `nsenter` and `overlays` of a policy. Only a success is remembered.

    Overlays need bubblewrap 0.11, Linux 5.11, and `caches` on a filesystem that allows them.
    """
    nsenter = shutil.which("nsenter") or ""
    for ability in ((nsenter, True), (nsenter, False), ("", False)):
        with tempfile.TemporaryDirectory() as folder:
            policy = Policy(
                program=program,
                network=False,
                writable=[folder],
                read_only=[],
                hidden=[],
                trusted=[],
                scratch=f"{folder}/scratch/trial",
                nsenter=ability[0],
                overlays=ability[1],
            )
            sandbox = Confinement(policy, os.environ)
            code, said = sandbox.run(["/bin/sh", "-c", ":"], stderr=subprocess.STDOUT)
        if code == 0:
            return ability
    raise subprocess.SubprocessError(said.decode(errors="replace") or f"exit code {code}")


def _marked(checkout: Path, index: Path, names: list[str], policy: Policy) -> Path | None:
    """Copy an index, with these paths marked as unchanged. Return None if it needs no copy."""
    content, written = index.read_bytes(), index.stat().st_mtime_ns
    is_compressed = content[7:8] == b"\4"  # version 4 shortens the names
    if not (is_compressed or any(os.fsencode(name) in content for name in names)):
        return None
    sandbox = Confinement(policy, {"PATH": os.environ.get("PATH", os.defpath)})
    command = ["/bin/sh", "-c", _MARK, "sh", str(checkout), str(index), *names]
    code, marked = sandbox.run(command, stderr=subprocess.DEVNULL)
    if code:
        return None
    copy = _copy_of(index, marked, policy)
    os.utime(copy, ns=(written, written))  # git compares this with the files' times
    return copy


def _copy_of(path: Path, content: bytes, policy: Policy) -> Path:
    """Write the file that a command is to see in place of this one."""
    copy = Path(policy["scratch"], f"{path.name}-{hashlib.sha256(bytes(path)).hexdigest()[:16]}")
    (draft := copy.with_suffix(".new")).write_bytes(content)
    return draft.replace(copy)  # a running command keeps the old one
