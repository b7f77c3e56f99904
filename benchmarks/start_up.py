"""How long --help takes, and --list of 1,000 agents, beside Python doing nothing.

python benchmarks/start_up.py
"""

import subprocess
import sys
import time
from statistics import median

from rig import MAIN, rig

from agent import Agent

AGENTS = 1000


def seconds(lab, *command):
    def once():
        began = time.perf_counter()
        subprocess.run(command, cwd=lab.root, env=lab.env, check=True, capture_output=True)
        return time.perf_counter() - began

    return median(once() for _ in range(7))


if __name__ == "__main__":
    with rig() as lab:
        where = {"dir": lab.root / "checkpoints", "workspace": lab.root}
        for number in range(AGENTS):
            Agent("Survey", id=f"a{number}", provider="mock", mock_delay=0, keep=1, **where).run()
        bare = seconds(lab, sys.executable, "-c", "pass")
        for flag in ("--help", "--list"):
            taken = seconds(lab, *MAIN, flag)
            print(f"{flag}: {taken:.2f} s, {taken / bare:.0f} times Python's own start")
