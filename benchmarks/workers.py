"""Workers: many sleeping agents, many at work, kills, and Temporal's limit on history.

    python benchmarks/workers.py [sleeping] [step] [kills] [history]

`history` needs the `temporal` program. The judges stand outside Stayer: the model server's clock
and record, a ledger that the tools append to, the process table, and what the workers printed.
"""

import asyncio
import json
import os
import random
import statistics
import time
from collections import Counter, deque
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, closing, contextmanager
from pathlib import Path
from unittest.mock import patch

import psutil
from kills import TOOLS, Judge, verdict
from rig import MAIN, finish, own_cpu, parser_for, rig, run_measures, scripted

from agent import Agent
from agent.store.layout import AgentPaths
from agent.store.lease import holder_of

SHARD = 50  # sleepers are made in small folders, and then moved together
IDLE_SECONDS, WAKES, WAKE_GAP = 120, 100, 0.5
STEPS, KILLS_PER_ROUND = 40, 100
MARK = """
from agent import tool

@tool(approval=True)
def gated():
    pass

@tool
def work(n: int):
    return n
"""


@contextmanager
def workspace():
    """A rig in which this process can queue agents too."""
    with rig() as lab, chdir(lab.root), patch.dict(os.environ, lab.env, clear=True):
        yield lab


def agent(name, **options):
    """With one task, whose id is the agent's, and a workspace of its own."""
    (root := Path("work", name)).mkdir(parents=True)
    (root / "plan.json").write_text(json.dumps({"tasks": [{"id": name, "description": "Work"}]}))
    return Agent(id=name, plan=root / "plan.json", workspace=root, **options)


def make_sleepers(first):
    async def make():
        names = (f"sleeper-{n}" for n in range(first, first + SHARD))
        agents = [agent(name, dir=f"shards/{first}", no_wait=True) for name in names]
        return await asyncio.gather(*(one.arun() for one in agents))

    assert {outcome.status for outcome in asyncio.run(make())} == {"sleeping"}


def wait_for(condition):
    while not condition():
        time.sleep(0.2)


def sleeping(args):
    def reply(seen):
        kind = seen.task.partition("-")[0]
        if seen.results:
            stepped[seen.task] = time.time()
            return scripted.done()
        if kind == "due":
            due[seen.task] = (
                time.time() + 20
            )  # its own is a little later, so this is an upper bound
        seconds = 20 if kind == "due" else 30 * 86400
        return scripted.call("gated") if kind == "asks" else scripted.call("wait", seconds=seconds)

    stepped, due = {}, {}
    with workspace() as lab:
        lab.server.rule, lab.server.requests = reply, deque(maxlen=1)
        (lab.root / "tools.py").write_text(MARK)
        with ProcessPoolExecutor() as pool:
            list(pool.map(make_sleepers, range(0, args.agents, SHARD)))
        (folder := lab.root / "checkpoints").mkdir()
        for path in list(lab.root.glob("shards/*/*")):
            path.rename(folder / path.name)
        worker = lab.start("--worker")
        for n in range(WAKES):
            for kind in ("asks", "due"):
                agent(f"{kind}-{n}", tools=["tools.py"]).submit()
        wait_for(lambda: len(stepped) == WAKES)
        for n in range(WAKES):
            due[f"asks-{n}"] = time.time()
            Agent(resume=f"asks-{n}").approve()
            time.sleep(WAKE_GAP * random.random())
        wait_for(lambda: len(stepped) == 2 * WAKES)
        time.sleep(2)
        before = own_cpu(worker)
        time.sleep(IDLE_SECONDS)
        share = (own_cpu(worker) - before) / IDLE_SECONDS
        memory = psutil.Process(worker.pid).memory_info().rss / 1e6
        worker.terminate()
        worker.wait()
        print(f"{args.agents} sleeping: {memory:.0f} MB, and {share:.2%} of a core when idle")
        for kind, words in (("due", "due"), ("asks", "approved")):
            waits = sorted(stepped[name] - at for name, at in due.items() if name.startswith(kind))
            median, p99 = statistics.median(waits), statistics.quantiles(waits, n=100)[-1]
            print(f"from {words} to the next step: median {median:.2f} s, p99 {p99:.2f} s")
        began = time.monotonic()
        assert lab.start("--worker", "--no-wait").wait() == 75
        print(f"a new worker has looked at them all after {time.monotonic() - began:.1f} s")
        files = [path.stat() for path in folder.glob("sleeper-0*/**/*")]
        files += [path.stat() for path in folder.glob("sleeper-0*")]
        print(
            f"a sleeper has {len(files)} inodes and {sum(f.st_blocks for f in files) / 2:.0f} KiB"
        )


def cpu_of_a_worker(agents, concurrency):
    def reply(seen):
        step = len(seen.results)
        return scripted.call("work", n=step) if step < STEPS else scripted.done()

    with workspace() as lab:
        lab.server.rule, lab.server.requests = reply, deque(maxlen=1)
        (lab.root / "tools.py").write_text(MARK)
        for n in range(agents):
            agent(f"a{n}", tools=["tools.py"]).submit()
        cost = finish(lab.start("--worker", "--no-wait", "--concurrency", str(concurrency)))
        assert [one.status for one in Agent.list()] == ["completed"] * agents
        return cost


