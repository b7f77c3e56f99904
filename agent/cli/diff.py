"""--diff: what the agent, or one task, changed in the workspace."""

import sys
from argparse import Namespace

from agent import Agent
from agent.cli.printing.progress import print_notice
from agent.cli.printing.terminal import Terminal
from agent.cli.printing.text import print_json
from agent.state.clean import one_line, printable

_STYLES = {"d": "bold", "+": "green", "-": "red", "@": "cyan", "#": "yellow"}


def main(args: Namespace) -> int:
    agent = Agent(resume=args.diff, dir=args.dir, user=args.user, on_event=print_notice)
    changes, out = agent.diff(args.task, text=not args.json), Terminal(sys.stdout)
    if args.json:
        print_json(changes)
        return 0
    for change in changes:
        note = f"# {printable(one_line(change['note'], 500))}\n" if change["note"] else ""
        if out.console.is_terminal:
            lines = (note + change["diff"]).removesuffix("\n").split("\n")
            out.say(*((f"{line}\n", _STYLES.get(line[:1], "")) for line in lines), end="")
        else:  # with its carriage returns, so that `git apply` takes it
            sys.stdout.write(note + change["diff"])
    if not changes:
        whose = f"task {args.task}" if args.task else agent.id
        Terminal(sys.stderr).say(f"The file history has no change by {whose}.")
    return 0
