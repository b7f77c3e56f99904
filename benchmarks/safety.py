"""What the file history and the sandbox cost.

    python benchmarks/safety.py [NAME...] [--files N]

default   What the sandbox and the history add to a model's command, and to the first step, in
          repositories of --files files. Each command changes a file and makes one. The model
          replies at once, and then after 0.5 s.
guards    What it adds to a command to guard 50 files that the history cannot restore.
hide      From one command to the next with --hide against without, in repositories of --files
          files: for a folder, for a name at any depth, and for 100 files in as many folders.
snapshot  A snapshot of 20,000 unchanged files in a running agent, against `git status`.
append    Bytes stored after a task appends 1 kB to a 30 MB file of random bytes.
large     From the start to the first request, in workspaces that are past the budgets.
sandbox   A sweep of 1,000 `touch` commands, with the sandbox against without.
steps     CPU for 300 steps with the history against without, for three kinds of step.
"""

import json
import os
import random
import re
import shutil
import subprocess
import sysconfig
import tempfile
import time
from itertools import count, pairwise
from pathlib import Path
from statistics import median

from rig import finish, parser_for, rig, run_measures, scripted

from agent.common.fs import Disk
from agent.common.redaction import Redactor
from agent.state.options import Options
from agent.store.layout import AgentPaths
from agent.workspace.authors import Authors
from agent.workspace.compare import Comparer
from agent.workspace.history import History

RUN = ("--id", "a", "--plan", "plan.json", "--yes")


def fill(root, files, size):
    """In folders of 100, two levels deep."""
    for n in range(files):
        folder = root / f"{n // 10_000}/{n // 100 % 100}"
        if n % 100 == 0:
            folder.mkdir(parents=True)
        (folder / f"{n}.dat").write_bytes(random.randbytes(size))


def timed(work):
    began = time.monotonic()
    work()
    return time.monotonic() - began


def git(lab, *words):
    who = ("-c", "user.name=b", "-c", "user.email=b@example.invalid", "-c", "gc.auto=0")
    subprocess.run(["git", *who, *words], cwd=lab.root, check=True, capture_output=True)


def repository(lab, files, size):
    fill(lab.root, files, size)
    time.sleep(1)  # git and the history read a file again if it is as new as their record of it
    for words in ("init", "add .", "commit -m All", "status"):
        git(lab, *words.split())


def waits(lab, thought, *flags):
    """Return the seconds until the first request, and the median from one request to the next."""
    shutil.rmtree(lab.root / "checkpoints", ignore_errors=True)
    requests = lab.server.requests
    requests.clear()

    def reply(_):
        time.sleep(thought)
        command = f"echo {len(requests)} > 0/1/100.dat; mktemp 0/2/XXXXXX"
        step = scripted.call("run_command", command=command)
        return step if len(requests) <= 15 else scripted.done()

    lab.server.rule, began = reply, time.monotonic()
    finish(lab.start(*RUN, *flags))
    return requests[0].at - began, median(b.at - a.at for a, b in pairwise(requests))


def default(args):
    for files in args.files:
        with rig() as lab, tempfile.TemporaryDirectory() as home:
            lab.env["HOME"] = lab.env["XDG_CONFIG_HOME"] = home
            (lab.root / "plan.json").write_text('["Work"]')
            repository(lab, files, 2000)
            for thought in (0, 0.5):
                runs = [
                    (*waits(lab, thought), *waits(lab, thought, "--no-sandbox", "--no-history"))
                    for _ in range(3)
                ]
                first, command, bare_first, bare_command = map(median, zip(*runs, strict=True))
                print(
                    f"{files:,} files, replies in {thought} s: "
                    f"{(command - bare_command) * 1e3:.0f} ms more for a command, "
                    f"and {first - bare_first:.2f} s more to the first step"
                )
            assert "no network; writes to" in lab.printed, "This needs bubblewrap."


def guards(_):
    with rig() as lab, tempfile.TemporaryDirectory() as home:
        lab.env["HOME"] = lab.env["XDG_CONFIG_HOME"] = home
        (lab.root / "plan.json").write_text('["Work"]')
        repository(lab, 10_000, 2000)
        for n in range(50):
            (lab.root / f"{n}.h5").write_bytes(bytes(20_000))
        flags = ("--history-file-mb", "0.01")
        more = [waits(lab, 0, *flags)[1] - waits(lab, 0, *flags, "--sandbox")[1] for _ in range(5)]
        print(f"{median(more) * 1e3:.0f} ms more for a command")


def hide(args):
    for files in args.files:
        with rig() as lab, tempfile.TemporaryDirectory() as home:
            lab.env["HOME"] = lab.env["XDG_CONFIG_HOME"] = home
            (lab.root / "plan.json").write_text('["Work"]')
            repository(lab, files, 200)
            (lab.root / "private").mkdir()
            for name in ("private/all.csv", *(f"0/{n}/own.key" for n in range(100))):
                (lab.root / name).write_text("hidden")
            cases = [(), *(("--hide", one) for one in ("./private", "*.csv", "*.key"))]
            runs = [[waits(lab, 0, "--no-history", *flags) for flags in cases] for _ in range(3)]
            (first, command), *others = (
                list(map(median, zip(*case, strict=True))) for case in zip(*runs, strict=True)
            )
            print(f"{files:,} files: {command * 1e3:.0f} ms, and {first:.2f} s to the first step")
            for flags, (start, step) in zip(cases[1:], others, strict=True):
                print(f"  {flags[1]}: {step / command:.1f} times, and {start / first:.1f} times")
            assert "Hidden" in lab.printed and "too, since" not in lab.printed


