"""An agent's sandboxed commands share temporary files, caches and a loopback network.

The supervisor imports this file, so it too uses the standard library alone.
"""

import fcntl
import os
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

CACHE = "/run/cache"  # where a command finds the agent's own caches
IN_USE = "in-use"  # a file there, which each sandbox locks for as long as any process is in it
GIT_TEMPLATE = "git-template"  # a folder there, which git copies into each repository that it makes
# The variable that moves each cache, and where it is by default, unless that is inside another.
_CACHES = {
    "XDG_CACHE_HOME": ".cache",
    "npm_config_cache": ".npm",
    "MPLCONFIGDIR": ".config/matplotlib",
    "UV_CACHE_DIR": "",
    "PIP_CACHE_DIR": "",
    "HF_HOME": "",
    "HF_HUB_CACHE": "",
    "TORCH_HOME": "",
}
# These work offline while they are read-only, so they are moved only to let them download.
_ONLINE_CACHES = {"CARGO_HOME": ".cargo", "GOPATH": "go", "GOMODCACHE": ""}
# Programs add to these folders, so each is made anew, with a link to each thing that it holds.
_GROWING = frozenset(
    "XDG_CACHE_HOME MPLCONFIGDIR HF_HOME HF_HUB_CACHE TORCH_HOME CARGO_HOME GOPATH "
    "huggingface hub datasets torch checkpoints pypoetry virtualenvs".split()
)
# Programs write all over these, and can fill them again.
_REFILLED = frozenset(
    "npm_config_cache UV_CACHE_DIR PIP_CACHE_DIR GOMODCACHE registry git pkg artifacts cache "
    "uv pip yarn pnpm deno go-build ccache pre-commit matplotlib fontconfig .locks xet".split()
)
_NS_GET_USERNS = 0xB701  # the ioctl that gives the user namespace that owns another


def caches(env: Mapping[str, str], *, is_online: bool = False) -> dict[str, str]:
    """Return the user's cache folders, by the variable that names each. They need not exist."""
    home, usual = env.get("HOME", ""), _CACHES | _ONLINE_CACHES if is_online else _CACHES
    paths = {name: env.get(name) or (path and f"{home}/{path}") for name, path in usual.items()}
    return {name: os.path.realpath(path) for name, path in paths.items() if path.startswith("/")}


class Scratch:
    """What the commands share is in a private folder, inside the machine's temporary folder."""

    def __init__(self, path: Path) -> None:
        self.path, self._members = path, path / "network"
        self.git_mark = f"made-by-agent-{path.name}"  # a file of the template

    def make(self) -> None:
        parent = self.path.parent
        parent.mkdir(0o700, parents=True, exist_ok=True)
        if parent.lstat().st_uid != os.getuid():
            raise PermissionError(f"{parent} belongs to another user. Set TMPDIR to another folder")
        for name in ("tmp", "var", "cache", "network"):
            (self.path / name).mkdir(0o700, parents=True, exist_ok=True)
        for name in ("hooks", "info"):
            (self.path / "cache" / GIT_TEMPLATE / name).mkdir(parents=True, exist_ok=True)
        for name in ("empty", f"cache/{IN_USE}", f"cache/{GIT_TEMPLATE}/{self.git_mark}"):
            (self.path / name).touch()

    def link_cache(self, variable: str, source: str, *, is_whole: bool) -> None:
        """Make the agent's version of a cache. Unless `is_whole`, what can be refilled is empty."""
        with suppress(OSError):  # on a full disk, say. The command may need no cache
            _link(Path(source), self.path / "cache" / variable, is_whole)

    @contextmanager
    def network(self, bwrap: str) -> Iterator[tuple[int, int] | None]:
        """Open the network of the commands that are running, or a new one, and its user namespace.

        A network lasts as long as any process is in it. No other command can start meanwhile.
        """
        lock = os.open(self._members, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            network = self._running_network() or _new_network(bwrap)
            if network is None:
                yield None
                return
            with os.fdopen(network), os.fdopen(fcntl.ioctl(network, _NS_GET_USERNS)) as owner:
                yield network, owner.fileno()
        finally:
            os.close(lock)

    def add_member(self, pid: int, network: int) -> None:
        with suppress(OSError):
            (self._members / f"{pid}-{os.fstat(network).st_ino}").touch()

    def remove(self) -> None:
        """Delete it, unless something that a command has left running is using it."""
        with suppress(OSError):
            if self.path.parent.lstat().st_uid != os.getuid():
                return
            with suppress(FileNotFoundError), (self.path / "cache" / IN_USE).open("r+") as file:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for parent, names, _ in os.walk(self.path):  # Go makes its folders read-only
                for folder in (Path(parent, name) for name in names):
                    if not folder.is_symlink():
                        folder.chmod(0o700)
            shutil.rmtree(self.path)

    def _running_network(self) -> int | None:
        for member in self._members.iterdir():
            pid, _, inode = member.name.partition("-")
            with suppress(OSError):
                network = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
                if str(os.fstat(network).st_ino) == inode:
                    return network
                os.close(network)  # another process has that pid now
            member.unlink()
        return None


def _new_network(bwrap: str) -> int | None:
    """Make a network with bubblewrap, which on some systems alone may make a user namespace."""
    words = [bwrap, "--unshare-user", "--unshare-net", "--ro-bind", "/", "/"]
    pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
    waiting = [*words, "/bin/sh", "-c", "echo $$; read _"]
    with subprocess.Popen(waiting, stdin=pipe, stdout=pipe, stderr=nowhere) as holder:
        assert holder.stdout
        pid = holder.stdout.readline()
        return os.open(f"/proc/{int(pid)}/ns/net", os.O_RDONLY) if pid else None


def _link(source: Path, path: Path, is_whole: bool) -> None:
    if path.name in _REFILLED and not (is_whole and source.exists()):
        if path.is_symlink():
            path.unlink()
        path.mkdir(exist_ok=True)
    elif path.name in _GROWING and not source.is_file():
        path.mkdir(exist_ok=True)
        if source.exists() and not path.is_symlink():
            for inner in source.iterdir():
                with suppress(OSError):
                    _link(inner, path / inner.name, is_whole)
    elif not os.path.lexists(path):
        path.symlink_to(source)
