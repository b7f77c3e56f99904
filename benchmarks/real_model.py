"""Small goals over real files, on whatever model the environment names.

    OLLAMA_MODEL=smollm2:1.7b python benchmarks/real_model.py [NAME ...]

Each answer is checked after the run, where the model cannot see the check. A goal passes only if
the run also exits 0. One goal is interrupted with SIGINT after its first tool call, and resumed.
"""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

MAIN = Path(__file__).resolve().parents[1] / "main.py"
MAX_STEPS = 10


@dataclass
class Goal:
    text: str
    files: dict[str, str]
    is_right: Callable[[str, Path], bool]  # given the final result and the workspace
    interrupted: bool = False


def says(right, *wrong):
    return lambda result, _: right in result and not any(other in result for other in wrong)


def holds(name, content):
    return lambda _, root: (root / name).is_file() and (root / name).read_text().strip() == content


# The prompts were tuned against these five.
GOALS = {
    "lookup": Goal(
        "At what temperature was the sample annealed? The answer is in notes.txt.",
        {
            "notes.txt": "Monday: cut the sample to 12 mm.\n"
            "Tuesday: annealed it at 640 C.\nWednesday: polished both faces.\n"
        },
        says("640"),
        interrupted=True,
    ),
    "table": Goal(
        "Which catalyst has the highest yield in results.csv?",
        {"results.csv": "catalyst,yield\nnickel,41\nrhodium,87\ncobalt,63\n"},
        says("rhodium", "nickel", "cobalt"),
    ),
    "search": Goal(
        "Find the file that mentions the word spectrometer, and give its name.",
        {
            "monday.txt": "Cleaned the glovebox.\n",
            "tuesday.txt": "The spectrometer needs a new lamp.\n",
            "friday.txt": "Ordered more argon.\n",
        },
        says("tuesday", "monday", "friday"),
    ),
    "extract": Goal(
        "Read server.ini and write its port number, and nothing else, to port.txt.",
        {"server.ini": "[server]\nhost = localhost\nport = 8472\n"},
        holds("port.txt", "8472"),
    ),
    "command": Goal(
        "Run the command `python3 total.py` and report the number that it prints.",
        {"total.py": "print(sum(n * n for n in range(1, 38)))\n"},
        says("17575"),
    ),
}

# These five had no part in the tuning.
UNSEEN = {
    "owner": Goal(
        "According to inventory.md, in which room is the centrifuge kept?",
        {"inventory.md": "- balance: room 114\n- centrifuge: room 238\n- furnace: room 305\n"},
        says("238", "114", "305"),
    ),
    "failure": Goal(
        "Look in run.log and tell me the id of the job that failed.",
        {"run.log": "job 5501 finished\njob 5502 FAILED: out of memory\njob 5503 finished\n"},
        says("5502", "5501", "5503"),
    ),
    "create": Goal(
        "Create a file named status.txt that holds just the word ready.",
        {"readme.txt": "Scratch folder.\n"},
        holds("status.txt", "ready"),
    ),
    "edit": Goal(
        "In params.txt, change steps from 100 to 250 and leave the rest as it is.",
        {"params.txt": "rate = 0.5\nsteps = 100\n"},
        holds("params.txt", "rate = 0.5\nsteps = 250"),
    ),
    "version": Goal(
        "What version does package.json give?",
        {"package.json": '{"name": "flowmeter", "version": "3.14.2"}\n'},
        says("3.14.2"),
    ),
}


def attempt(goal: Goal, root: Path, flags: list[str]) -> tuple[bool, dict, str]:
    for name, content in goal.files.items():
        (root / name).write_text(content)
    base = [sys.executable, MAIN, "--json"]
    start = [*base, "--goal", goal.text, "--allow", "python3 *", "--max-steps", str(MAX_STEPS)]
    pipes = {"cwd": root, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process, trace = subprocess.Popen([*start, *flags], **pipes), ""
    if goal.interrupted:
        for line in process.stderr:
            trace += line
            if line.startswith("  ") and line.rstrip().endswith(")"):  # a tool call
                process.send_signal(signal.SIGINT)
                break
        trace += process.communicate()[1]
        if process.returncode != 130:
            return False, {"status": "ended before it could be interrupted"}, trace
        process = subprocess.Popen([*base, "--resume"], **pipes)
    out, err = process.communicate()
    outcome = json.loads(out)
    right = process.returncode == 0 and goal.is_right(outcome["result"].lower(), root)
    return right, outcome, trace + err


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(GOALS))
    parser.add_argument("--unseen", action="store_true", help="the goals that were not tuned on")
    parser.add_argument("--verbose", action="store_true", help="print each run's progress")
    parser.add_argument("--tool-calls", default="auto")
    args = parser.parse_args()
    names, passed = list(UNSEEN) if args.unseen else args.names, 0
    for name in names:
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as root:
            flags = ["--tool-calls", args.tool_calls]
            right, outcome, trace = attempt((GOALS | UNSEEN)[name], Path(root), flags)
        passed += right
        if args.verbose:
            print(trace)
        print(
            f"{name:8} {'pass' if right else 'FAIL'}  {time.monotonic() - began:4.0f} s  "
            f"{outcome['status']}: {str(outcome.get('result'))[:100]!r}",
            flush=True,
        )
    print(f"{passed} of {len(names)} passed")


if __name__ == "__main__":
    main()
