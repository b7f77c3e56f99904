"""The cost of a durable step, beside a bare loop, DBOS and LangGraph, and whether it stays flat.

    pip install -r benchmarks/peers/requirements.txt
    python benchmarks/long_run.py [--steps 100000] [--plot docs/flat.png]
    python benchmarks/long_run.py --compare-only [--against bare] [--span 1000] [--rounds 3]

Each runner calls one tool, with a 2 kB result, for a loopback model that answers at once. It is
killed at its last step, and resumed three times from copies of what that left. CPU is the user and
system time of the runner's process, read from outside, from its first request to its last. A
machine's speed drifts, so the long run then takes 1,000 more steps beside a twin: a new agent that
takes its first 1,000 in the same seconds.
"""

import re
import shutil
import subprocess
import sys
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from statistics import mean, median
from typing import NamedTuple

import psutil
from rig import MAIN, ROOT, parser_for, rig, scripted

PEERS = ROOT / "benchmarks/peers"
COMMANDS = {
    # The window gives requests of about the peers' size. Its compactions count as our cost.
    "Stayer": [
        *(*MAIN, "--id", "a", "--plan", "plan.yaml", "--tools", "tools.py", "--dir", "store"),
        *("--context-tokens", "11500", "--max-steps", "1000000"),
    ],
    "bare": [sys.executable, PEERS / "bare.py"],
    "DBOS": [sys.executable, PEERS / "with_dbos.py"],
    "LangGraph": [sys.executable, PEERS / "with_langgraph.py"],
}
TOOLS = "from agent import tool\nfrom work import work\ntool(work)"
SPAN = 1000  # steps between two samples; --span sets it


class Sample(NamedTuple):
    time: float
    cpu: float
    memory: int
    control: float  # our own CPU: the same work at each step, so it shows the machine's speed


@dataclass
class Run:
    """Plays the model, and takes a sample at the start of each span."""

    steps: int
    hooks: dict  # step to a function that is called before it
    process: psutil.Popen | None = None
    samples: list[Sample] = field(default_factory=list)
    starts: list[Sample] = field(default_factory=list)  # the same, but after the hook
    sizes: list[int] = field(default_factory=list)
    arrived: threading.Event = field(default_factory=threading.Event)
    peak: int = 0
    disk: int = 0
    arrivals: list[float] = field(default_factory=list)  # CPU at the last step, of each process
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
            self.hooks.get(step, lambda: None)()
            self.starts.append(self.sample())
        if step == self.steps:
            self.arrivals.append(self.sample().cpu)
            self.arrived.set()
            return scripted.Stall()
        return scripted.Say(calls=[("work", {"step": step})], call_id=f"call_{step}")

    @property
    def resume_cpu(self):
        return median(self.arrivals[1:])

    def until_the_last_step(self, command, lab):
        self.arrived.clear()
        env = lab.env | {"PYTHONPATH": str(PEERS), "LANGSMITH_TRACING": "false"}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = psutil.Popen(command, cwd=lab.root, env=env, **quiet)
        while not self.arrived.wait(1):
            assert self.process.poll() is None, f"{command} ended early"
        self.process.kill()
        self.process.wait()

    def sample(self):
        cpu = sum(self.process.cpu_times()[:2])
        return Sample(time.monotonic(), cpu, self.process.memory_info().rss, time.process_time())

    def spans(self, name):
        pairs = zip(self.starts, self.samples[1:], strict=False)
        return [getattr(end, name) - getattr(start, name) for start, end in pairs]


def measure(name, steps, hooks=(), resumes=3):
    with rig() as lab:
        (lab.root / "store").mkdir()
        (lab.root / "tools.py").write_text(TOOLS)
        (lab.root / "plan.yaml").write_text("tasks: [Work.]")
        lab.server.rule = run = Run(steps, dict(hooks))
        lab.server.requests = deque(maxlen=1)
        run.until_the_last_step(COMMANDS[name], lab)
        killed = (lab.root / "store").rename(lab.root / "killed")
        for _ in range(resumes):
            shutil.rmtree(lab.root / "store", ignore_errors=True)
            shutil.copytree(killed, lab.root / "store")
            run.until_the_last_step(COMMANDS[name], lab)
        files = (path for path in killed.rglob("*") if path.is_file())
        run.disk = sum(path.stat().st_size for path in files)
        assert len(set((lab.root / "effects").read_text().split())) == steps
        for flag in ("--show", "--report") if name == "Stayer" and steps > 4 * SPAN else ():
            began = time.monotonic()
            assert lab.start(flag, "--dir", "store").wait() == 0
            run.looks[flag] = time.monotonic() - began
            run.report = sum(path.stat().st_size for path in lab.root.glob("store/a/report.html"))
    return run


