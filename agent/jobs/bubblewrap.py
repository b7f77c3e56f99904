"""Confine one command with bubblewrap, on the machine where it runs.

The supervisor imports this file, so it too uses the standard library alone.
"""

import glob
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import TypedDict

PRIVATE = ("/tmp", "/var/tmp", "/run")  # each command gets empty ones
GPUS = ("/dev/nvidia*", "/dev/dxg", "/dev/dri", "/dev/kfd", "/dev/accel")
# Kept of /run: the list of name servers, removable disks, and NixOS's programs and drivers.
KEPT = ("/etc/resolv.conf", "/run/media", "/run/current-system", "/run/opengl-driver")
# In place of a hidden file. /dev/null is a device, at which `git diff` and `cp -r` fail.
EMPTY = os.path.join(os.path.dirname(__file__), "empty.py")
NOT_STARTED = 126  # as a shell exits when it cannot run a program


class Policy(TypedDict):
    """All paths are absolute."""

    program: str
    network: bool
    writable: list[str]  # the workspace comes first
    read_only: list[str]
    hidden: list[str]
    trusted: list[str]  # a later run would obey these, so a command may not create one


def arguments(policy: Policy, search_path: str) -> list[str]:
    """Not --new-session or --die-with-parent: the supervisor signals the command's group."""
    mounts = _mounts(policy, search_path)
    words = [policy["program"], "--unshare-user", "--unshare-pid", "--unshare-ipc"]
    words += ["--unshare-net"] * (not policy["network"])
    words += ["--cap-drop", "ALL", "--ro-bind", "/", "/"]
    words += ["--bind", "/", "/"] * (mounts.pop("/", "") == "writable")
    words += ["--dev", "/dev", "--proc", "/proc"]
    for device in (one for pattern in GPUS for one in glob.glob(pattern)):
        words += ["--dev-bind", device, device]
    last = []
    for path, kind in sorted(mounts.items()):  # a folder comes before what it holds
        if kind == "read_only":
            words += ["--ro-bind", path, path]
        elif kind == "writable":
            words += ["--dev-bind" if path.startswith("/dev/") else "--bind", path, path]
        elif kind == "hidden" and not os.path.isdir(path):
            words += ["--ro-bind", EMPTY, path]
        else:
            words += ["--tmpfs", path]
            last += ["--remount-ro", path] * (kind == "hidden")
    return [*words, *last, "--setenv", "TMPDIR", "/tmp", "--chdir", policy["writable"][0]]


def _mounts(policy: Policy, search_path: str) -> dict[str, str]:
    """What is mounted at each path. Of two at one path, the later one counts."""
    private, writable = _existing(list(PRIVATE)), _existing(policy["writable"])
    # Or else a write beside the workspace would seem to work, and programs there would be gone.
    beside = map(os.path.dirname, _existing([*writable, *search_path.split(os.pathsep)]))
    kept = [one for one in (*beside, *_existing(list(KEPT))) if _inside(one, private)]
    kept += [one for one in KEPT[1:] if os.path.exists(one)]  # these may be links
    mounts = dict.fromkeys(private, "private")
    mounts |= {one: "read_only" for one in kept if not _inside(one, writable)}
    mounts |= dict.fromkeys(writable, "writable")
    sockets = [one for one in _sockets() if not _inside(one, writable)]
    for kind, paths in (("read_only", policy["read_only"]), ("hidden", policy["hidden"] + sockets)):
        for path in sorted(set(_existing(paths)) - set(private)):
            around = _kind_at(path, mounts)
            if around == "writable":  # a mount cannot be renamed, and so hide what it holds
                mounts |= dict.fromkeys(_folders_up_to_a_mount(path, mounts), "writable")
            if around == "writable" or (around, kind) == ("read_only", "hidden"):
                mounts[path] = kind
    return mounts


def _existing(paths: list[str]) -> list[str]:
    return [os.path.realpath(one) for one in paths if os.path.isabs(one) and os.path.exists(one)]


def _inside(path: str, folders: list[str]) -> bool:
    return any(path.startswith(f"{folder.rstrip('/')}/") for folder in folders)


def _kind_at(path: str, mounts: dict[str, str]) -> str:
    while path not in mounts and path != "/":
        path = os.path.dirname(path)
    return mounts.get(path, "read_only")


def _folders_up_to_a_mount(path: str, mounts: dict[str, str]) -> Iterator[str]:
    while path not in mounts and (path := os.path.dirname(path)) not in mounts:
        yield path


def _sockets() -> Iterator[str]:
    """A socket on a read-only mount can still be connected to."""
    with suppress(OSError), open("/proc/net/unix", "rb") as table:
        for path in set(re.findall(rb"^(?:\S+ +){7}(/.*)$", table.read(), re.MULTILINE)):
            with suppress(OSError):
                if stat.S_ISSOCK(os.lstat(path).st_mode):
                    yield os.fsdecode(path)


class Confinement:
    """The sandbox of one command."""

    def __init__(self, policy: Policy, search_path: str) -> None:
        self._missing = [path for path in policy["trusted"] if not os.path.lexists(path)]
        self._status, self.descriptor = os.pipe()
        os.set_blocking(self._status, False)
        status = ["--json-status-fd", str(self.descriptor)]
        self.prefix = [*arguments(policy, search_path), *status, "--"]

    def ending(self, code: int) -> dict[str, object]:
        """The sandbox's fields of the exit record."""
        # A failed set-up exits 1, as a command may, but reports no exit code.
        if code == 1 and b'"exit-code"' not in self._reported():
            note = f"The sandbox could not start it on {os.uname().nodename}, so it did not run."
            return {"code": NOT_STARTED, "sandbox_note": note}
        return {"sandbox_note": " ".join(self._rename_new_trusted_files())}

    def _reported(self) -> bytes:
        with suppress(BlockingIOError):
            return os.read(self._status, 1 << 16)
        return b""

    def _rename_new_trusted_files(self) -> Iterator[str]:
        """A missing file cannot be made read-only. Yields a sentence for each."""
        for path in filter(os.path.lexists, self._missing):
            aside = f"{path}.untrusted"
            while os.path.lexists(aside):
                aside += "~"
            with suppress(OSError):
                os.rename(path, aside)
                yield (
                    f"{os.path.basename(path)} appeared while it ran. Stayer would obey that file, "
                    f"so the sandbox renamed it to {os.path.basename(aside)}."
                )
