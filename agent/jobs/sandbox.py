"""`--sandbox`: what a run's commands may change and see, and whether that can be enforced."""

import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

from agent.clock import Throttle
from agent.errors import Pause, UsageError
from agent.jobs.bubblewrap import Policy, arguments
from agent.protection.patterns import Patterns
from agent.protection.search import PARTLY_SEARCHED, Found, search
from agent.settings import config_file, env_files
from agent.state.clean import one_line
from agent.state.options import Options
from agent.state.workspace_names import CREDENTIALS

MOST_MOUNTS = 500  # bubblewrap's start slows with the square of their number
_INSTALL = "`apt install bubblewrap`, `dnf install bubblewrap` or conda-forge's `bubblewrap`"
_NAMESPACES = (
    "It needs user namespaces. In Ubuntu 24.04 AppArmor blocks them, and so do most containers; "
    "docs/safety.md has the settings."
)


class Sandbox:
    def __init__(self, options: Options, trusted: Sequence[Path], stored: Sequence[Path]) -> None:
        """`trusted` has the files that tell the agent what to do, and `stored` agents' folders."""
        self._options, self._trusted, self._stored = options, trusted, stored
        self._patterns, self._program = Patterns(options.protect), shutil.which("bwrap")
        self._found, self._throttle, self._lock = Found(), Throttle(), threading.Lock()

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
        if self._options.root in self._stored:
            return "it hides --dir and a mirror, and one of them is the workspace itself."
        try:
            _try_out(self._program)
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"{self._program} failed ({one_line(str(error), 300)}). {_NAMESPACES}"
        return ""

    def policy(self, warn: Callable[[str], object]) -> Policy:
        """It searches the workspace, so call it in a thread."""
        options, root, found = self._options, self._options.root, self._search()
        if not found.is_whole:
            warn(PARTLY_SEARCHED)
        in_workspace = [*found.protected, *found.repositories, *found.env_files]
        if len(in_workspace) > MOST_MOUNTS:
            raise Pause(
                "sandbox",
                f"The sandbox can guard {MOST_MOUNTS} paths, and the workspace has "
                f"{len(in_workspace):,} protected files, .git folders and .env files. "
                "Give --protect their folders instead.",
            )
        program = self._program or "bwrap"
        read_only = [*map(root.joinpath, (*found.protected, *found.repositories, ".git"))]
        read_only += [*self._trusted, Path(program), Path(__file__).parents[1]]
        settings = [Path(".env").absolute(), root / ".env", config_file()]
        hidden = [*map(root.joinpath, found.env_files), *env_files(Path.cwd()), *settings]
        hidden = [*filter(Path.is_file, hidden), *self._stored, *self._credentials()]
        trusted = [path for path in (*settings, *self._trusted) if self._is_writable(path)]
        return Policy(
            program=program,
            network=options.network,
            writable=[options.workspace, *options.writable],
            read_only=list(map(str, read_only)),
            hidden=list(map(str, hidden)),
            trusted=list(dict.fromkeys(map(str, trusted))),
        )

    def _search(self) -> Found:
        with self._lock:
            if self._throttle.is_due:
                starts = {"", *self._patterns.starts}
                stored = set(map(str, self._stored))
                with self._throttle.timed():
                    self._found = search(self._options.root, self._patterns, starts, stored)
            return self._found

    def _credentials(self) -> Iterator[Path]:
        """The credential files and folders, except those that --writable names."""
        for path in map(Path.home().joinpath, CREDENTIALS):
            if os.path.lexists(path) and os.path.realpath(path) not in self._options.writable:
                yield path

    def _is_writable(self, path: Path) -> bool:
        return any(map(path.is_relative_to, (self._options.workspace, *self._options.writable)))


@cache
def _try_out(program: str) -> None:
    """Raise OSError unless bubblewrap works. Only a success is remembered."""
    policy = Policy(
        program=program, network=False, writable=["/"], read_only=[], hidden=[], trusted=[]
    )
    ran = subprocess.run(
        [*arguments(policy, ""), "--", "/bin/sh", "-c", ":"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        timeout=60,
        start_new_session=True,
    )
    if ran.returncode:
        raise OSError(ran.stderr or f"exit code {ran.returncode}")
