"""--fork: make a new agent from another."""

import sys
from argparse import Namespace

from agent import Agent
from agent.cli.printing.progress import print_notice
from agent.cli.printing.terminal import Terminal
from agent.cli.printing.text import command, print_json

NOT_REWOUND = "The workspace is not rewound: its files are as the original agent left them."


def main(args: Namespace) -> int:
    source = Agent(resume=args.fork, dir=args.dir, user=args.user, on_event=print_notice)
    files = {"workspace": args.workspace, "with_files": args.with_files}
    name = source.fork(args.at, id=args.id, dry_run=args.dry_run, **files)
    errors = Terminal(sys.stderr)
    where = f"It works in {args.workspace}" if args.workspace else NOT_REWOUND
    if args.workspace:
        where += ", with the files of that moment." if args.with_files else ", as that folder is."
    moment = f"before its task {args.at}" if args.at else "as it stands"
    errors.say(f"{'Forked' if name else 'This would fork'} {source.id} {moment}. {where}")
    if args.json:
        print_json({"id": name, "source": source.id, "at": args.at})
    elif name:
        print(name)
    if name:
        errors.say("Start it, adding any new --model or --instructions, with: ", end="")
        errors.say((command(args, "--resume", name), "bold"))
    return 0
