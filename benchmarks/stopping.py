"""How fast Ctrl+C ends a model call, and what 200 MB of output costs beside 200 bytes.

python benchmarks/stopping.py
"""

import os
import signal
import statistics
import sys
import time

from rig import rig, scripted

TRIALS = 20


def interrupt_seconds():
    with rig() as lab:
        lab.server.rule = scripted.Stall()
        process = lab.start("--goal", "Wait")
        while not lab.server.requests:
            time.sleep(0.005)
        began = time.monotonic()
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
        return time.monotonic() - began


def cost_of_output(size):
    with rig() as lab:
        command = scripted.call("run_command", command=f"yes 'a line of output' | head -c {size}")
        lab.server.will(scripted.plan("Print"), command, scripted.done())
        process = lab.start("--id", "a", "--goal", "Print", "--yes", "--review", "0")
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, lab.printed
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        checkpoint = (lab.root / "checkpoints/a.json").stat().st_size
        return peak, checkpoint, len(lab.server.requests[-1].last)


if __name__ == "__main__":
    seconds = [interrupt_seconds() for _ in range(TRIALS)]
    print(f"Ctrl+C to exit: median {statistics.median(seconds):.3f} s, worst {max(seconds):.3f} s")
    (base, _, _), (peak, checkpoint, shown) = cost_of_output(200), cost_of_output(200_000_000)
    print(
        f"200 MB of output: peak memory {peak / 1e6:.0f} MB, {peak / base:.2f} times that with 200 "
        f"bytes; checkpoint {checkpoint / 1e3:.0f} kB; the model got {shown:,} characters"
    )
