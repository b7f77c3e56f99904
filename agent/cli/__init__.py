"""The command line. Nothing slow is imported until the signal handlers are in place."""

import gc
import os
import sys
from contextlib import suppress
from typing import NoReturn

from agent.cli.signals import Signals


def main() -> NoReturn:
    signals = Signals()
    gc.set_threshold(10_000)  # at the default, collecting slows the imports
    from agent.cli.dispatch import dispatch

    code = dispatch(sys.argv[1:], signals)
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:  # a closed pipe or terminal must not change the exit code
            with suppress(OSError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    if code > 128:
        os._exit(code)  # a tool that was cut off may have threads that would hold up the exit
    sys.exit(code)
