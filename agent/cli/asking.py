"""Put a request to the person at the terminal."""

import asyncio
import os
import sys
import termios
from argparse import Namespace
from contextlib import suppress
from typing import Any

from agent.cli.progress import Progress
from agent.cli.terminal import Terminal
from agent.cli.text import command
from agent.runtime.cut_off import as_one_question
from agent.state.events import Answered
from agent.state.model import Request


async def ask(terminal: Terminal, progress: Progress, request: Request) -> Answered | None:
    """None at the end of input."""
    with progress.held():
        return await _answer(terminal, request)


async def _answer(terminal: Terminal, request: Request) -> Answered | None:
    try:
        terminal.say((request.question, "bold yellow"))
        shown = request.model_dump(include={"number", "question"})
        while request.kind == "question":
            terminal.say("Your answer: ", end="")
            if not (line := await _read_line()):
                return None
            if line.strip():
                return Answered(**shown, approved=True, reason=line.strip())
        always = f", [a]lways allow {request.scope}" if request.scope else ""
        while True:
            terminal.say(f"[y]es, [n]o (a reason may follow){always}: ", end="")
            if not (line := await _read_line()):
                return None
            word, _, reason = line.strip().partition(" ")
            word = word.lower().rstrip(",.:")
            means_always = request.scope and word in ("a", "always") and not reason
            if word in ("y", "yes", "n", "no") or means_always:
                return Answered(
                    **shown,
                    approved=word[0] != "n",
                    always=word[0] == "a",
                    reason=reason,
                )
    except asyncio.CancelledError:
        with suppress(termios.error):  # what was half typed must not answer the next request
            termios.tcflush(sys.stdin, termios.TCIFLUSH)
        terminal.say()
        raise


def show_requests(
    terminal: Terminal, agent_id: str, requests: list[dict[str, Any]], args: Namespace
) -> None:
    """Each with the commands that answer it later."""
    if joint := as_one_question(requests):
        hint = "Add --request N to rule on one alone; --show --json has their numbers."
        requests = [requests[0] | {"question": f"{joint}\n{hint}"}]
    for request in requests:
        which = ("--request", str(request["number"])) if len(requests) > 1 else ()
        terminal.say(request["question"])
        if request["kind"] == "question":
            answer = command(args, "--tell", agent_id, "your answer", *which)
            terminal.say("  Answer: ", (answer, "bold"))
        else:
            terminal.say("  Yes: ", (command(args, "--approve", agent_id, *which), "bold"))
            terminal.say("  No:  ", (command(args, "--deny", agent_id, *which), "bold"))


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
