"""For --delete and --prune: show what would be deleted, ask, and say what was."""

import os
import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from agent import Agent
from agent.cli.printing.terminal import Terminal, confirm
from agent.cli.printing.text import print_json
from agent.state.clean import printable
from agent.state.words import some_of


def confirm_and_delete(
    args: Namespace, planned: list[Any], goals: dict[str, str], delete: Callable[..., list[Any]]
) -> int:
    """`planned` is the result of a dry run of `delete`, which takes `discard`."""
    out, removed = Terminal(sys.stderr if args.json else sys.stdout), planned
    out.say("This would be deleted:" if planned else "There is no completed agent to prune.")
    for one in planned:
        out.say(f"  {one.id}  {one.bytes / 1e6:,.1f} MB  {' '.join(goals[one.id][:100].split())}")
        if one.kept:
            names = some_of((os.path.relpath(path) for path in one.kept), 10)
            out.say((f"    Kept, since Stayer did not make them: {names}", "yellow"))
        if one.set_aside:
            fate = "They are kept, since nobody is asked" if args.yes else "They go too"
            out.say(
                (f"    --undo set these aside, and each may be the only copy. {fate}:", "yellow")
            )
        for path in one.set_aside:
            out.say(f"      {printable(os.path.relpath(path))}")
    agreed = bool(planned) and not args.dry_run and (args.yes or confirm("Delete it for good?"))
    if agreed:
        shown = [path for one in planned for path in one.set_aside]
        removed = delete(discard=() if args.yes else shown)
        names = ", ".join(one.id for one in removed) or "none"
        out.say(f"Deleted {names}. Workspaces are untouched.")
        for one in removed:
            if one.set_aside:
                folder = os.path.commonpath([path.parent for path in one.set_aside])
                out.say(f"What --undo set aside is kept in {printable(os.path.relpath(folder))}")
    elif planned:
        out.say("Nothing was changed.")
    if args.json:
        print_json({"deleted": agreed, "agents": list(map(asdict, removed))})
    return 0


def goals_by_id(args: Namespace) -> dict[str, str]:
    return {one.id: f"{one.status}: {one.goal}" for one in Agent.list(args.dir, user=args.user)}
