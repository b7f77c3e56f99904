"""--queue: store an agent for a worker, and print its id."""

import sys
from argparse import Namespace
from functools import partial
from typing import Any

from agent import Agent, Pause
from agent.cli.notify import notify_failure
from agent.cli.printing.progress import ProgressPrinter
from agent.cli.printing.prompt import ask, is_interactive
from agent.cli.printing.terminal import Terminal
from agent.cli.printing.text import command, keywords_for, print_json
from agent.cli.process.exit import Exit
from agent.cli.process.signals import Signals
from agent.cli.process.streams import reserve_stdout

_FIELDS = ("id", "status", "reason", "detail")


def main(args: Namespace, signals: Signals, exit: Exit) -> int:
    out, errors = reserve_stdout(), Terminal(sys.stderr)  # what a tools file prints is no result
    progress = ProgressPrinter(errors, lambda: agent.progress, args)
    on_request = partial(ask, errors, progress) if is_interactive() else None
    try:
        agent: Agent = Agent(
            **keywords_for(Agent, args), on_event=progress, on_request=on_request, ask_ahead=True
        )
    except Exception as error:
        notify_failure(error, args)
        raise
    signals.forward_to(agent.interrupt)
    trouble = None
    try:
        agent.submit(asked_at=signals.began_at)
    except Pause as pause:
        if pause.reason == "stopped" and signals.first:
            errors.say(str(pause))
            return 128 + signals.first
        if pause.reason != "temporal":
            raise
        trouble = pause  # it is stored all the same, so its id is needed
    shown = agent.show()
    if args.json:
        print_json({name: shown[name] for name in _FIELDS}, file=out)
    else:
        print(agent.id, file=out, flush=True)
    if trouble:
        raise trouble
    if args.notify:
        errors.say("The URL of --notify is a secret, and was not stored. Give it to the worker.")
    if shown["reason"] == "queued":
        errors.say(
            "Queued. A worker runs it: ", (command(args, "--worker", *_where(shown)), "bold")
        )
    else:
        errors.say(f"It is {shown['status']}.")
    return 0


def _where(agent: dict[str, Any]) -> list[str]:
    if not (address := agent["temporal"]):
        return []
    return ["--temporal", address, *(["--mirror", agent["mirror"]] if agent["mirror"] else [])]
