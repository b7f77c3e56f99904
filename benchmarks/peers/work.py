"""The one tool of the workload: a line in a file, and 2 kB of result that compresses poorly."""

import random
from pathlib import Path


def work(step: int) -> str:
    """Do one step."""
    with Path("effects").open("a") as effects:
        effects.write(f"{step}\n")
    return f"step {step} ok {random.Random(step).randbytes(1000).hex()}"
