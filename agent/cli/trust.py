"""--trust, and the question at a terminal that stands in for it."""

import sys

from agent.cli.printing.prompt import is_interactive
from agent.errors import UntrustedError
from agent.state.clean import printable


def gains_trust(error: UntrustedError, *, has_flag: bool) -> bool:
    if not (has_flag or (is_interactive() and _is_confirmed(error.lines))):
        return False
    if not error.trust():
        print("Warning: the config folder is not writable, so this holds once.", file=sys.stderr)
    return True


def _is_confirmed(lines: str) -> bool:
    question = "Trust these lines, now and in later runs? [y/N] "
    print(f"{printable(lines)}\n{question}", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