def beside_the_peers(others, rounds):
    """Returns the CPU for a step of DBOS and LangGraph, in ms."""
    names = ["Stayer", *others]
    results = [{name: measure(name, SPAN) for name in names} for _ in range(rounds)]
    table = {}
    print(f"{'':10} CPU ms/step  peak MB  resume CPU s  disk kB/step  request kB")
    for name in names:
        runs = [one[name] for one in results]
        table[name] = cpu = median(r.spans("cpu")[0] for r in runs) / SPAN * 1000
        print(
            f"{name:10} {cpu:11.2f} {median(r.peak for r in runs) / 1e6:8.0f} "
            f"{median(r.resume_cpu for r in runs):13.2f} {runs[0].disk / SPAN / 1e3:13.2f} "
            f"{mean(runs[0].sizes) / 1e3:11.1f}"
        )
    ours = table.pop("Stayer")
    if bare := table.pop("bare", None):
        print(f"CPU per step against the bare loop: {ours / bare:.2f}")
    if table:
        print(f"CPU per step against the best peer: {ours / min(table.values()):.2f}")
    return table


def over_a_long_run(steps, best_peer):
    disk = measure("Stayer", 4 * SPAN, resumes=0).disk
    print(f"Stayer at {4 * SPAN:,} steps: {disk / (4 * SPAN) / 1e3:.2f} kB of disk a step")
    pool, together, twins = ThreadPoolExecutor(), threading.Barrier(2), []

    def start_a_twin():
        twins.append(pool.submit(measure, "Stayer", SPAN, {0: together.wait}, resumes=0))
        together.wait()

    run = measure("Stayer", steps + SPAN, {steps: start_a_twin})
    peer_resume = measure(best_peer, SPAN).resume_cpu
    for which, first, last in (("its own first", run, -2), ("a twin's", twins[0].result(), -1)):
        time_taken, cpu, control = (
            run.spans(name)[last] / first.spans(name)[0] for name in ("time", "cpu", "control")
        )
        print(f"last against {which}: time {time_taken:.2f}, CPU {cpu:.2f}; control {control:.2f}")
    print(
        f"memory at the end: {run.samples[-1].memory / run.samples[1].memory:.2f} of the first's\n"
        f"peak {run.peak / 1e6:.0f} MB; {run.disk / run.steps / 1e3:.2f} kB of disk a step; resume "
        f"{run.resume_cpu:.2f} s of CPU, {run.resume_cpu / peer_resume:.2f} of the best peer's\n"
        + "".join(f"{flag} {seconds:.2f} s; " for flag, seconds in run.looks.items())
        + f"the report is {run.report / 1e6:.2f} MB"
    )
    return run


def plot(run, peers, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3), layout="constrained")
    cpu, memory = figure.subplots(1, 2)
    steps = range(SPAN, run.steps, SPAN)  # without the span beside the twin
    ours, control = ([s / SPAN * 1000 for s in run.spans(of)[:-1]] for of in ("cpu", "control"))
    cpu.plot(steps, ours, label="Stayer")
    for number, (name, cost) in enumerate(peers.items(), 1):
        cpu.axhline(cost, linestyle="--", color=f"C{number}", label=f"{name}, first {SPAN:,} steps")
    cpu.plot(steps, control, color="grey", label="model server (control)")
    cpu.set(xlabel="step", ylabel="CPU per step (ms)", ylim=0)
    figure.legend(loc="outside upper center", ncols=4, fontsize=8, frameon=False)
    memory.plot(steps, [sample.memory / 1e6 for sample in run.samples[1:-1]])
    memory.set(xlabel="step", ylabel="Stayer's memory (MB)", ylim=(0, run.peak / 8e5))
    figure.savefig(path, dpi=100, metadata={"Software": None})


if __name__ == "__main__":
    others = list(COMMANDS)[1:]
    parser = parser_for(__doc__)
    parser.add_argument("--steps", type=int, default=100_000, help="of the long run")
    parser.add_argument("--span", type=int, default=SPAN, help="steps of each compared run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against", nargs="+", choices=others, default=others)
    parser.add_argument("--compare-only", action="store_true", help="leave out the long run")
    parser.add_argument("--no-history", action="store_true", help="as the peers, keep no files")
    parser.add_argument("--plot")
    args = parser.parse_args()
    if args.no_history:
        COMMANDS["Stayer"].append("--no-history")
    SPAN = args.span
    if not args.compare_only and (args.steps % SPAN or args.against == ["bare"]):
        parser.error("the long run needs DBOS or LangGraph, and --steps a multiple of --span")
    peers = beside_the_peers(args.against, args.rounds)
    if not args.compare_only:
        long_run = over_a_long_run(args.steps, min(peers, key=peers.get))
        if args.plot:
            plot(long_run, peers, args.plot)
