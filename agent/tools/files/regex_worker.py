"""Matches a regular expression in a process of its own, since a thread in `re` cannot be stopped.

It is run as a script, and imports only the standard library. It reads the pattern and then blocks
of lines, and answers each. A timer ends it when one takes too long, even if the runner has died.
"""

import marshal
import re
import signal
import sys
from typing import Any

CPU_SECONDS = 2  # for a block, and as much again for each ten million characters


def main() -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    try:
        pattern = re.compile(_receive(), re.IGNORECASE)
    except (re.error, OverflowError, RecursionError) as error:
        return _send(str(error))
    _send("")
    while True:
        lines = enumerate(_receive().split("\n"))
        hits = ((index, line, found) for index, line in lines if (found := pattern.search(line)))
        _send([(index, *found.span(), _count(pattern, line)) for index, line, found in hits])


def _count(pattern: re.Pattern[str], line: str) -> int:
    return sum(1 for found in pattern.finditer(line) if found.end() > found.start())


def _receive() -> str:
    text: str = marshal.load(sys.stdin.buffer)  # EOFError ends the process
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS * (1 + len(text) / 1e7))
    return text


def _send(answer: Any) -> None:
    sys.stdout.buffer.write(marshal.dumps(marshal.dumps(answer)))  # as bytes, it is read at once
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
