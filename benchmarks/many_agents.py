"""Many agents under `arun()` on one event loop: its longest stall, and what a sleeper holds.

    python benchmarks/many_agents.py [--agents 200] [--steps 5]

The agents start together in a process of their own. Each calls a tool a few times, runs a command,
and then sleeps in `wait`. A stall is the gap between two turns of a task that asks for a turn each
millisecond. Its CPU is that of the loop's thread; the whole process's and the time that passed are
given too, since another thread can keep the loop waiting. The `Agent` objects are made beforehand.
Threads and descriptors are counted from outside, against a process with one agent.
"""

import asyncio
import json
import subprocess
import sys
import time
from collections import deque

import psutil
from rig import parser_for, rig, scripted

from agent import Agent

CLOCKS = {
    "CPU of the loop's thread": time.thread_time,
    "CPU of the process": time.process_time,
    "time": time.monotonic,
}


def work(step: int) -> str:
    """Do one step."""
    return f"step {step} ok"


async def host(agents):
    """Runs them until the input closes, and prints the longest stall by each clock."""
    longest = dict.fromkeys(CLOCKS, 0)
    closed = asyncio.Event()
    asyncio.get_running_loop().add_reader(sys.stdin, closed.set)
    runs = [asyncio.create_task(agent.arun()) for agent in agents]
    last = {name: clock() for name, clock in CLOCKS.items()}
    while not closed.is_set():
        await asyncio.sleep(0.001)
        now = {name: clock() for name, clock in CLOCKS.items()}
        longest, last = {name: max(longest[name], now[name] - last[name]) for name in CLOCKS}, now
        if ended := next((run for run in runs if run.done()), None):
            sys.exit(f"An agent ended early: {ended.result()}")
    asyncio.get_running_loop().remove_reader(sys.stdin)
    print(json.dumps(longest))
    for run in runs:
        run.cancel()
    await asyncio.wait(runs)


def measure(count, args):
    """The longest stalls, and the threads and descriptors once all are asleep."""
    script = [scripted.call("work", step=n) for n in range(args.steps)]
    script += [scripted.call("run_command", command="true"), scripted.call("wait", seconds=86400)]
    with rig() as lab:
        lab.server.rule = lambda seen: script[len(seen.results)]
        lab.server.requests = requests = deque(maxlen=count * len(script))
        (lab.root / "plan.yaml").write_text("tasks: [Work.]")
        command = [sys.executable, __file__, "--host", "--agents", str(count)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with psutil.Popen(command, cwd=lab.root, env=lab.env, **pipes) as process:
            while len(requests) < requests.maxlen:
                assert process.poll() is None
                time.sleep(0.2)
            time.sleep(args.settle)
            statuses = [one.status for one in Agent.list(lab.root / "checkpoints")]
            assert statuses == ["sleeping"] * count, "not all are asleep: raise --settle"
            held = {"threads": process.num_threads(), "descriptors": process.num_fds()}
            held["child processes"] = len(process.children())
            return json.loads(process.communicate()[0]), held


def main(args):
    (_, alone), (stalls, together) = measure(1, args), measure(args.agents, args)
    for name, seconds in stalls.items():
        print(f"longest stall with {args.agents} agents, in {name}: {seconds:.3f} s")
    for name, one in alone.items():
        each = (together[name] - one) / (args.agents - 1)
        print(f"{name}: {one} with one asleep, {together[name]} with all: {each:.2f} for each more")


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--agents", type=int, default=200)
    parser.add_argument("--steps", type=int, default=5, help="tool calls of each agent")
    parser.add_argument("--settle", type=float, default=10, help="seconds asleep before counting")
    parser.add_argument("--host", action="store_true", help="be the process that runs the agents")
    args = parser.parse_args()
    if args.host:
        options = {"plan": "plan.yaml", "tools": [work], "yes": True}
        asyncio.run(host([Agent(id=f"a{n}", **options) for n in range(args.agents)]))
    else:
        main(args)
