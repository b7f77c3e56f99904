"""Confine one command with bubblewrap, on the machine where it runs.

An agent's sandboxed commands share temporary files, caches and a loopback network: its `Scratch`.
The supervisor imports this file, so it too uses the standard library alone.
"""

import fcntl
import glob
import json
import os
import re
import shutil
import stat
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NotRequired, TypedDict

PRIVATE = ("/tmp", "/var/tmp", "/run")  # a command does not see the machine's
GPUS = ("/dev/nvidia*", "/dev/dxg", "/dev/dri", "/dev/kfd", "/dev/accel")
# Kept of /run: the list of name servers, removable disks, and NixOS's programs and drivers.
KEPT = ("/etc/resolv.conf", "/run/media", "/run/current-system", "/run/opengl-driver")
NOT_STARTED = 126  # as a shell exits when it cannot run a program
FEW_PATHS = 100  # bubblewrap's start slows with the square of the number of mounts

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
NS_GET_USERNS = 0xB701  # the ioctl that gives the user namespace that owns another


class Policy(TypedDict):
    """Says what a command may do, in absolute paths. Old orders have the first six keys."""

    program: str
    network: bool  # whether it has the machine's own
    writable: list[str]  # the workspace comes first
    read_only: list[str]
    hidden: list[str]
    trusted: list[str]  # a later run would obey these, so a command may not create one
    hosts: NotRequired[list[str]]  # that it may reach through its proxy
    visible: NotRequired[list[str]]  # even if they are under /tmp
    replaced: NotRequired[dict[str, str]]  # files, and the file that a command sees for each
    wrapper: NotRequired[list[str]]  # words that come before the command, inside the sandbox
    scratch: NotRequired[str]  # shared by the agent's commands. A cluster job makes its own
    nsenter: NotRequired[str]  # the program with which they come to share a network
    overlays: NotRequired[bool]  # whether a cache can be written in place, and stay unchanged


