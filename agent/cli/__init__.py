"""The command line has a module for each group of actions, and uses only the public API.

Nothing slow is imported until the signal handlers are in place.
"""

import gc
import sys
from typing import NoReturn

from agent.cli.actions import overview
from agent.cli.process import Process


def main() -> NoReturn:
    process = Process()
    gc.set_threshold(10_000)  # at the default, collecting slows the imports
    if sys.argv[1:] in (["--help"], ["-h"]):
        print(overview())
        process.exit(0)
    from agent.cli.dispatch import dispatch

    process.exit(dispatch(sys.argv[1:], process))
