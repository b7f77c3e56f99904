"""What --parallel gains, and what a command costs in a large sweep, beside Snakemake.

    pip install -r benchmarks/peers/requirements.txt
    python benchmarks/campaign.py [parallel] [sweep]

Times are of the whole process, from its start to its exit, unless they say otherwise.
"""

import json
import os
import subprocess
import sys
import time

from rig import rig, scripted

TASKS, LATENCY, WIDE = 64, 1, 16
SMALL, LARGE, CORES = 1000, 10_000, os.cpu_count()
SNAKEFILE = f"""
rule all:
    input: expand("out/{{n}}", n=range({SMALL}))
rule one:
    output: "out/{{n}}"
    shell: "touch {{output}}"
"""


def finish(process):
    """Its peak memory in MB."""
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def model_tasks(parallel):
    """Seconds from the start of the process, and from its first request."""
    with rig() as lab:
        lab.server.rule = lambda _: time.sleep(LATENCY) or scripted.done()
        tasks = [{"description": f"Part {n}", "after": []} for n in range(TASKS)]
        (lab.root / "plan.json").write_text(json.dumps(tasks))
        began = time.monotonic()
        finish(lab.start("--plan", "plan.json", "--parallel", str(parallel)))
        assert len(lab.server.requests) == TASKS
        return time.monotonic() - began, time.monotonic() - lab.server.requests[0].at


def commands(count, start):
    """Seconds and MB."""
    with rig() as lab:
        (lab.root / "out").mkdir()
        began = time.monotonic()
        peak = finish(start(lab, count))
        seconds = time.monotonic() - began
        assert len(list((lab.root / "out").iterdir())) == count
        return seconds, peak


def with_stayer(lab, count):
    (lab.root / "items.json").write_text(json.dumps(list(range(count))))
    (lab.root / "plan.yaml").write_text("- {foreach: items.json, run: 'touch out/{item}'}")
    return lab.start("--plan", "plan.yaml", "--parallel", str(CORES))


def with_snakemake(lab, count):
    (lab.root / "Snakefile").write_text(SNAKEFILE)
    # The greedy scheduler is the faster of its two for many small jobs.
    flags = ["--cores", str(CORES), "--scheduler", "greedy", "--max-jobs-per-timespan", "9999/1s"]
    command = [sys.executable, "-m", "snakemake", *flags, "--quiet", "all"]
    return subprocess.Popen(command, cwd=lab.root, env=lab.env, stderr=subprocess.DEVNULL)


def parallel():
    alone, together = model_tasks(1), model_tasks(WIDE)
    for since, one, many in zip(("start", "first request"), alone, together, strict=True):
        print(f"from the {since}: {one:.1f} s at 1, {many:.2f} s at {WIDE}: {one / many:.1f} times")


def sweep():
    (small, _), (peer, _) = commands(SMALL, with_stayer), commands(SMALL, with_snakemake)
    print(f"{SMALL:,} commands: {small:.1f} s; Snakemake {peer:.1f} s: {small / peer:.2f} of that")
    large, peak = commands(LARGE, with_stayer)
    ratio = (large / LARGE) / (small / SMALL)
    print(f"{LARGE:,} commands: {large:.0f} s, {ratio:.2f} times as much each; peak {peak:.0f} MB")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("parallel", "sweep"):
        {"parallel": parallel, "sweep": sweep}[name]()
