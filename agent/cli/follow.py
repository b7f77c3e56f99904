"""--follow: print a running agent's events as they happen, and what its commands print."""

import sys
import threading
from argparse import Namespace

from agent.cli.printing.command_output import OutputPrinter, polling
from agent.cli.printing.overview import show_heading, show_needs, show_notifications
from agent.cli.printing.progress import ProgressPrinter
from agent.cli.printing.steering import open_agent
from agent.cli.printing.terminal import Terminal
from agent.cli.process.streams import has_failed

POLL_SECONDS = 1


def main(args: Namespace) -> int:
    agent = open_agent(args.follow, args)
    events, out = agent.follow(), Terminal(sys.stderr if args.json else sys.stdout)
    printer = ProgressPrinter(out, lambda: agent.progress, args, following=True)
    show_heading(out, before := agent.show())
    show_notifications(out, before)
    if before["reason"] is None and (progress := agent.progress):
        printer.continuing(progress)
        show_needs(out, before, args)
    output, printing = OutputPrinter(out, before["command_output"]), threading.Lock()

    def show_output() -> None:
        with printing:
            output.show(agent.command_output() if agent.progress else [])

    with polling(show_output, POLL_SECONDS):
        for event in events:
            with printing:
                print(event.model_dump_json(), flush=True) if args.json else printer(event)
                output.interrupted()
            if has_failed(sys.stdout):  # as in `--follow | head`
                return 0
    after = agent.show()
    out.say((f"It is not running: {after['status']}.", "bold"))
    show_needs(out, after, args)
    return 0