def snapshot(_):
    with rig() as lab:
        repository(lab, 20_000, 200)
        home = AgentPaths(lab.root / "checkpoints", "a")
        history = History(home, None)
        comparer = Comparer(history, Options(workspace=str(lab.root)), home, Redactor())

        def take():
            history.save(comparer.workspace(Authors()), Disk(), lambda: None)

        first = timed(take)
        pairs = [(timed(take), timed(lambda: git(lab, "status"))) for _ in range(15)]
        assert len(history.packs) == 1 and len(history.places) == 20_000
        ours, gits = map(median, zip(*pairs, strict=True))
        print(f"{ours:.3f} s against {gits:.3f} s: {ours / gits:.1f} times; first, {first:.1f} s")


def append(_):
    with rig() as lab:
        (lab.root / "data").write_bytes(random.randbytes(30_000_000))
        (lab.root / "plan.json").write_text('["Append"]')
        command = "head -c 1000 /dev/urandom >> data"
        lab.server.will(scripted.call("run_command", command=command), scripted.done())
        finish(lab.start(*RUN))
        first, *later = (p.stat().st_size for p in sorted(lab.root.glob("checkpoints/a/history/*")))
        print(f"{first:,} bytes at first, and {sum(later):,} more after the append")


def like_a_home(root):
    """This Python's library three times over, with caches and large files."""
    for name in ("project", "papers/code", ".cache/tools"):
        shutil.copytree(sysconfig.get_path("stdlib"), root / name, symlinks=True)
    fill(root / ".cache/many", 100_000, 100)
    for n in range(20):
        (root / f"papers/{n}.h5").write_bytes(random.randbytes(30_000_000))


def sparse(root):
    with (root / "huge.h5").open("wb") as file:
        file.truncate(50_000_000_000)


def peak_of(process):
    """In MB, on Linux. The peak that wait4 gives would count this process's memory too."""
    status, peak = Path(f"/proc/{process.pid}/status"), 0
    while process.poll() is None:
        peak = max([peak, *map(int, re.findall(r"VmHWM:\s+(\d+)", status.read_text()))])
        time.sleep(0.02)
    assert process.returncode == 0
    return peak / 1e3


def large(_):
    for name, make in {
        "like a home folder": like_a_home,
        "1,000,000 files": lambda root: fill(root, 1_000_000, 0),
        "a 50 GB sparse file": sparse,
    }.items():
        with rig() as lab:
            make(lab.root)
            os.sync()
            (lab.root / "plan.json").write_text('["Look"]')
            lab.server.will(scripted.call("run_command", command="touch new"), scripted.done())
            began = time.monotonic()
            peak = peak_of(lab.start(*RUN))
            [said] = (line for line in lab.printed.splitlines() if "does not cover" in line)
            print(f"{name}: {lab.server.requests[0].at - began:.1f} s, {peak:.0f} MB\n  {said}")


def sweep(*flags):
    with rig() as lab:
        (lab.root / "out").mkdir()
        tasks = [{"foreach": list(range(1000)), "run": "touch out/{item}"}]
        (lab.root / "plan.json").write_text(json.dumps(tasks))
        seconds = timed(lambda: finish(lab.start(*RUN, "--parallel", "2", *flags)))
        assert len(list(lab.root.glob("out/*"))) == 1000
        return seconds


def sandbox(_):
    pairs = [(sweep("--sandbox"), sweep("--no-sandbox")) for _ in range(3)]
    confined, free = map(median, zip(*pairs, strict=True))
    print(f"{confined:.1f} s against {free:.1f} s: {confined / free:.2f} times")


def cpu_of(step, *flags):
    with rig() as lab:
        numbers = count()
        lab.server.rule = lambda _: step(n) if (n := next(numbers)) < 300 else scripted.done()
        (lab.root / "plan.json").write_text('["Work"]')
        (lab.root / "tools.py").write_text("import agent\n@agent.tool\ndef echo(n: int): return n")
        flags += ("--tools", "tools.py", "--context-tokens", "1000000")
        return finish(lab.start(*RUN, *flags)).cpu


def steps(_):
    for name, step in {
        "a Python tool": lambda n: scripted.call("echo", n=n),
        "a command": lambda n: scripted.call("run_command", command=f"echo {n} > out"),
        "write_file": lambda n: scripted.call("write_file", path=f"{n % 10}", content=f"{n}"),
    }.items():
        pairs = [(cpu_of(step), cpu_of(step, "--no-history")) for _ in range(3)]
        on, off = map(median, zip(*pairs, strict=True))
        print(f"{name}: {on:.1f} s against {off:.1f} s: {on / off:.2f} times")


if __name__ == "__main__":
    measures = (default, guards, hide, snapshot, append, large, sandbox, steps)
    parser = parser_for(__doc__)
    parser.add_argument("--files", type=int, nargs="+", default=[10_000, 100_000])
    run_measures(parser, {one.__name__: one for one in measures})
