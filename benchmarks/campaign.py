"""What large plans cost: --parallel, sweeps, tasks that a model adds, and disk.

    python benchmarks/campaign.py [parallel] [sweep] [members] [add_task] [disk]

parallel  Tasks for a model with 1 s of latency, one at a time against many.
sweep     The time of a sweep, beside Snakemake (benchmarks/peers/requirements.txt).
members   CPU for a member of sweeps of several sizes, and peak memory.
add_task  CPU for ten times as many calls of add_task, from the first request to the last.
disk      What a finished command with one line of output leaves in the store.

Times are of the whole process, from its start to its exit, unless they say otherwise. CPU is the
user and system time of the runner's process, without that of supervisors, commands and the model.
"""

import json
import os
import subprocess
import sys
import threading
import time
from collections import deque

from rig import finish, own_cpu, parser_for, rig, run_measures, scripted

from agent import Agent

LATENCY, CORES = 1, os.cpu_count()
SNAKEFILE = """
rule all:
    input: expand("out/{n}", n=range(%d))
rule one:
    output: "out/{n}"
    shell: "touch {output}"
"""


def model_tasks(count, parallel):
    """Seconds from the start of the process, and from its first request."""
    with rig() as lab:
        lab.server.rule = lambda _: time.sleep(LATENCY) or scripted.done()
        tasks = [{"description": f"Part {n}", "after": []} for n in range(count)]
        (lab.root / "plan.json").write_text(json.dumps(tasks))
        began = time.monotonic()
        finish(lab.start("--plan", "plan.json", "--parallel", str(parallel)))
        assert len(lab.server.requests) == count
        return time.monotonic() - began, time.monotonic() - lab.server.requests[0].at


def parallel(args):
    alone, together = model_tasks(args.tasks, 1), model_tasks(args.tasks, args.wide)
    for since, one, many in zip(("start", "first request"), alone, together, strict=True):
        times = f"{one:.1f} s at 1, {many:.2f} s at {args.wide}"
        print(f"from the {since}: {times}: {one / many:.1f} times")


def commands(count, start):
    """Seconds, and the process's cost."""
    with rig() as lab:
        (lab.root / "out").mkdir()
        began = time.monotonic()
        cost = finish(start(lab, count))
        seconds = time.monotonic() - began
        assert len(list((lab.root / "out").iterdir())) == count
        return seconds, cost


def with_stayer(lab, count, run="touch out/{item}"):
    (lab.root / "items.json").write_text(json.dumps(list(range(count))))
    (lab.root / "plan.json").write_text(json.dumps([{"foreach": "items.json", "run": run}]))
    return lab.start("--id", "a", "--plan", "plan.json", "--parallel", str(CORES))


def with_snakemake(lab, count):
    (lab.root / "Snakefile").write_text(SNAKEFILE % count)
    # The greedy scheduler is the faster of its two for many small jobs.
    flags = ["--cores", str(CORES), "--scheduler", "greedy", "--max-jobs-per-timespan", "9999/1s"]
    command = [sys.executable, "-m", "snakemake", *flags, "--quiet", "all"]
    return subprocess.Popen(command, cwd=lab.root, env=lab.env, stderr=subprocess.DEVNULL)


def sweep(args):
    count = args.commands
    (small, _), (peer, _) = commands(count, with_stayer), commands(count, with_snakemake)
    print(f"{count:,} commands: {small:.1f} s; Snakemake {peer:.1f} s: {small / peer:.2f} of that")
    large, cost = commands(10 * count, with_stayer)
    each = f"{large / 10 / small:.2f} times as much each"
    print(f"{10 * count:,} commands: {large:.0f} s, {each}; peak {cost.peak:.0f} MB")


def members(args):
    """A sweep of one is taken off each, or starting up would count against the small ones."""
    start_up, base = min(commands(1, with_stayer)[1].cpu for _ in range(3)), None
    print(f"a sweep of 1: {start_up:.2f} s of CPU, which is taken off the others")
    for count in (args.base, *args.sizes):
        seconds, cost = commands(count, with_stayer)
        each = (cost.cpu - start_up) / (count - 1)
        base = base or each
        print(
            f"a sweep of {count:,}: {each * 1000:.2f} ms of CPU a member, {each / base:.2f} times "
            f"that of {args.base:,}; peak {cost.peak:.0f} MB; {seconds:.0f} s",
            flush=True,
        )


def cpu_to_add(count, per_reply):
    calls = deque(("add_task", {"description": f"Part {n}"}) for n in range(count))
    samples, all_added = [], threading.Event()

    def reply(seen):
        if "tools" not in seen.body:
            return scripted.Say("Tasks were added.")
        samples.append(own_cpu(process))
        if not calls:
            all_added.set()
            return scripted.Stall()
        return scripted.Say(calls=[calls.popleft() for _ in range(min(per_reply, len(calls)))])

    with rig() as lab:
        lab.server.rule, lab.server.requests = reply, deque(maxlen=1)
        (lab.root / "plan.yaml").write_text("tasks: [Add the parts.]")
        process = lab.start("--id", "a", "--plan", "plan.yaml", "--max-tokens", str(10**12))
        while not all_added.wait(1):
            assert process.poll() is None, lab.printed[-2000:]
        process.kill()
        process.wait()
        assert Agent.list(lab.root / "checkpoints")[0].tasks_total == count + 1
    return samples[-1] - samples[0]


def add_task(args):
    few, many = (cpu_to_add(count, args.per_reply) for count in (args.calls, 10 * args.calls))
    print(
        f"add_task: {few:.2f} s of CPU for {args.calls:,} calls, {many:.2f} s for "
        f"{10 * args.calls:,}: {many / few:.1f} times"
    )


def left_by(count):
    """Inodes and allocated bytes: without the journal, checkpoints, log and report; and in all."""
    with rig() as lab:
        finish(with_stayer(lab, count, "echo line {item} | tr a-z A-Z"))
        store = lab.root / "checkpoints"
        agent = Agent(resume="a", dir=store)
        said = [entry["content"] for entry in agent.transcript(agent.show()["tasks"][1]["id"])]
        assert "LINE 0" in " ".join(said), "the output cannot be read"
        records = ("*.json", "a/journal/*", "a/log.jsonl*", "a/report.*")
        every = set(store.rglob("*"))
        own = every.difference(*map(store.glob, records))
        return [
            (len(paths), sum(p.lstat().st_blocks * 512 for p in paths)) for paths in (own, every)
        ]


def disk(args):
    names = ("a command's own files", "with its share of the journal and checkpoints")
    for name, one, many in zip(names, left_by(1), left_by(args.commands), strict=True):
        inodes, size = ((b - a) / (args.commands - 1) for a, b in zip(one, many, strict=True))
        print(f"{name}: {inodes:.2f} inodes, {size / 1e3:.1f} kB")


if __name__ == "__main__":
    parser = parser_for(__doc__)
    for flag, default, meaning in (
        ("--tasks", 64, "parallel: tasks for the model"),
        ("--wide", 16, "parallel: how many at once"),
        ("--commands", 1000, "sweep and disk: members"),
        ("--base", 5000, "members: the size that the others are set against"),
        ("--calls", 500, "add_task: calls of the smaller run"),
        ("--per-reply", 50, "add_task: calls in each reply of the model"),
    ):
        parser.add_argument(flag, type=int, default=default, help=f"{meaning} ({default})")
    parser.add_argument("--sizes", type=int, nargs="+", default=[500, 100_000], help="members")
    run_measures(parser, {one.__name__: one for one in (parallel, sweep, members, add_task, disk)})
