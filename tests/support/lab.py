"""A scratch workspace, and the ways in: the real command line, or the library."""

import gzip
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

import pexpect
from fork_server import Forked

from agent import Agent

ROOT = Path(__file__).resolve().parents[2]
MAIN = [sys.executable, str(ROOT / "main.py")]

# `mark X` appends X to the ledger, so that counting lines counts side effects.
TOOLS = '''
import os, time
from agent import ToolContext, tool

def note(context, text):
    with (context.workspace / "ledger").open("a") as ledger:
        ledger.write(text + "\\n")

def block(context):
    while not (context.workspace / "go").exists():
        time.sleep(0.02)

@tool
def mark(text: str, context: ToolContext):
    """Append to the ledger."""
    note(context, text)
    return f"marked {text}"

@tool
def mark_and_block(text: str, context: ToolContext):
    note(context, text)
    block(context)
    return f"marked {text} slowly"

@tool(repeatable=True)
def safe_block(context: ToolContext):
    note(context, context.idempotency_key)
    block(context)
    return "safely done"

@tool(repeatable=True)
def die(context: ToolContext):
    note(context, "dying")
    if not (context.workspace / "go").exists():
        os.kill(os.getpid(), 9)
    return "survived"

@tool(approval=True)
def gated(text: str, context: ToolContext):
    note(context, text)
'''

# A command that runs until the test lets it go.
HELD = "echo started >> ledger; while [ ! -e go ]; do sleep 0.02; done"


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Running(Forked):
    def __init__(self, args, logs, server, **options):
        self.files = [logs.with_suffix(".out"), logs.with_suffix(".err")]
        with self.files[0].open("wb") as out, self.files[1].open("wb") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            super().__init__([*MAIN, *args], server, **streams | options)

    @property
    def err(self):
        return self.files[1].read_text()

    def finish(self):
        ran = Ran(self.wait(100), self.files[0].read_text(), self.err)
        assert "Traceback" not in ran.err, ran.err
        return ran

    def signal(self, number):
        """To the whole group, as a terminal sends it."""
        os.killpg(self.pid, number)
        return self


class Lab:
    def __init__(self, root, scratch, fork_server=None):
        self.root, self.scratch, self.fork_server = root, scratch, fork_server
        self.dir = root / "checkpoints"
        self.processes, self.events = [], []

    def write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else dedent(content).encode())
        return path

    def program(self, name, script):
        """A shell script that comes first on the PATH."""
        path = self.scratch / "bin" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{dedent(script)}\n")
        path.chmod(0o700)
        return path

    def plan(self, *tasks):
        return self.write("plan.json", json.dumps({"goal": "The goal", "tasks": tasks}))

    def one_task(self, **fields):
        """The flags that start agent `a` on one task for the model, with the test tools."""
        self.plan({"id": "t", "description": "Do it", **fields})
        self.write("tools.py", TOOLS)
        return "--id", "a", "--plan", "plan.json", "--tools", "tools.py"

    def start(self, *args, true_start=False, **options):
        """Forked, unless `true_start`, the environment or Popen's `options` need a new Python."""
        logs = self.scratch / str(len(self.processes))
        server = None if true_start else self.fork_server
        self.processes.append(Running(args, logs, server, **options))
        return self.processes[-1]

    def cli(self, *args, **options):
        return self.start(*args, **options).finish()

    def piped(self, text, *args):
        path = self.scratch / f"{len(self.processes)}.in"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        with path.open("rb") as lines:
            return self.cli(*args, stdin=lines)

    def terminal(self, *args):
        env = {**os.environ, "TERM": "xterm"}
        return pexpect.spawn(MAIN[0], [MAIN[1], *args], env=env, encoding="utf-8", timeout=60)

    def run(self, *args, **options):
        outcome = Agent(*args, on_event=self.events.append, **options).run()
        assert outcome.exit_code != 70, (self.dir / outcome.id / "log.jsonl").read_text()
        return outcome

    def run_task(self, *tools, task=None, **options):
        self.one_task(**task or {})
        return self.run(id="a", plan="plan.json", tools=["tools.py", *tools], **options)

    def resume(self, **options):
        self.events.clear()
        return self.run(resume="a", **options)

    def said(self):
        """All that a run through the library announced."""
        texts = (e.model_dump(include={"note", "text", "changes"}) for e in self.events)
        return json.dumps(list(texts), ensure_ascii=False)

    def state(self, name="a"):
        return json.loads((self.dir / f"{name}.json").read_text())

    def journal(self):
        segments = sorted(self.dir.glob("a/journal/*.jsonl*"))
        read = {".gz": gzip.decompress, ".jsonl": bytes}
        return b"".join(read[path.suffix](path.read_bytes()) for path in segments).decode()

    def ledger(self):
        path = self.root / "ledger"
        return path.read_text().splitlines() if path.exists() else []

    def release(self):
        self.write("go", "")

    def stored(self):
        return {path: path.read_bytes() for path in self.dir.rglob("*") if path.is_file()}

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()
        for job in self.root.parent.glob("**/jobs/[0-9]*-*/"):
            (job / "cancel").touch()
        if self.root.exists():
            self.release()


def tree(root, left_out=("checkpoints",)):
    """Every path with its type, mode and content."""
    found = {}
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if name not in left_out]
        for path in (Path(folder, name) for name in (*folders, *names)):
            content = path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
            found[str(path.relative_to(root))] = oct(path.lstat().st_mode), content
    return found
