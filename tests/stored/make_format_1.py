"""How the folders in format-1/cases were made. One that exists is never made again.

    mkdir /tmp/c7c7104 && git archive c7c7104 | tar -x -C /tmp/c7c7104
    python tests/stored/make_format_1.py /tmp/c7c7104

It needs Slurm and `unshare`: the release runs in namespaces, in /srv/lab on a host named `node`.
Each folder is the workspace as the release left it, without tools.py (`lab.TOOLS`), the reserve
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
from tempfile import TemporaryDirectory
from unittest.mock import patch

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE.parents[1]), str(HERE.parent / "support")]

from lab import TOOLS, Lab, until  # noqa: E402
from scripted import Say, Server  # noqa: E402
from services import Slurm  # noqa: E402

WORKSPACE, SCRATCH = Path("/srv/lab"), Path("/srv/scratch")
UNSHARE = "unshare --map-root-user --uts --pid --fork --mount-proc".split()
DISGUISE = """
hostname node && mount -t tmpfs none /srv && echo boot > /srv/boot_id &&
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
        self.server = server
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
        return {"list": view("--list"), "health": view("--health"), "show": show, "tasks": tasks}


def completed(old):
    old.cli(*old.thinking("run_command", command="echo middle | tee -a ledger"), "--yes")


def approval(old):
    old.cli(*old.thinking("gated", text="middle"), code=3)
    old.cli("--tell", "a", "Use SI units")


def question(old):
    old.cli(*old.thinking("ask_user", question="Which metal?"), code=3)


def sleeping(old):
    old.cli(*old.thinking("wait", seconds=86400), "--no-wait", code=75)


def killed_in_tool(old):
    old.kill(old.thinking("mark_and_block", text="middle"), lambda: len(old.ledger()) == 3)


def killed_in_repeatable_tool(old):
    old.kill(old.thinking("safe_block"), lambda: len(old.ledger()) == 3)


def mid_sweep(old):
    """a is recorded, b ends after the runner is killed, c still runs, and d has not begun."""
    old.write("go-a", "")
    sweep = {"id": "s", "foreach": list("abcd"), "run": HELD.format("{item}") + "; echo is {item}"}
    old.kill((*old.flags(sweep, LAST), "--parallel", "2"), lambda: old.has("began-b", "began-c"))
    old.write("go-b", "")
    until(lambda: len(list(old.dir.glob("a/jobs/*/exit.json"))) == 2)


def queued_on_slurm(old):
    old.env["SLURM_CONF"] = os.environ["SLURM_CONF"]
    job = {"id": "job", "run": "echo job | tee -a ledger", "executor": "slurm"}
    old.cli(*old.flags(FIRST, job, LAST), "--no-wait", code=75)
    assert old.views()["show"]["job_ids"] == ["900000"]


def mirrored(old):
    old.cli(*old.thinking("gated", text="middle"), "--mirror", "mirror", code=3)


def mirrored_and_killed(old):
    def is_mirrored():
        blobs = (path for path in old.root.glob("mirror/a/blobs/*") if "#" not in path.name)
        named = "".join(path.read_text() for path in old.root.glob("mirror/a/manifests/*.json"))
        call = re.compile(rb'"call_started".*c00000003')
        return any(b.name in named and call.search(gzip.decompress(b.read_bytes())) for b in blobs)

    old.kill((*old.thinking("mark_and_block", text="middle"), "--mirror", "mirror"), is_mirrored)


def memory(old):
    def reply(seen):
        if "lasting facts" not in seen.system:
            return Say("Ada screens catalysts." if "Sum up" in seen.system else "Noted.")
        facts = [{"key": "queue", "value": name} for name in ("debug", "prod") if name in seen.last]
        return Say(json.dumps({"facts": facts}))

    turns = ["My queue is debug.", "The freezer's code is 4417.", "My locker is number 9021."]
    turns += [f"Sample {n} is dry." for n in range(3)] + ["My queue is now prod."]
    working, old.server.rule = old.server.rule, reply
    old.cli("--chat", "--user", "ada", text="\n".join(turns))
    old.cli("--forget", "locker", "--user", "ada", "--yes")
    old.server.rule = working
    old.cli(*old.thinking("gated", text="middle"), code=3)


def edited_under_a_command(old):
    """The release has read the edit, which applies once the running command is cut off."""
    old.kill(old.flags({"id": "t", "run": HELD.format("old")}, LAST), lambda: old.has("began-old"))
    old.plan({"id": "t", "run": HELD.format("new")}, LAST)
    old.cli("--resume", "a", "--no-wait", code=75)


def edited_under_a_model(old):
    old.cli(*old.thinking("gated", text="middle"), code=3)
    old.plan(FIRST, THINK | {"description": "Think harder"}, LAST)
    old.cli("--resume", "a", code=3)


def once_timed_out(old):
    run = "echo ran >> ledger; [ -e go ] || sleep 60"
    old.cli(*old.flags({"id": "t", "run": run, "once": True, "timeout": "2s"}, LAST), code=1)


def once_killed(old):
    run = "echo ran >> ledger; [ -e go ] || kill -9 $$"
    old.cli(*old.flags({"id": "t", "run": run, "once": True}, LAST), code=1)


CASES = (
    *(completed, approval, question, sleeping, killed_in_tool, killed_in_repeatable_tool),
    *(mid_sweep, queued_on_slurm, mirrored, mirrored_and_killed, memory),
    *(edited_under_a_command, edited_under_a_model, once_timed_out, once_killed),
)


def make(case, checkout, private):
    """In namespaces of its own, whose end also ends the commands that are left."""
    SCRATCH.mkdir()
    # The release's tool schemas are older than this check, and fail it.
    with closing(Server()) as server, patch("scripted.check_grammar"):
        old = Release(checkout, server)
        case(old)
    old.write("views.json", json.dumps(old.views()) + "\n")
    old.write("script.json", json.dumps(old.script) + "\n")
    for path in filter(Path.is_file, WORKSPACE.rglob("*")):
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        found = [w for w in private if re.search(rf"(?<!\w){re.escape(w)}\b".encode(), data)]
        assert path.name == "reserve" or not found, (path, found)
    left_out = shutil.ignore_patterns("tools.py", "__pycache__", "reserve", "*.sh")
    shutil.copytree(WORKSPACE, HERE / "format-1/cases" / case.__name__, ignore=left_out)


def make_those_missing(checkout):
    private = [checkout, HERE.parents[1], sys.prefix, Path.home(), getuser(), socket.gethostname()]
    with TemporaryDirectory() as folder, closing(Slurm(Path(folder))) as slurm:
        slurm.lines += "FirstJobId=900000\n"  # an id that no test's cluster reaches
        os.environ.update(slurm.variables)
        slurm.boot()
        until(lambda: slurm("sinfo", "-h", "-o%T"))
        slurm("scontrol", "update", "PartitionName=main", "State=DOWN")  # so that jobs stay queued
        for name in (case.__name__ for case in CASES):
            if not (HERE / "format-1/cases" / name).exists():
                again = [sys.executable, __file__, checkout, name, *private]
                subprocess.run([*UNSHARE, "sh", "-c", DISGUISE, "-", *again], check=True)


if __name__ == "__main__":
    checkout, *inside = sys.argv[1:]
    if inside:
        make(globals()[inside[0]], checkout, private=inside[1:])
    else:
        make_those_missing(Path(checkout).resolve())
