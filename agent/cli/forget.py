"""--forget: remove a text, or everything, from a user's memory."""

import sys
from argparse import Namespace
from dataclasses import asdict

from agent import Memory
from agent.cli.printing.terminal import Terminal, confirm, print_warning
from agent.cli.printing.text import print_json
from agent.state.clean import one_line

SHOWN = 30


def main(args: Namespace) -> int:
    memory = Memory(args.dir, args.user, on_notice=print_warning)
    text = None if args.forget is True else args.forget
    out, user = Terminal(sys.stderr if args.json else sys.stdout), memory.user
    gone = memory.forget(text, dry_run=True)
    out.say(f"From the memory of {user}, this would go:" if gone else f"Nothing of {user}'s fits.")
    for one in gone[-SHOWN:]:
        day = f"{one.at:%Y-%m-%d}" if one.at else " " * 10
        out.say(f"  {day}  {one.source}: {one_line(one.text, 200)}")
    if len(gone) > SHOWN:
        out.say(f"  and {len(gone) - SHOWN:,} earlier ones")
    agreed = bool(gone) and not args.dry_run and (args.yes or confirm("Forget it for good?"))
    if agreed:
        gone = memory.forget(text)
    if gone:
        done = "Removed from the facts, history, summary, index and backups."
        out.say(done if agreed else "Nothing was changed.")
    out.say("Agents' own records are untouched: --delete ID removes an agent.")
    if args.json:
        print_json({"user": user, "forgotten": agreed, "items": list(map(asdict, gone))})
    return 0