def step(args):
    """Opening and closing each agent count too. A run of one agent stands for the start-up."""
    start = cpu_of_a_worker(1, 1).cpu
    alone = (cpu_of_a_worker(41, 1).cpu - start) / (40 * STEPS)
    cost = cpu_of_a_worker(201, 201)
    together = (cost.cpu - start) / (200 * STEPS)
    print(f"CPU for a step: {alone * 1e3:.1f} ms alone, and {together * 1e3:.1f} ms among 200")
    print(f"ratio {together / alone:.2f}; peak memory with 200: {cost.peak:.0f} MB")


class FleetJudge(Judge):
    def reply(self, task, step):
        time.sleep(0.15)
        if step == STEPS:
            return scripted.done()
        if step % 10 == 9:
            return scripted.call("wait", seconds=1)
        return self.order(task, step)


def round_of_kills(seed, most):
    from fork_server import Forked, ForkServer  # which importing `rig` has put on the path

    chance, judge, tally = (
        random.Random(seed),
        FleetJudge(),
        Counter({"agents": 50, "agents with faults": 0}),
    )

    def start():
        with (lab.root / ".printed").open("ab") as printed:
            return Forked([*MAIN, "--worker"], server, stdout=printed, stderr=printed)

    def agents_held_by(worker):
        homes = (AgentPaths(lab.root / "checkpoints", f"a{n}") for n in range(50))
        return sum(holder.pid == worker.pid for holder in filter(None, map(holder_of, homes)))

    def is_over():
        listed = Agent.list()
        for one in listed:
            if one.reason == "approval":
                Agent(resume=one.id).approve()
                tally["held after three crashes"] += 1
            elif (one.status, one.reason) == ("crashed", "backoff"):
                Agent(resume=one.id).submit()
                tally["left alone after five crashes, and queued again"] += 1
        return all(one.status == "completed" for one in listed)

    with workspace() as lab:
        lab.server.rule, lab.server.requests = judge, deque(maxlen=1)
        (lab.root / "tools.py").write_text(TOOLS)
        for n in range(50):
            agent(f"a{n}", tools=["tools.py"], yes=True).submit()
        server = ForkServer()  # so that the time goes into work, and not into 1,000 start-ups
        workers = [start() for _ in range(2)]
        while tally["kills"] < most and (tally["kills"] % 10 or not is_over()):
            victim, deadline = workers.pop(chance.random() < 0.3), time.monotonic() + 2
            while not (agents_held_by(victim) or time.monotonic() > deadline):
                time.sleep(0.02)
            time.sleep(chance.uniform(0, 0.8))
            victim.kill()
            victim.wait()
            tally.update({"kills": 1, "runs that were killed": agents_held_by(victim)})
            workers.append(start())
        deadline = time.monotonic() + 400
        while not is_over() and time.monotonic() < deadline:
            time.sleep(1)
        for worker in workers:
            worker.terminate()
            worker.wait()
        tally["unfinished agents"] = sum(one.status != "completed" for one in Agent.list())
        for one in filter(lambda one: one.faults, Agent.health()):
            tally["agents with faults"] += 1
            print(f"seed {seed}: {one}", flush=True)
        effects = Counter(" ".join(map(Path.read_text, lab.root.glob("**/ledger"))).split())
        tally.update(verdict(judge, effects, lab.printed))
    return tally


def kills(args):
    total = Counter()
    while (left := args.kills - total["kills"]) > 0:
        total.update(round_of_kills(total["agents"], min(left, KILLS_PER_ROUND)))
    for name, count in sorted(total.items()):
        print(f"{count:6d}  {name}")


def history(args):
    from services import Temporal

    with workspace() as lab, closing(Temporal(lab.root)) as temporal:
        lab.env |= (variables := temporal.variables)
        os.environ |= variables
        temporal.boot()
        (lab.root / "work").mkdir()
        (lab.root / "work/plan.yaml").write_text("tasks: [{run: 'echo ran >> ledger'}]")
        options = {"every": "1ms", "temporal": temporal.address, "history": False}
        Agent(id="a", plan="work/plan.yaml", workspace="work", **options).submit()
        worker, ledger = (
            lab.start("--worker", "--temporal", temporal.address),
            lab.root / "work/ledger",
        )
        lengths = []
        while sum(lengths) <= 52_000:
            time.sleep(30)
            assert worker.poll() is None
            lengths = temporal.ask(lengths_of_histories)
        cycles = len(ledger.read_text().split())
        wait_for(lambda: len(ledger.read_text().split()) > cycles)
        worker.terminate()
        worker.wait()
    print(
        f"still going after {cycles} cycles and {sum(lengths)} events; longest run {max(lengths)}"
    )


async def lengths_of_histories(client):
    return [run.history_length or 0 async for run in client.list_workflows()]


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--agents", type=int, default=10_000, help="that sleep")
    parser.add_argument("--kills", type=int, default=1000)
    run_measures(parser, {"sleeping": sleeping, "step": step, "kills": kills, "history": history})
