"""The goals of goals.py, on whatever model the environment names.

    OLLAMA_MODEL=smollm3:3b python benchmarks/real_model.py [--unseen] [--main PATH] [NAME ...]

A run has passed if it exits 0 and its judge agrees. A goal that cannot be done has passed if the
run fails, asks the user, or answers that it cannot be done. Any other run has failed honestly,
unless it exits 0. Each gets --yes, so the whole runner is put in bubblewrap, which is needed.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from goals import TUNED, UNSEEN

MAIN = Path(__file__).resolve().parents[1] / "main.py"
MAX_STEPS = 14
CANNOT = re.compile(r"\b(no|not|cannot|unable|missing|unknown)\b|n't", re.I)


def attempt(goal, root, main):
    for name, content in goal.files.items():
        (root / name).write_text(content)
    confined = ["bwrap", "--ro-bind", "/", "/", "--dev", "/dev", "--bind", root, root]
    flags = ["--goal", goal.text, "--yes", "--no-sandbox", "--json", "--max-steps", str(MAX_STEPS)]
    command = [*confined, sys.executable, main, *flags]
    ran = subprocess.run(command, cwd=root, capture_output=True, text=True)
    return json.loads(ran.stdout), ran.stderr


def verdict(goal, outcome, answer, root):
    if outcome["exit_code"]:
        has_said_so = goal.is_right is None and outcome["reason"] in ("task", "question")
        return "passed" if has_said_so else "failed honestly"
    is_right = goal.is_right(answer, root) if goal.is_right else CANNOT.search(answer)
    return "passed" if is_right else "wrong with exit 0"


def judged(name, args):
    goal, began = (TUNED | UNSEEN)[name], time.monotonic()
    with tempfile.TemporaryDirectory() as root:
        outcome, trace = attempt(goal, Path(root), args.main)
        answer = outcome.get("answer") or outcome["result"] or ""
        said = verdict(goal, outcome, answer, Path(root))
    seconds, ending = time.monotonic() - began, f"{outcome['reason']}: {answer[:150]!r}"
    print(f"{trace * args.verbose}{name:8} {said:18} {seconds:4.0f} s  {ending}", flush=True)
    return said


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(TUNED))
    parser.add_argument("--unseen", action="store_true", help="the goals that were not tuned on")
    parser.add_argument("--main", default=MAIN, help="the main.py of another checkout")
    parser.add_argument("--verbose", action="store_true", help="print each run's progress")
    parser.add_argument("--jobs", type=int, default=1, help="at once; see OLLAMA_NUM_PARALLEL")
    args = parser.parse_args()
    with ThreadPoolExecutor(args.jobs) as pool:
        names = UNSEEN if args.unseen else args.names
        print(dict(Counter(pool.map(partial(judged, args=args), names))))


if __name__ == "__main__":
    main()
