"""Ask the user at the terminal to answer a request."""

import asyncio
import os
import sys
import termios
from contextlib import suppress
from typing import Any

from agent import Answer
from agent.cli.printing.progress import ProgressPrinter
from agent.cli.printing.requests import SANDBOX_HINT
from agent.cli.printing.terminal import Terminal


async def ask(progress: ProgressPrinter, request: dict[str, Any]) -> Answer | None:
    """Pause the progress display and ask for an answer. Return None at the end of input."""
    terminal = Terminal(sys.stderr)  # the display's own holds back what it is given
    with progress.paused():
        if request["sandbox_would_do"] and not progress.has_named_the_sandbox:
            progress.has_named_the_sandbox = True
            terminal.say((SANDBOX_HINT, "dim"))
        return await answer_on(terminal, request)


async def answer_on(terminal: Terminal, request: dict[str, Any]) -> Answer | None:
    try:
        terminal.say((request["question"], "bold yellow"))
        scope = request["scope"]
        while request["kind"] == "question":
            terminal.say("Your answer: ", end="")
            if not (line := await _read_line()):
                return None
            if line.strip():
                return Answer(approved=True, reason=line.strip())
        always = f", [a]lways allow {scope}" if scope else ""
        while True:
            terminal.say(f"[y]es, [n]o (a reason may follow){always}: ", end="")
            if not (line := await _read_line()):
                return None
            word, _, reason = line.strip().partition(" ")
            word = word.lower().rstrip(",.:")
            means_always = scope and word in ("a", "always") and not reason
            if word in ("y", "yes", "n", "no") or means_always:
                return Answer(approved=word[0] != "n", reason=reason, always=word[0] == "a")
    except asyncio.CancelledError:
        with suppress(termios.error):  # what was half typed must not answer the next request
            termios.tcflush(sys.stdin, termios.TCIFLUSH)
        terminal.say()
        raise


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


def is_interactive() -> bool:
    """Say whether a person can answer. A background job would be suspended for reading."""
    try:
        return sys.stderr.isatty() and os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return os.isatty(0) and sys.stderr.isatty()
