"""What the benchmarks share: the tests' model server, a scratch workspace, and flags."""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path(__file__).resolve().parents[1]
MAIN = [sys.executable, str(ROOT / "main.py")]
sys.path[:0] = [str(ROOT), str(ROOT / "tests/support")]

import scripted  # noqa: E402


class Rig:
    def __init__(self, root, server):
        self.root, self.server = root, server
        settings = ("OPENAI_", "FIRST_", "OLLAMA_", "STAYER_", "PYTHONDONTWRITEBYTECODE")
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(settings)}
        self.env |= {"OPENAI_BASE_URL": server.url, "OPENAI_MODEL": "scripted"}
        self.env |= {"HOME": str(root), "XDG_CONFIG_HOME": str(root)}

    def start(self, *args, **streams):
        """What it prints is appended to `.printed`."""
        with (self.root / ".printed").open("ab") as printed:
            streams = {"stdin": subprocess.DEVNULL, "stdout": printed, "stderr": printed} | streams
            return subprocess.Popen(
                [*MAIN, *args], cwd=self.root, env=self.env, start_new_session=True, **streams
            )

    @property
    def printed(self):
        return (self.root / ".printed").read_text()


@contextmanager
def rig():
    server = scripted.Server()
    with tempfile.TemporaryDirectory() as root:
        try:
            yield Rig(Path(root), server)
        finally:
            server.close()
    assert not server.refusals, server.refusals


class Cost(NamedTuple):
    cpu: float  # seconds, user and system, of all its threads and of none of its children
    peak: float  # MB


def own_cpu(process):
    return sum(psutil.Process(process.pid).cpu_times()[:2])


def finish(process):
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # wait4 would add its children's CPU
    cpu = own_cpu(process)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    assert process.returncode == 0, process.args
    return Cost(cpu, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3))


def parser_for(doc):
    return argparse.ArgumentParser(description=doc, formatter_class=argparse.RawTextHelpFormatter)


def run_measures(parser, measures):
    """Those that the command line names, or all."""
    parser.add_argument("names", nargs="*", metavar="MEASURE", help=", ".join(measures))
    args = parser.parse_intermixed_args()
    if unknown := set(args.names) - set(measures):
        parser.error(f"no such measure: {', '.join(unknown)}")
    for name in args.names or measures:
        measures[name](args)
