"""Runs a release in namespaces, in /srv/lab on a host named `node`. It needs `unshare`.

Each case is the workspace as the release left it, without tools.py (`lab.TOOLS`), the reserve
(128 kB of random bytes) and PSI/J's launchers. Two files are added: script.json has the model's
calls for each task, and views.json has what the release printed about the store.
"""

import gzip
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import closing
from getpass import getuser
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE.parents[1]), str(HERE.parent / "support")]

from agent.file_history.pack import zstd  # noqa: E402
from lab import TOOLS, Lab, until  # noqa: E402
from scripted import Say, Server  # noqa: E402

WORKSPACE, SCRATCH = Path("/srv/lab"), Path("/srv/scratch")
UNSHARE = "unshare --map-root-user --uts --pid --fork --mount-proc".split()
DISGUISE = """
umask 022 && hostname node && mount -t tmpfs none /srv && echo boot > /srv/boot_id &&
mount --bind /srv/boot_id /proc/sys/kernel/random/boot_id && "$@"
"""
FIRST = {"id": "first", "run": "echo first | tee -a ledger"}
THINK = {"id": "think", "description": "Think"}
LAST = {"id": "last", "run": "echo last | tee -a ledger"}
# Its effect comes at its end, so that a command that is lost has had none.
HELD = "touch began-{0}; until [ -e go ] || [ -e go-{0} ]; do sleep 0.02; done; echo {0} >> ledger"


class Release(Lab):
    def __init__(self, checkout, server):
        super().__init__(WORKSPACE, SCRATCH)
        self.main, self.script = [sys.executable, f"{checkout}/main.py"], {}
        self.env = {"PATH": os.environ["PATH"], "HOME": str(SCRATCH), "LOGNAME": "ada"}
        self.env |= {"OPENAI_BASE_URL": server.url, "OPENAI_MODEL": "scripted"}
        self.env |= {"STAYER_LEASE_SECONDS": "3"}  # a test has to wait for a lease from `node`
        self.server, self.more_views = server, {}
        server.rule = lambda seen: Say(calls=[self.script[seen.task][len(seen.results)]])
        self.write("tools.py", TOOLS)

    def start(self, *args, **options):
        return subprocess.Popen([*self.main, *args], cwd=self.root, env=self.env, **options)

    def cli(self, *args, code=0, text=""):
        process = self.start(*args, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        printed = process.communicate(text)[0]
        assert code in (None, process.returncode), (args, process.returncode)
        return printed

    def flags(self, *tasks):
        self.plan(*tasks)
        return "--id", "a", "--user", "ada", "--plan", "plan.json", "--keep", "1"

    def thinking(self, name, **arguments):
        """Flags for a task for the model, between two commands, with this call in its middle."""
        self.script["think"] = [
            ("mark", {"text": "before"}),
            ("remember_finding", {"key": "yield", "value": {"Pt": 0.91}}),
            (name, arguments),
            ("mark", {"text": "after"}),
            ("mark_task_complete", {"result": "thought"}),
        ]
        return *self.flags(FIRST, THINK, LAST), "--tools", "tools.py"

    def kill(self, flags, when):
        process = self.start(*flags, stdin=subprocess.DEVNULL)
        until(when)
        process.kill()
        process.wait()

    def has(self, *names):
        return all((self.root / name).exists() for name in names)

    def views(self):
        def view(*args):
            return json.loads(self.cli(*args, "--json", code=None))

        show = view("--show", "a")
        tasks = {one["id"]: view("--show", "a", "--task", one["id"]) for one in show["tasks"]}
        views = {"list": view("--list"), "health": view("--health"), "show": show, "tasks": tasks}
        return views | {name: view(*flags) for name, flags in self.more_views.items()}


def unpacked(path):
    data = path.read_bytes()
    if path.suffix == ".pack":
        return zstd.decompress(data[:-8])
    return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data


def make(case, folder, checkout, private):
    """In namespaces of its own, whose end also ends the commands that are left."""
    SCRATCH.mkdir()
    with closing(Server()) as server:
        old = Release(checkout, server)
        case(old)
    old.write("views.json", json.dumps(old.views()) + "\n")
    old.write("script.json", json.dumps(old.script) + "\n")
    for path in filter(Path.is_file, WORKSPACE.rglob("*")):
        data = unpacked(path)
        found = [w for w in private if re.search(rf"(?<!\w){re.escape(w)}\b".encode(), data)]
        assert path.name == "reserve" or not found, (path, found)
    left_out = shutil.ignore_patterns("tools.py", "__pycache__", "reserve", "*.sh")
    shutil.copytree(WORKSPACE, folder, ignore=left_out, dirs_exist_ok=True)


def make_those_missing(folders, checkout):
    """Runs the calling script again for each, in namespaces."""
    checkout = Path(checkout).resolve()
    private = [checkout, HERE.parents[1], sys.prefix, Path.home(), getuser(), socket.gethostname()]
    for name, folder in folders.items():
        if not (folder / "views.json").exists():
            again = [sys.executable, sys.argv[0], checkout, name, *private]
            subprocess.run([*UNSHARE, "sh", "-c", DISGUISE, "-", *again], check=True)
