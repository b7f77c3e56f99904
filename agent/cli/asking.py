"""Put a request to the person at the terminal."""

import asyncio
import os
import sys

from agent.cli.progress import Progress
from agent.cli.terminal import Terminal
from agent.state.events import Answered
from agent.state.model import Request


async def ask(terminal: Terminal, progress: Progress, request: Request) -> Answered | None:
    """None at the end of input."""
    progress.hide()
    try:
        terminal.say((request.question, "bold yellow"))
        always = f", [a]lways allow {request.scope}" if request.scope else ""
        while True:
            terminal.say(f"[y]es, [n]o (a reason may follow){always}: ", end="")
            if not (line := await _read_line()):
                return None
            word, _, reason = line.strip().partition(" ")
            word = word.lower().rstrip(",.:")
            if word in ("y", "yes", "n", "no") or (request.scope and word in ("a", "always")):
                return Answered(
                    **request.model_dump(include={"number", "question"}),
                    approved=word[0] != "n",
                    always=word[0] == "a",
                    reason=reason,
                )
    finally:
        progress.show()


async def _read_line() -> str:
    # Not input(): a stop, or an answer from another terminal, must be able to cancel the wait.
    loop, descriptor, readable = asyncio.get_running_loop(), sys.stdin.fileno(), asyncio.Event()
    loop.add_reader(descriptor, readable.set)
    try:
        await readable.wait()
        return os.read(descriptor, 4096).decode(errors="replace")
    except OSError:
        return ""
    finally:
        loop.remove_reader(descriptor)


def is_attended() -> bool:
    """Whether a person can answer. A job in the background would be suspended for reading."""
    try:
        return sys.stderr.isatty() and os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return os.isatty(0) and sys.stderr.isatty()
