"""--report: write the HTML report, and print its path."""

import sys
from argparse import Namespace

from agent.cli.printing.steering import open_agent
from agent.cli.printing.terminal import Terminal
from agent.cli.printing.text import print_json


def main(args: Namespace) -> int:
    agent = open_agent(args.report, args)
    path = agent.report()
    if args.json:
        print_json({"id": agent.id, "path": path})
    else:
        Terminal(sys.stdout).say(str(path))
    return 0
