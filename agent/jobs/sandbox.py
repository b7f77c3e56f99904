"""The sandbox: what a run's commands may change and see, and whether that can be enforced."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from agent.clock import Throttle
from agent.errors import UsageError
from agent.jobs.bubblewrap import FEW_PATHS, Confinement, Policy
from agent.jobs.git_view import Indexes, checkout_of, git_folders
from agent.jobs.scratch import Scratch, caches
from agent.protection.off_limits import hidden_paths, read_only_paths
from agent.protection.patterns import Patterns
from agent.protection.search import PARTLY_SEARCHED, Found, search
from agent.settings import config_file
from agent.state.clean import one_line
from agent.state.options import Options
from agent.store.layout import IGNORE_FILE
from agent.store.ownership import is_stored

MOST_MOUNTS = 2000  # bubblewrap takes 9,000 arguments at most
_TOO_MANY = (
    f"The sandbox can guard {MOST_MOUNTS:,} paths in the workspace, so it leaves the deepest .git "
    "folders and protected files writable. Choose a smaller --workspace, or protect whole folders."
)
_INSTALL = "`apt install bubblewrap`, `dnf install bubblewrap` or conda-forge's `bubblewrap`"
_NAMESPACES = (
    "It needs user namespaces. In Ubuntu 24.04 AppArmor blocks them, and so do most containers; "
    "docs/safety.md has the settings."
)


class Sandbox:
    def __init__(self, options: Options, trusted: Sequence[Path], stores: Sequence[Path]) -> None:
        """`trusted` has the files that tell the agent what to do, and `stores` agents' folders."""
        self._options, self._trusted, self._stores = options, trusted, stores
        self._patterns, self._program = Patterns(options.protect), shutil.which("bwrap")
        self._found, self._stored, self._indexes = Found(), list[Path](), Indexes()
        self._throttle, self._lock = Throttle(), threading.Lock()

    def probe(self) -> None:
        """Raise UsageError unless a command can be confined here."""
        if cause := self.obstacle():
            raise UsageError(f"--sandbox cannot be enforced, so nothing was run: {cause}")

    def obstacle(self) -> str:
        """Say why no command can be confined here, and what to install. Empty if one can."""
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

    def policy(self, folder: Path, warn: Callable[[str], object]) -> Policy:
        """Make the policy of the agent that has this folder. It searches, so use a thread."""
        with self._lock:
            self._search()
            if not self._found.is_whole:
                warn(PARTLY_SEARCHED)
            policy = self._paths(warn)
            policy["scratch"] = str(min(_scratch_folders(folder), key=self._is_writable))
            with suppress(OSError, subprocess.SubprocessError):  # the command will say why
                abilities = _abilities(policy["program"], *caches(os.environ).values())
                policy["nsenter"], policy["overlays"] = abilities
            inside = filter(self._is_writable, map(Path, policy["hidden"]))
            replaced = self._indexes.replacing(inside, policy)
        for path in (folder / IGNORE_FILE for folder in self._stored):
            if self._is_writable(path) and os.path.isfile(path):  # noqa: PTH113
                replaced[str(path)] = str(path)  # or `git clean` would try to remove its folder
        return policy | {"replaced": replaced}

    def _paths(self, warn: Callable[[str], object]) -> Policy:
        options, root, found = self._options, self._options.root, self._found
        program, environment = self._program or "bwrap", read_only_paths(options)
        if self._is_writable(settings := config_file().parent):
            with suppress(OSError):  # what does not exist cannot be hidden
                settings.mkdir(0o700, parents=True, exist_ok=True)
        hidden = [*hidden_paths(options), *self._stored, *map(root.joinpath, found.env_files)]
        hidden = [path for path in dict.fromkeys(hidden) if _is_to_hide(path)]
        guarded = [*map(root.joinpath, (".git", *found.repositories, *found.protected))]
        guarded += filter(self._is_writable, map(Path, found.link_targets))
        guarded.sort(key=lambda path: len(path.parts))
        if len(guarded) > (room := max(MOST_MOUNTS - len(hidden), FEW_PATHS)):
            warn(_TOO_MANY)
        checkout = checkout_of(root / "any")
        repository = git_folders(checkout) if checkout else []
        read_only = [*guarded[:room], *repository, *self._trusted, *environment, Path(program)]
        trusted = [Path(".env").absolute(), root / ".env", *self._trusted, *environment]
        return Policy(
            program=program,
            network=options.network,
            writable=[options.workspace, *options.writable],
            read_only=list(map(str, read_only)),
            hidden=list(map(str, hidden)),
            trusted=list(dict.fromkeys(map(str, filter(self._is_writable, trusted)))),
            visible=list(map(str, (*environment, *repository, checkout or root, Path.home()))),
        )

    def _search(self) -> None:
        if self._throttle.is_due:
            root, starts = self._options.root, {"", *self._patterns.starts}
            with self._throttle.timed():
                stored = [path for store in self._stores for path in _agents_files(store, root)]
                left_out = set(map(str, stored))
                self._found = search(root, self._patterns, starts, left_out, self._found)
                stored += map(root.joinpath, self._found.stored)
                self._stored = [path for path in stored if path.name != IGNORE_FILE]

    def _is_writable(self, path: Path) -> bool:
        return any(map(path.is_relative_to, (self._options.workspace, *self._options.writable)))


def remove_temporary_files(folder: Path) -> None:
    """Delete the /tmp and the caches of the sandbox of the agent that has this folder."""
    for path in _scratch_folders(folder):
        Scratch(path).remove()


def _scratch_folders(folder: Path) -> list[Path]:
    """The second is for a workspace that holds the first."""
    name = f"stayer-{os.getuid()}/{hashlib.sha256(bytes(folder)).hexdigest()[:16]}"
    return [Path(os.environ.get("TMPDIR") or "/tmp", name).resolve(), Path("/var/tmp", name)]


def _agents_files(store: Path, root: Path) -> Iterator[Path]:
    """Yield the folder, or only what is Stayer's in it if it has the user's files too."""
    names = os.listdir(store) if store.is_dir() else []  # noqa: PTH208
    may_hide_all = not root.is_relative_to(store)
    if may_hide_all and len(names) > MOST_MOUNTS:
        yield store
        return
    own = [store / name for name in names if is_stored(str(store), name)]
    yield from [store] if may_hide_all and len(own) == len(names) else own


def _is_to_hide(path: Path) -> bool:
    """A folder named .env is a virtualenv."""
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
