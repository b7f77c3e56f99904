"""Time --worktree against plain git: making the worktree, and a commit after a one-file task.

Stayer's times are read from its events, so the first holds all its checks and its banner too.
"""

import json
import os
import subprocess
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path
from statistics import median

from rig import parser_for

from agent import Agent
from agent.common.git import git_state

COMMITS = 7


def timed(command, folder):
    began = time.perf_counter()
    subprocess.run(command, shell=True, cwd=folder, check=True)
    return time.perf_counter() - began


def make_repository(root, files):
    for n in range(files):
        path = root / f"{n // 100}/{n}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{n}\n" * 50)
    author = "git config user.name Ada; git config user.email ada@example.org"
    timed(f"git init -q; {author}; git config gc.auto 0; git add -A; git commit -qm Start", root)
    timed("git gc -q; sync", root)


def with_git(root, worktree):
    making = timed(f"git worktree add -q {worktree}", root)
    edit = "echo x >> 0/0.txt; git add -A; git commit -qm Task"
    timed("sync; sleep 1", root)
    return making, median(timed(edit, worktree) for _ in range(COMMITS))


def with_stayer(root, plan):
    tasks = [{"run": "sync; sleep 1"}, *[{"run": "echo x >> 0/0.txt"}] * COMMITS]
    plan.write_text(json.dumps({"goal": "Edit", "tasks": tasks}))
    where = {"workspace": root, "dir": plan.with_name("store")}
    Agent(id=f"warm-{time.time_ns()}", plan=plan, **where).submit()  # so that no import is timed
    events, began = [], datetime.now(UTC)
    outcome = Agent(plan=plan, worktree=True, on_event=events.append, **where).run()
    assert outcome.status == "completed" and not outcome.warnings, outcome

    def times(kind):
        return [(one.at - began).total_seconds() for one in events if one.type == kind]

    pairs = zip(times("task_finished"), times("committed"), strict=True)
    return times("run_started")[0], median([end - start for start, end in pairs][1:])


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--files", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for files in args.files:
        with tempfile.TemporaryDirectory() as folder:
            os.environ |= {"HOME": folder, "XDG_DATA_HOME": f"{folder}/data"}
            make_repository(root := Path(folder, "repository"), files)
            rounds = [
                (
                    *with_git(root, Path(folder, f"plain-{n}")),
                    *with_stayer(root, Path(folder, "p.json")),
                )
                for n in range(args.rounds)
            ]
            medians = list(map(median, zip(*rounds, strict=True)))
            for name, plain, ours in zip(
                ("worktree", "commit"), medians, medians[2:], strict=False
            ):
                print(f"{files:,} files, {name}: {ours:.2f} s, {ours / plain:.2f} times git's")
            began, state = time.perf_counter(), git_state(root)
            print(
                f"{files:,} files, the prompt's line: {time.perf_counter() - began:.2f} s, {state}"
            )


if __name__ == "__main__":
    main()
