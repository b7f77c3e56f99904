"""Real kills and signals at seeded moments, across many runs.

    python benchmarks/kills.py [--kills 1000] [--seed 1] [--parallel 1]

The judges stand outside Stayer: a ledger that the tools append to, the model server's record of
what it was shown, and what was printed.
"""

import argparse
import json
import os
import random
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial

from rig import rig, scripted

from agent import Agent

KILLS_PER_RUN, TASKS, STEPS = 20, 8, 16
SWEPT = [f"member/{n}" for n in range(12)]
SIGNALS = [signal.SIGKILL] * 6 + [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1]
COMMAND = ("--id", "a", "--goal", "Work", "--tools", "tools.py", "--yes")
MEMBER = "echo {item} >> ledger; sleep 0.03"
# Three members fail, until a repair corrects the sweep. It also skips the task after that.
REPLIES = {
    "repair-1": (
        scripted.call("edit_task", task=f"task-{TASKS + 1}", run=MEMBER)
        + scripted.call("skip_task", task=f"task-{TASKS + 2}", reason="Not needed"),
        scripted.done(),
    ),
    "review-1": (scripted.call("read_file", path="ledger"), scripted.done("Reviewed")),
}
TOOLS = """
import time
from agent import tool

def work(label):
    time.sleep(0.01)
    with open("ledger", "a") as ledger:
        ledger.write(label + "\\n")
    time.sleep(0.02)
    return f"did {label}"

@tool
def mark(label: str):
    return work(label)

@tool(repeatable=True)
def fetch(label: str):
    return work(label)
"""


class Judge:
    """Plays the model, and notes what it is asked twice and what it is no longer shown."""

    def __init__(self):
        self.shown, self.asked, self.ordered, self.lost = {}, Counter(), {}, 0

    @property
    def repeated_calls(self):
        return self.asked.total() - len(self.asked)

    def __call__(self, seen):
        task, results = seen.task, seen.results
        before = self.shown.get(task, [])
        self.lost += results[: len(before)] != before
        self.shown[task], step = results, len(results)
        self.asked[task, step] += 1
        return self.reply(task, step)

    def reply(self, task, step):
        time.sleep(0.02)
        if task is None:
            parts = [{"description": f"Part {n}", "after": []} for n in range(TASKS)]
            return scripted.Say(json.dumps({"tasks": parts}))
        if task in REPLIES:
            return REPLIES[task][bool(step)]
        if step == STEPS and task == "task-1":
            sweep = {"foreach": SWEPT, "run": f"case {{item}} in *[05]) exit 2;; esac; {MEMBER}"}
            spare = scripted.call("add_task", description="Spare", run="echo spare >> ledger")
            return scripted.call("add_task", description="Sweep", **sweep) + spare + scripted.done()
        return scripted.done() if step == STEPS else self.order(task, step)

    def order(self, task, step):
        kind = ("mark", "fetch", "mark", "command")[step % 4]
        label = f"{kind}/{task}/{step}"
        self.ordered[label] = (task, step)
        if kind == "command":
            return scripted.call("run_command", command=f"echo {label} >> ledger; sleep 0.03")
        return scripted.call(kind, label=label)


def one_run(seed, kills, parallel):
    chance, judge, tally = random.Random(seed), Judge(), Counter(runs=1)
    with rig() as lab:
        lab.server.rule = judge
        (lab.root / "tools.py").write_text(TOOLS)
        while True:
            asked, repeated = judge.asked.total(), judge.repeated_calls
            printed = len(lab.printed) if tally["stops"] else 0
            process, number = (
                lab.start(*COMMAND, "--parallel", str(parallel)),
                chance.choice(SIGNALS),
            )
            if tally["stops"] < kills:
                # Most fall in the work; the rest in start-up and recovery.
                at_work = chance.random() < 0.85
                while at_work and judge.asked.total() == asked and process.poll() is None:
                    time.sleep(0.002)
                time.sleep(chance.uniform(0, 0.4 if at_work else 1.0))
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, number)
            code = process.wait(120)
            tally["more model calls repeated than in flight"] += (
                judge.repeated_calls - repeated > parallel
            )
            # On a SIGINT while it loads `site`, before any of our code, Python exits with 1.
            too_early = code == 1 and "init_import_site" in lab.printed[printed:]
            if code in (-number, 128 + number) or too_early:
                tally.update(["stops", number.name])
            elif (
                code == 3
                and (held := Agent(resume="a", dir=lab.root / "checkpoints")).show()["requests"]
            ):
                held.approve(held.show()["requests"][0]["number"])
                tally["held after three crashes"] += 1
            else:
                break
        tally["unfinished runs"] = code != 0 or lab.start("--health").wait() != 0
        if tally["unfinished runs"]:
            print(f"seed {seed}: exit {code}\n{lab.printed[-2000:]}", file=sys.stderr)
        effects = Counter((lab.root / "ledger").read_text().split())
        tally.update(verdict(judge, effects, lab.printed, SWEPT))
        missed = len(REPLIES.keys() - judge.shown) + effects["spare"]
        tally["repairs, skips and reviews lost"] = missed
    return tally


def verdict(judge, effects, printed, swept=()):
    again = Counter(label.split("/")[0] for label in (effects - Counter(set(effects))).elements())
    announced = printed.count("fetch was cut off; running it again") + printed.count("it is held")
    results = {label: judge.shown[task][step] for label, (task, step) in judge.ordered.items()}
    unknown = {label for label, result in results.items() if "outcome unknown" in result}
    return {
        "effects": len(effects),
        "announced reruns": min(again["fetch"], announced),
        "reported as outcome unknown": len(unknown),
        "model calls repeated": judge.repeated_calls,
        "effects silently repeated": again.total() - min(again["fetch"], announced),
        "effects silently left out": len({*results, *swept} - effects.keys() - unknown),
        "recorded results lost": judge.lost,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--parallel", type=int, default=1)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, the runs would ignore it
    args, total = parser.parse_args(), Counter()
    with ProcessPoolExecutor() as pool:
        while (left := args.kills - total["stops"]) > 0:  # a run can end before its last kill
            shares = [min(KILLS_PER_RUN, left - n) for n in range(0, left, KILLS_PER_RUN)]
            seeds = [f"{args.seed}-{total['runs'] + n}" for n in range(len(shares))]
            for tally in pool.map(partial(one_run, parallel=args.parallel), seeds, shares):
                total.update(tally)
    for name, count in sorted(total.items()):
        print(f"{count:6d}  {name}")
    faults = ("silently", "lost", "unfinished", "more model")
    sys.exit(any(count for name, count in total.items() if any(f in name for f in faults)))


if __name__ == "__main__":
    main()
