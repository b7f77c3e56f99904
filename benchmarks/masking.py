"""Input tokens of a 300-step task, against those of the first release, which masks nothing.

    python benchmarks/masking.py

Each step is one call of a tool. A token is four bytes of a request; summaries count too. The
repeated share is the part of a request that is the same as the start of the one before it.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

from rig import ROOT, parser_for, rig, scripted

RELEASE = "c7c7104"
STEPS = 300
WINDOW = 128_000
TOOL = '''
from agent import tool

@tool
def measure(step: int, size: int) -> str:
    """Take a reading."""
    return "".join(f"step {step} row {n}: 0.{n * step % 997}\\n" for n in range(size))[:size]
'''


def mixed(seed):
    """Mostly short, now and then long: the median is 1.5 kB."""
    draw = random.Random(seed).lognormvariate
    return [min(int(draw(7.3, 1)), 12_000) for _ in range(STEPS)]


SIZES = {"mixed": mixed(1)} | {f"{size} B": [size] * STEPS for size in (500, 2000, 8000)}


def requests_of(source, sizes):
    replies = [scripted.call("measure", step=n, size=size) for n, size in enumerate(sizes)]
    replies.append(scripted.done())
    summary = scripted.Say("The readings so far are as expected. " * 20)
    with rig() as lab:
        lab.server.rule = lambda seen: replies.pop(0) if seen.body.get("tools") else summary
        (lab.root / "readings.py").write_text(TOOL)
        (lab.root / "plan.yaml").write_text("goal: Measure\ntasks:\n  - Take the readings\n")
        flags = ["--plan", "plan.yaml", "--tools", "readings.py", "--yes"]
        flags += ["--max-steps", str(2 * STEPS), "--context-tokens", str(WINDOW)]
        env = lab.env | {"PYTHONPATH": str(source)}
        command = [sys.executable, source / "main.py", *flags]
        ended = subprocess.run(command, cwd=lab.root, env=env, capture_output=True, text=True)
        assert ended.returncode == 0 and not replies, ended.stderr[-2000:]
        return lab.server.requests


def as_prompt(seen):
    """In the order in which a provider caches it."""
    return json.dumps([seen.body.get("tools"), seen.items])


def tokens_and_repeats(requests):
    prompts = [as_prompt(seen) for seen in requests]
    repeated = [len(os.path.commonprefix(pair)) for pair in pairwise(prompts)]  # noqa: RUF071
    return sum(map(len, prompts)) // 4, sum(repeated) // 4


if __name__ == "__main__":
    parser_for(__doc__).parse_args()
    scripted.check_grammar = lambda schema: None  # the release has a pattern that it would refuse
    with tempfile.TemporaryDirectory() as release:
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", release], input=archive, check=True)
        for name, sizes in SIZES.items():
            before, repeated_before = tokens_and_repeats(requests_of(Path(release), sizes))
            now, repeated = tokens_and_repeats(requests_of(ROOT, sizes))
            print(
                f"{name:7} {now:10,} tokens against {before:10,}: {now / before:.2f}; "
                f"repeated {repeated / now:.1%} against {repeated_before / before:.1%}"
            )
