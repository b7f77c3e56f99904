"""How soon a change is in an S3 mirror, and what mirroring costs a run. It needs `weed`.

python benchmarks/mirror.py
"""

import json
import os
import time
from contextlib import closing
from statistics import median

from rig import rig

from agent import Agent

from services import S3  # isort: skip

MIRROR, CHANGES, COMMANDS = "s3://lab", 40, 1000


def start(lab, name, tasks, *flags):
    (lab.root / "plan.json").write_text(json.dumps(tasks))
    return lab.start("--id", name, "--plan", "plan.json", *flags)


def lags(lab):
    """From the end of each command until another machine lists its task as done."""
    tasks = [{"id": f"t{n}", "run": f"sleep 0.7; touch {n}"} for n in range(CHANGES)]
    process, seen = start(lab, "lag", tasks, "--mirror", MIRROR), []
    while len(seen) < CHANGES:
        time.sleep(0.05)
        done = sum(one.tasks_done for one in Agent.list(lab.root / "nowhere", MIRROR))
        seen += [time.time()] * (done - len(seen))
    assert process.wait() == 0
    return [at - (lab.root / str(n)).stat().st_mtime for n, at in enumerate(seen)]


def sweep_seconds(lab, name, *flags):
    began = time.monotonic()
    assert start(lab, name, [{"foreach": list(range(COMMANDS)), "run": "true"}], *flags).wait() == 0
    return time.monotonic() - began


if __name__ == "__main__":
    with rig() as lab, closing(S3(lab.root)) as s3:
        os.environ |= s3.variables
        lab.env |= s3.variables
        s3.boot()
        taken = lags(lab)
        print(f"a change is there after: median {median(taken):.1f} s, worst {max(taken):.1f} s")
        plain, mirrored = sweep_seconds(lab, "a"), sweep_seconds(lab, "b", "--mirror", MIRROR)
        print(f"{COMMANDS:,} commands: {mirrored:.1f} s, {mirrored / plain:.2f} of that without")
