"""The command line: a module for each group of actions, on the public API alone.

Nothing slow is imported until the signal handlers are in place.
"""

import gc
import sys
from typing import NoReturn

from agent.cli.actions import overview
from agent.cli.process import Exit, Signals, Streams


def main() -> NoReturn:
    signals = Signals()
    gc.set_threshold(10_000)  # at the default, collecting slows the imports
    exit = Exit(signals, Streams(lambda: signals.stopped_at))
    if sys.argv[1:] in (["--help"], ["-h"]):
        print(overview())
        exit.with_code(0)
    from agent.cli.dispatch import dispatch

    exit.with_code(dispatch(sys.argv[1:], signals, exit))
