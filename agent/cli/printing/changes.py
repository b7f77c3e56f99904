"""What --redo and `--resume --dry-run` print first."""

import sys
from argparse import Namespace
from typing import Any

from agent.cli.printing.terminal import Terminal
from agent.cli.printing.text import print_json


def show_changes(agent_id: str | None, changes: dict[str, Any], args: Namespace) -> Terminal:
    """Returns the terminal for the rest of the text."""
    if args.json:
        print_json({"id": agent_id, "dry_run": args.dry_run, **changes})
    out = Terminal(sys.stderr if args.json else sys.stdout)
    for line in changes["differences"]:
        out.say((line, "yellow"))
    return out
