"""What --redo, --undo and `--resume --dry-run` print of the plan's changes."""

import sys
from argparse import Namespace
from typing import Any

from agent.cli.printing.terminal import Terminal
from agent.cli.printing.text import print_json
from agent.state.words import counted, some_of

NAMED = 20


def show_changes(agent_id: str | None, changes: dict[str, Any], args: Namespace) -> Terminal:
    """Returns the terminal for the rest of the text."""
    if args.json:
        print_json({"id": agent_id, "dry_run": args.dry_run, **changes})
    out = Terminal(sys.stderr if args.json else sys.stdout)
    for line in changes["differences"]:
        out.say((line, "yellow"))
    return out


def show_resets(out: Terminal, changes: dict[str, Any], *, is_done: bool) -> None:
    for past, verb, noun, names in (
        ("Reset", "reset", "task", changes["reset"]),
        ("Removed", "remove", "task", changes["dropped"]),
        ("Withdrew", "withdraw", "finding", changes["withdrawn"]),
    ):
        if names:
            lead = past if is_done else f"This would {verb}"
            out.say((f"{lead} {counted(len(names), noun)}: ", "bold"), some_of(names, NAMED))