class Confinement:
    """Starts one command in its sandbox, and tidies up after it."""

    def __init__(self, policy: Policy, env: Mapping[str, str]) -> None:
        self._policy, self._env, self._began = policy, env, time.time() - 0.05  # as files are timed
        self.has_failed = False  # to start, so that the command did not run
        self._missing = [path for path in policy["trusted"] if not os.path.lexists(path)]
        self._scratch = Scratch(Path(policy.get("scratch") or f"{tempfile.mkdtemp()}/job"))
        writable = _existing(policy["writable"])
        is_online = policy["network"] or bool(policy.get("hosts"))
        self._caches = {
            variable: path
            for variable, path in caches(env, is_online=is_online).items()
            if not _inside(f"{path}/", writable)
        }
        # An overlay forgets what is written to it, which would lose a download without a word.
        self._has_overlays = policy.get("overlays", False) and not is_online

    def start(
        self, command: Sequence[str], prepare: Callable[[int], None] | None = None, **options: Any
    ) -> "subprocess.Popen[bytes]":
        """Start the command as Popen would, once `prepare` has been given the sandbox's pid."""
        policy, nsenter = self._policy, self._policy.get("nsenter")
        self._scratch.make()
        for variable, path in self._caches.items():
            self._scratch.link_cache(variable, path, is_whole=self._has_overlays)
        words = self.arguments()
        is_shared = nsenter and not policy["network"]
        with self._scratch.network(policy["program"]) if is_shared else nullcontext() as shared:
            if nsenter and shared:
                network, user = (f"/proc/{os.getpid()}/fd/{one}" for one in shared)
                namespaces = f"--user={user}", f"--net={network}"
                words = [nsenter, "--preserve-credentials", *namespaces, *words]
            elif not policy["network"]:
                words.append("--unshare-net")
            reading, writing = os.pipe()
            self._status = open(reading, "rb", buffering=0)  # noqa: SIM115 (`ending` closes it)
            held, holding = os.pipe()
            with open(holding, "wb"):  # the command starts once this is closed
                with open(writing, "wb"), open(held, "rb"):
                    words += ["--json-status-fd", str(writing), "--block-fd", str(held), "--"]
                    words += policy.get("wrapper", ())
                    options["pass_fds"] = writing, held
                    process = subprocess.Popen([*words, *command], **options)
                pid = json.loads(self._status.readline() or "{}").get("child-pid")
                if pid and shared:
                    self._scratch.add_member(pid, shared[0])
                if pid and prepare:
                    prepare(pid)
        return process

    def run(self, command: Sequence[str], stderr: int) -> tuple[int, bytes]:
        """Run a short command of Stayer's own, and return its exit code and output."""
        with self.start(
            command,
            env=self._env,
            start_new_session=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr,
        ) as process:
            try:
                output = process.communicate(timeout=60)[0]
            finally:
                process.kill()
                self._status.close()
        return process.returncode, output

    def ending(self, code: int) -> dict[str, object]:
        """Tidy up after the command, and return the sandbox's fields of the exit record."""
        with self._status as status:
            os.set_blocking(status.fileno(), False)
            reported = status.read(1 << 16) or b""
        if not self._policy.get("scratch"):
            self._scratch.remove()
            with suppress(OSError):
                self._scratch.path.parent.rmdir()
        self._remove_mount_points()
        # A failed set-up exits 1, as a command may, but reports no exit code.
        self.has_failed = code == 1 and b'"exit-code"' not in reported
        if self.has_failed:
            note = f"The sandbox could not start it on {os.uname().nodename}, so it did not run."
            return {"code": NOT_STARTED, "sandbox_note": note}
        return {"sandbox_note": " ".join(self._rename_new_trusted_files())}

    def arguments(self) -> list[str]:
        """List the words that start bubblewrap with this policy."""
        # Not --new-session or --die-with-parent: the supervisor signals the command's group.
        policy, own, mounts = self._policy, self._scratch.path, self._mounts()
        words = [policy["program"], "--unshare-user", "--unshare-pid", "--unshare-ipc"]
        words += ["--cap-drop", "ALL"]
        root = mounts.pop("/", "read_only")  # it is mounted first, or it would cover /dev and /proc
        words += ["--bind" if root == "writable" else "--ro-bind", "/", "/"]
        words += ["--dev", "/dev", "--proc", "/proc"]
        for device in (one for pattern in GPUS for one in glob.glob(pattern)):
            words += ["--dev-bind", device, device]
        temporary = {os.path.realpath("/tmp"): "tmp", os.path.realpath("/var/tmp"): "var"}
        last = []
        for path, kind in sorted(mounts.items()):  # a folder comes before what it holds
            if kind == "read_only":
                words += ["--ro-bind", path, path]
            elif kind == "writable":
                words += ["--dev-bind" if path.startswith("/dev/") else "--bind", path, path]
            elif kind == "overlay":
                words += ["--overlay-src", path, "--tmp-overlay", path]
            elif kind == "private" and path in temporary:
                words += ["--bind", f"{own}/{temporary[path]}", path]
            elif kind == "private":
                words += ["--tmpfs", path]
            elif os.path.isdir(path):
                words += ["--tmpfs", path]
                last += ["--remount-ro", path]
            else:  # not /dev/null, a device, at which `git diff` and `cp -r` fail
                words += ["--ro-bind", f"{own}/empty", path]
        for path, shown in policy.get("replaced", {}).items():
            words += ["--ro-bind-try", shown, path]
        words += ["--bind", f"{own}/cache", CACHE, *last]
        words += ["--lock-file", f"{CACHE}/{IN_USE}"]
        words += ["--setenv", "GIT_TEMPLATE_DIR", f"{CACHE}/{GIT_TEMPLATE}"]
        for variable in self._caches:
            words += ["--setenv", variable, f"{CACHE}/{variable}"]
        return [*words, "--setenv", "TMPDIR", "/tmp", "--chdir", policy["writable"][0]]

    def _mounts(self) -> dict[str, str]:
        """Say what is mounted at each path. Of two at one path, the later one counts."""
        policy, cached = self._policy, _existing(self._caches.values())
        private, writable = _existing(PRIVATE), _existing(policy["writable"])
        # Or else a write beside the workspace would seem to work, and programs there would be gone.
        programs = self._env.get("PATH", "").split(os.pathsep)
        beside = map(os.path.dirname, _existing([*writable, *programs]))
        needed = [*KEPT, *policy.get("visible", ()), *self._env.get("PYTHONPATH", "").split(":")]
        kept = [one for one in (*beside, *cached, *_existing(needed)) if _inside(one, private)]
        kept += [one for one in KEPT[1:] if os.path.exists(one)]  # these may be links
        mounts = dict.fromkeys(private, "private")
        mounts |= {one: "read_only" for one in kept if not _inside(one, writable)}
        if self._has_overlays:
            # A folder that holds one of these is more than a cache, so no write to it may vanish.
            lasting = [f"{one}/" for one in (*private, *writable, self._env.get("HOME", ""))]
            for cache in filter(os.path.isdir, cached):
                if not any(_inside(one, [cache]) for one in lasting):
                    mounts[cache] = "overlay"
        mounts |= dict.fromkeys(writable, "writable")
        sockets = [one for one in _sockets() if not _inside(one, writable)]
        hidden = [*policy["hidden"], str(self._scratch.path.parent), *sockets]
        guarded = {"read_only": _existing(policy["read_only"]), "hidden": _existing(hidden)}
        # Mounting a path that is in a hidden folder would show it again.
        kinds = mounts | dict.fromkeys(guarded["hidden"], "hidden")
        nearest = {one: _up_to_a_mount(one, kinds)[-1] for one in guarded["read_only"]}
        guarded["read_only"] = [one for one in nearest if kinds.get(nearest[one]) != "hidden"]
        are_few = sum(_inside(one, writable) for one in guarded["read_only"]) < FEW_PATHS
        for kind, paths in guarded.items():
            for path in sorted(set(paths) - set(private)):
                *below, mount = _up_to_a_mount(path, mounts)
                around = mounts.get(mount, "read_only")
                # A mount cannot be renamed, which would move what it holds from under its guard.
                if around == "writable" and (are_few or kind == "hidden"):
                    mounts |= dict.fromkeys(below[1:], "writable")
                if around == "writable" or (
                    kind == "hidden" and around in ("read_only", "overlay")
                ):
                    mounts[path] = kind
        return mounts

    def _remove_mount_points(self) -> None:
        """Remove the empty file that bubblewrap leaves if a file to hide has just been deleted."""
        for path in self._policy["hidden"]:
            with suppress(OSError):
                found = os.lstat(path)
                is_blank = (found.st_mode, found.st_size) == (stat.S_IFREG | 0o444, 0)
                if is_blank and found.st_mtime > self._began:
                    os.unlink(path)

    def _rename_new_trusted_files(self) -> Iterator[str]:
        """Rename each trusted file that was missing, and so not read-only, and say so."""
        for path in filter(os.path.lexists, self._missing):
            if path.endswith("/.env") and os.path.isdir(path):  # a virtualenv
                continue
            aside = f"{path}.untrusted"
            while os.path.lexists(aside):
                aside += "~"
            with suppress(OSError):
                os.rename(path, aside)
                yield (
                    f"{os.path.basename(path)} appeared while it ran. Stayer would obey that file, "
                    f"so the sandbox renamed it to {os.path.basename(aside)}."
                )


