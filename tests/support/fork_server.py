"""Starts main.py by forking a process that has already done the slow imports.

The forked process is a real child of the caller, so waiting, signals and exit codes are Popen's
own. It differs from a true start in its hash seed, which is the server's, in what is already
imported, and in /proc/PID/cmdline and /proc/PID/environ.
"""

import atexit
import ctypes
import gc
import importlib
import io
import os
import pickle
import pkgutil
import resource
import runpy
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# Besides the package `agent`: what it imports late.
PRELOADED = """
    anyio._backends._asyncio argparse httpcore2 openai rich.console rich.live
""".split()
READ_AT_START = ("PYTHON", "LC_", "LANG", "LD_")
OPTIONS = {"stdin", "stdout", "stderr", "cwd", "env", "text", "encoding", "errors", "bufsize"}
PR_SET_CHILD_SUBREAPER = 36


def inherited(env):
    """What a Python takes from its parent as it starts, and a fork would take from the server."""
    limits = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]
    os.umask(umask := os.umask(0o022))
    return (
        {name: value for name, value in env.items() if name.startswith(READ_AT_START)},
        {number for number in signal.valid_signals() if signal.getsignal(number) == signal.SIG_IGN},
        [resource.getrlimit(limit) for limit in limits],
        umask,
    )


@contextmanager
def adopting_orphans():
    prctl = ctypes.CDLL(None).prctl
    assert prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    try:
        yield
    finally:
        prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


class ForkServer:
    """Made before any test has changed the environment. Its process starts at the first fork."""

    def __init__(self):
        self.env = dict(os.environ)
        self.inherited = inherited(self.env)
        self.lock, self.process = threading.Lock(), None

    def can_start(self, options):
        """Whether a fork would act as Popen does with these options."""
        env = os.environ if options.get("env") is None else options["env"]
        usual = options.keys() <= OPTIONS and inherited(env) == self.inherited
        return usual and sys.platform == "linux"

    def fork(self, argv, cwd, env, streams):
        cwd, env = Path(cwd or ".").resolve(strict=True), os.environ if env is None else env
        env = {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()}
        with self.lock:
            if not self.process:
                self._boot()
            with adopting_orphans(), self.socket.makefile("rwb") as channel:
                socket.send_fds(self.socket, [b"."], streams)
                pickle.dump(([os.fsdecode(word) for word in argv], cwd, env), channel)
                channel.flush()
                return pickle.load(channel)

    def _boot(self):
        self.socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, __file__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                cwd=ROOT,
                env=self.env,
                start_new_session=True,
            )
        atexit.register(self._close)
        assert self.socket.recv(1), "the fork server did not start"

    def _close(self):
        self.socket.close()
        self.process.wait()


class Forked(subprocess.Popen):
    """A Popen of `python main.py ...` in a session of its own, forked if `server` is given."""

    def __init__(self, args, server, **options):
        self.server = server if server and server.can_start(options) else None
        super().__init__(args, **{"start_new_session": True} | options)

    def _execute_child(self, *arguments):
        if not self.server:
            return super()._execute_child(*arguments)
        args, (cwd, env), pipes = arguments[0], arguments[5:7], arguments[10:16]
        ends = (pipes[0], pipes[3], pipes[5])
        streams = [own if end == -1 else end for own, end in enumerate(ends)]
        self.pid = self.server.fork(args[1:], cwd, env, streams)
        self._child_created = True
        self._close_pipe_fds(*pipes)


def preload():
    """All but the command line's own modules, which may touch the streams as they are imported."""
    sys.path[0] = str(ROOT)
    names = [module.name for module in pkgutil.walk_packages([str(ROOT / "agent")], "agent.")]
    for name in [*names, *PRELOADED]:
        has_an_sdk = "mcp" in name or name.endswith(("temporal_worker", "temporal_workflow"))
        if not (name.startswith("agent.cli") or has_an_sdk):  # those would slow each exit
            with suppress(ImportError):  # the child that needs it will report it
                importlib.import_module(name)
    assert threading.active_count() == 1, "an import started a thread, so forking is unsafe"
    gc.freeze()


def serve(connection):
    """Returns only in a child, with its request."""
    connection.send(b".")
    with connection, connection.makefile("rwb") as channel:
        while streams := socket.recv_fds(connection, 1, 3)[1]:
            request = pickle.load(channel)
            reader, writer = os.pipe()
            if not (middle := os.fork()):
                if os.fork():
                    os._exit(0)  # so that the caller adopts the child
                os.setsid()
                os.write(writer, pickle.dumps(os.getpid()))
                os.close(reader)
                os.close(writer)
                return (*request, streams)
            os.waitpid(middle, 0)
            channel.write(os.read(reader, 100))
            channel.flush()
            for descriptor in (reader, writer, *streams):
                os.close(descriptor)
    os._exit(0)


def reopen(name, descriptor):
    """As Python opens a standard stream: its buffering depends on what is behind it."""
    old, mode = getattr(sys, name), "wb" if descriptor else "rb"
    unbuffered = old.write_through and descriptor
    binary = open(descriptor, mode, 0 if unbuffered else -1, closefd=False)  # noqa: SIM115
    getattr(binary, "raw", binary).name = f"<{name}>"
    by_line = not old.write_through and (descriptor == 2 or binary.isatty())
    new = io.TextIOWrapper(binary, old.encoding, old.errors, "\n", by_line, old.write_through)
    new.mode = old.mode
    setattr(sys, name, new)
    setattr(sys, f"__{name}__", new)


def become(argv, cwd, env, streams):
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        os.dup2(streams[descriptor], descriptor)
        os.close(streams[descriptor])
        reopen(name, descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    time.tzset()
    sys.argv, sys.orig_argv = argv, [sys.executable, *argv]
    runpy.run_path(argv[0], run_name="__main__")


if __name__ == "__main__":
    preload()
    become(*serve(socket.socket(fileno=int(sys.argv[1]))))
