"""--fork: make a new agent from another."""

import sys
from argparse import Namespace

from agent import Agent
from agent.cli.printing.terminal import Terminal
from agent.cli.printing.text import command, print_json

NOT_REWOUND = "The workspace is not rewound: its files are as the original agent left them."


def main(args: Namespace) -> int:
    source, errors = Agent(resume=args.fork, dir=args.dir, user=args.user), Terminal(sys.stderr)
    name = source.fork(args.at, id=args.id, dry_run=args.dry_run)
    moment = f"before its task {args.at}" if args.at else "as it stands"
    errors.say(f"{'Forked' if name else 'This would fork'} {source.id} {moment}. {NOT_REWOUND}")
    if args.json:
        print_json({"id": name, "source": source.id, "at": args.at})
    elif name:
        print(name)
    if name:
        errors.say("Start it, adding any new --model or --instructions, with: ", end="")
        errors.say((command(args, "--resume", name), "bold"))
    return 0