def caches(env: Mapping[str, str], *, is_online: bool = False) -> dict[str, str]:
    """Return the user's cache folders, by the variable that names each. They need not exist."""
    home, usual = env.get("HOME", ""), _CACHES | _ONLINE_CACHES if is_online else _CACHES
    paths = {name: env.get(name) or (path and f"{home}/{path}") for name, path in usual.items()}
    return {name: os.path.realpath(path) for name, path in paths.items() if path.startswith("/")}


class Scratch:
    """Keeps what an agent's commands share in a private folder, inside the temporary folder."""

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
            with os.fdopen(network), os.fdopen(fcntl.ioctl(network, NS_GET_USERNS)) as owner:
                yield network, owner.fileno()
        finally:
            os.close(lock)

    def add_member(self, pid: int, network: int) -> None:
        with suppress(OSError):
            (self._members / f"{pid}-{os.fstat(network).st_ino}").touch()

    def remove(self) -> None:
        """Delete the folder, unless something that a command has left running is using it."""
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


def _existing(paths: Iterable[str]) -> list[str]:
    return [os.path.realpath(one) for one in paths if os.path.isabs(one) and os.path.exists(one)]


def _inside(path: str, folders: list[str]) -> bool:
    return any(path.startswith(f"{folder.rstrip('/')}/") for folder in folders)


def _up_to_a_mount(path: str, mounts: dict[str, str]) -> list[str]:
    """List a path and the folders above it, as far as the nearest mount or the root."""
    paths = [path]
    while paths[-1] not in mounts and paths[-1] != "/":
        paths.append(os.path.dirname(paths[-1]))
    return paths


def _sockets() -> Iterator[str]:
    """List the machine's Unix sockets, which a read-only mount does not keep a command from."""
    with suppress(OSError), open("/proc/net/unix", "rb") as table:
        for path in set(re.findall(rb"^(?:\S+ +){7}(/.*)$", table.read(), re.MULTILINE)):
            with suppress(OSError):
                if stat.S_ISSOCK(os.lstat(path).st_mode):
                    yield os.fsdecode(path)
