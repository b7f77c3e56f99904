"""--follow: print a running agent's events as they happen."""

import sys
from argparse import Namespace

from agent import Agent
from agent.cli.printing.overview import show_heading, show_needs
from agent.cli.printing.progress import ProgressPrinter
from agent.cli.printing.terminal import Terminal
from agent.cli.process.streams import has_failed


def main(args: Namespace) -> int:
    agent = Agent(resume=args.follow, dir=args.dir, user=args.user)
    events, out = agent.follow(), Terminal(sys.stderr if args.json else sys.stdout)
    printer = ProgressPrinter(out, lambda: agent.progress, args, following=True)
    show_heading(out, before := agent.show())
    if before["reason"] is None and (progress := agent.progress):
        printer.continuing(progress)
        show_needs(out, before, args)
    for event in events:
        if args.json:
            print(event.model_dump_json(), flush=True)
        else:
            printer(event)
        if has_failed(sys.stdout):  # as in `--follow | head`
            return 0
    after = agent.show()
    out.say((f"It is not running: {after['status']}.", "bold"))
    show_needs(out, after, args)
    return 0
