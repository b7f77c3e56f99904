"""The cost of a durable step, beside tuned DBOS and LangGraph, and whether it stays flat.

    pip install -r benchmarks/peers/requirements.txt
    python benchmarks/long_run.py [--steps 100000] [--plot docs/flat.png]

Each runner calls one tool, with a 2 kB result, for a loopback model that answers at once. It is
killed at its last step and started again. CPU is the whole process's, read from outside.
"""

import argparse
import re
import subprocess
import sys
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import mean, median
from typing import NamedTuple

import psutil
from rig import MAIN, ROOT, rig, scripted

PEERS = ROOT / "benchmarks/peers"
COMMANDS = {
    # The window gives requests of about the peers' size. Its compactions count as our cost.
    "Stayer": [
        *(*MAIN, "--id", "a", "--plan", "plan.yaml", "--tools", "tools.py", "--dir", "store"),
        *("--context-tokens", "11500", "--max-steps", "1000000"),
    ],
    "DBOS": [sys.executable, PEERS / "with_dbos.py"],
    "LangGraph": [sys.executable, PEERS / "with_langgraph.py"],
}
TOOLS = "from agent import tool\nfrom work import work\ntool(work)"
SPAN = 1000


class Sample(NamedTuple):
    time: float
    cpu: float
    memory: int
    control: float  # our own CPU: the same work at each step, so it shows the machine's speed


@dataclass
class Run:
    """Plays the model, and takes a sample at every thousandth step."""

    steps: int
    process: psutil.Popen | None = None
    samples: list[Sample] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    arrived: threading.Event = field(default_factory=threading.Event)
    peak: int = 0
    disk: int = 0
    resume_cpu: float = 0
    looks: dict[str, float] = field(default_factory=dict)
    report: int = 0

    def __call__(self, seen):
        if "tools" not in seen.body:
            return scripted.Say("The steps so far went well.")
        last = re.match(r"step (\d+) ok", seen.last)
        step = int(last[1]) + 1 if last else 0
        self.sizes.append(len(seen.raw))
        if step % 50 == 0:
            self.peak = max(self.peak, self.process.memory_info().rss)
        if step == len(self.samples) * SPAN:
            self.samples.append(self.sample())
        if step == self.steps:
            self.resume_cpu = self.sample().cpu
            self.arrived.set()
            return scripted.Stall()
        return scripted.Say(calls=[("work", {"step": step})], call_id=f"call_{step}")

    def sample(self):
        cpu = sum(self.process.cpu_times()[:2])
        return Sample(time.monotonic(), cpu, self.process.memory_info().rss, time.process_time())

    def spans(self, name):
        values = [getattr(sample, name) for sample in self.samples]
        return [after - before for before, after in pairwise(values)]


def measure(name, steps):
    with rig() as lab:
        (lab.root / "store").mkdir()
        (lab.root / "tools.py").write_text(TOOLS)
        (lab.root / "plan.yaml").write_text("tasks: [Work.]")
        lab.server.rule = run = Run(steps)
        lab.server.requests = deque(maxlen=1)
        env = lab.env | {"PYTHONPATH": str(PEERS), "LANGSMITH_TRACING": "false"}
        for _ in ("run", "resume"):
            run.arrived.clear()
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            run.process = psutil.Popen(COMMANDS[name], cwd=lab.root, env=env, **quiet)
            while not run.arrived.wait(1):
                assert run.process.poll() is None, f"{name} ended early"
            run.process.kill()
            run.process.wait()
        files = (path for path in (lab.root / "store").rglob("*") if path.is_file())
        run.disk = sum(path.stat().st_size for path in files)
        assert len(set((lab.root / "effects").read_text().split())) == steps
        for flag in ("--show", "--report") if name == "Stayer" and steps > 4000 else ():
            began = time.monotonic()
            assert lab.start(flag, "--dir", "store").wait() == 0
            run.looks[flag] = time.monotonic() - began
            run.report = sum(path.stat().st_size for path in lab.root.glob("store/a/report.html"))
    return run


def beside_the_peers():
    rounds = [{name: measure(name, SPAN) for name in COMMANDS} for _ in range(3)]
    table = {}
    print(f"{'':10} CPU ms/step  peak MB  resume CPU s  disk kB/step  request kB")
    for name in COMMANDS:
        runs = [one[name] for one in rounds]
        cpu, resume = median(r.spans("cpu")[0] for r in runs), median(r.resume_cpu for r in runs)
        table[name] = cpu
        print(
            f"{name:10} {cpu:11.2f} {median(r.peak for r in runs) / 1e6:8.0f} {resume:13.2f} "
            f"{runs[0].disk / 1e6:13.2f} {mean(runs[0].sizes) / 1e3:11.1f}"
        )
    print(f"Stayer at 4,000 steps: {measure('Stayer', 4000).disk / 4e6:.2f} kB of disk a step")
    ours = table.pop("Stayer")
    print(f"CPU per step against the best peer: {ours / min(table.values()):.2f}")
    return table


def over_a_long_run(steps, best_peer):
    run = measure("Stayer", steps)
    peer_resume = measure(best_peer, SPAN).resume_cpu  # now: a machine's speed drifts
    time_taken, cpu, control = (
        run.spans(name)[-1] / run.spans(name)[0] for name in ("time", "cpu", "control")
    )
    memory = run.samples[-1].memory / run.samples[1].memory
    print(
        f"last {SPAN:,} of {steps:,} steps against the first: time {time_taken:.2f}, "
        f"CPU {cpu:.2f}, memory {memory:.2f}; control {control:.2f}\n"
        f"peak {run.peak / 1e6:.0f} MB; {run.disk / steps / 1e3:.2f} kB of disk a step; resume "
        f"{run.resume_cpu:.2f} s of CPU, {run.resume_cpu / peer_resume:.2f} of the best peer's\n"
        + "".join(f"{flag} {seconds:.2f} s; " for flag, seconds in run.looks.items())
        + f"the report is {run.report / 1e6:.2f} MB"
    )
    return run


def plot(run, peers, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3), layout="constrained")
    cpu, memory = figure.subplots(1, 2)
    steps = range(SPAN, run.steps + 1, SPAN)
    cpu.plot(steps, run.spans("cpu"), label="Stayer")
    for number, (name, cost) in enumerate(peers.items(), 1):
        cpu.axhline(cost, linestyle="--", color=f"C{number}", label=f"{name}, first {SPAN:,} steps")
    cpu.plot(steps, run.spans("control"), color="grey", label="the model server, as a control")
    cpu.set(xlabel="step", ylabel="CPU per step (ms)", ylim=0)
    cpu.legend(fontsize=8)
    memory.plot(steps, [sample.memory / 1e6 for sample in run.samples[1:]])
    memory.set(xlabel="step", ylabel="Stayer's memory (MB)", ylim=(0, run.peak / 8e5))
    figure.savefig(path, dpi=100, metadata={"Software": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--plot")
    args = parser.parse_args()
    peers = beside_the_peers()
    long_run = over_a_long_run(args.steps, min(peers, key=peers.get))
    if args.plot:
        plot(long_run, peers, args.plot)
