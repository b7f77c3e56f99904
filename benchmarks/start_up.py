"""How long --help takes beside Python doing nothing, and --list of many agents beside one.

    python benchmarks/start_up.py [help] [list] [--agents 1000]

Each figure is a median, of commands that take turns. Time is from the start of the process to its
exit, and CPU is that process's own.
"""

import subprocess
import sys
import time
from statistics import median

from rig import MAIN, finish, parser_for, rig, run_measures

from agent import Agent


def compare(lab, rounds, commands):
    """Prints each command's cost, and the last one's against the first's."""

    def once(command):
        began = time.perf_counter()
        process = subprocess.Popen(command, cwd=lab.root, env=lab.env, stdout=subprocess.DEVNULL)
        cpu = finish(process).cpu
        return time.perf_counter() - began, cpu

    samples = [[once(command) for command in commands.values()] for _ in range(rounds)]
    costs = [[*map(median, zip(*one, strict=True))] for one in zip(*samples, strict=True)]
    for name, (seconds, cpu) in zip(commands, costs, strict=True):
        print(f"{name}: {seconds:.2f} s, {cpu:.2f} s of CPU")
    print(f"  {costs[-1][0] / costs[0][0]:.2f} times as long")


def help_text(args):
    commands = {"Python alone": [sys.executable, "-c", "pass"], "--help": [*MAIN, "--help"]}
    with rig() as lab:
        compare(lab, args.rounds, commands)


def listing(args):
    with rig() as lab:
        commands, mock = {}, {"provider": "mock", "mock_delay": 0}
        for count in (1, args.agents):
            where = {"dir": lab.root / str(count), "workspace": lab.root}
            for number in range(count):
                assert (
                    Agent("Survey", id=f"a{number}", keep=1, **mock, **where).run().exit_code == 0
                )
            commands[f"--list of {count:,}"] = [*MAIN, "--list", "--dir", where["dir"]]
        compare(lab, args.rounds, commands)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--agents", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=7)
    run_measures(parser, {"help": help_text, "list": listing})
