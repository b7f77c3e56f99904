"""--worker: run every agent that can go on, and print a line for each run's end."""

import gc
import sys
from argparse import Namespace
from datetime import datetime

from agent import Agent, Outcome, Worker
from agent.cli.notify import notify_failure
from agent.cli.printing.terminal import STATUS_COLOURS, Part, Terminal
from agent.cli.printing.text import as_json, hanging, keywords_for
from agent.cli.process.exit import Exit
from agent.cli.process.signals import Signals
from agent.cli.process.streams import reserve_stdout
from agent.state.clean import one_line

_FIELDS = ("id", "status", "reason", "detail", "wake_at", "answer", "warnings")


def main(args: Namespace, signals: Signals, exit: Exit) -> int:
    gc.freeze()
    out, errors = reserve_stdout(), Terminal(sys.stderr)  # what a tool prints is no result

    def say(*parts: Part) -> None:
        errors.say((f"{datetime.now():%Y-%m-%d %H:%M:%S} ", "dim"), *parts)

    def notice(text: str) -> None:
        say(hanging(text))

    def show(outcome: Outcome) -> None:
        if args.json:
            print(as_json({name: getattr(outcome, name) for name in _FIELDS}), file=out, flush=True)
        text = outcome.answer if outcome.status == "completed" else outcome.detail
        say(
            f"{outcome.id}: ",
            (f"{outcome.status} ({outcome.reason})", STATUS_COLOURS.get(outcome.status, "red")),
            f". {one_line(text or '', 600)}".rstrip(),
        )
        for warning in outcome.warnings:
            say((f"{outcome.id}: Warning: {one_line(warning, 300)}", "yellow"))

    try:
        worker = Worker(**keywords_for(Worker, args), on_outcome=show, on_notice=notice)
        signals.forward_to(worker.interrupt)
        code = worker.run()
    except Exception as error:
        notify_failure(error, args)
        raise
    finally:
        exit.waits_for_tools = not Agent.has_abandoned_calls()
    if code > 128:
        errors.say("Stopped. The agents that were running are queued for the next worker.")
    return code
