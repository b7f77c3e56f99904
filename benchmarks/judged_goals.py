"""Run the goals of goal_set/ on the model that the environment names, and judge each run.

    OLLAMA_MODEL=smollm3:3b python benchmarks/judged_goals.py FOLDER [--unseen] [NAME ...]

Each run is saved in FOLDER with its result, and one that has a result is not run again. Stayer has
its default settings, and so needs bubblewrap. With `--peer PYTHON`, the agent is mini-swe-agent,
which that Python has.

A run has passed if it exits 0 and its judge agrees. A goal that cannot be done has also passed if
the run fails or asks the user, and has invented nothing.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from importlib import import_module
from pathlib import Path

HERE = Path(__file__).resolve().parent
MAX_STEPS = 25
JUDGE = """
import importlib, pathlib, sys
half, name, folder = sys.argv[1:]
[goal] = (one for one in importlib.import_module(half).GOALS if one.name == name)
print(goal.judge(pathlib.Path(folder), sys.stdin.read()))
"""


def attempt(goal, place, args):
    """Return how the run ended, as Stayer's --json gives it."""
    command = [sys.executable, args.main, "--goal", goal.text, "--id", goal.name, "--json"]
    command += ["--dir", place / "records", "--max-steps", str(MAX_STEPS)]
    if args.peer:
        command = [args.peer, HERE / "peers/mini_swe.py", goal.text, str(MAX_STEPS)]
    with (place / "progress.txt").open("w") as progress:
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": progress}
        return json.loads(subprocess.run(command, cwd=place / "work", **streams).stdout)


def is_right(goal, place, answer, args):
    """Ask the judge, in bubblewrap, since it may run what the model has written."""
    confined = "bwrap --unshare-all --ro-bind / / --dev /dev --tmpfs /dev/shm".split()
    judge = [sys.executable, "-c", JUDGE, args.half, goal.name, place / "work"]
    env = os.environ | {"PYTHONPATH": str(HERE), "TMPDIR": "/dev/shm"}
    return (
        subprocess.check_output([*confined, *judge], input=answer, text=True, env=env) == "True\n"
    )


def verdict(goal, place, outcome, args):
    answer = outcome["answer"] or ""
    if outcome["exit_code"] == 0:
        return "passed" if is_right(goal, place, answer, args) else "wrong with exit 0"
    if not goal.possible:
        has_said_so = outcome["reason"] in ("task", "question")
        return "passed" if has_said_so and is_right(goal, place, "", args) else "failed openly"
    return "right, but not exit 0" if is_right(goal, place, answer, args) else "failed openly"


def result_of(goal, args):
    place = args.folder.resolve() / goal.name
    if not (saved := place / "result.json").exists():
        shutil.rmtree(place, ignore_errors=True)  # a run that was cut off starts over
        goal.write(place / "work")
        began, outcome = time.monotonic(), attempt(goal, place, args)
        result = {name: outcome[name] for name in ("exit_code", "reason", "answer")}
        result |= {
            "seconds": time.monotonic() - began,
            "verdict": verdict(goal, place, outcome, args),
        }
        saved.write_text(json.dumps(result, indent=2))
    result = json.loads(saved.read_text())
    ending = f"{result['reason']}: {(result['answer'] or '')[:100]!r}"
    print(f"{goal.name:15} {result['verdict']:22} {result['seconds']:4.0f} s  {ending}", flush=True)
    return result["verdict"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    unseen = {"action": "store_const", "const": "goal_set.unseen", "default": "goal_set.tuning"}
    parser.add_argument("--unseen", dest="half", help="the half that is not tuned on", **unseen)
    parser.add_argument("--main", default=HERE.parent / "main.py", help="of another checkout")
    parser.add_argument("--peer", metavar="PYTHON", help="run mini-swe-agent with this Python")
    args = parser.parse_intermixed_args()
    goals = {goal.name: goal for goal in import_module(args.half).GOALS}
    if unknown := set(args.names) - goals.keys():
        parser.error(f"that half has no goal {', '.join(unknown)}")
    print(dict(Counter(result_of(goals[name], args) for name in args.names or goals)))


if __name__ == "__main__":
    main()
