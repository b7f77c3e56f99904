"""--undo: show what would be put back, ask, and say what was."""

import sys
from argparse import Namespace
from dataclasses import asdict
from typing import Any

from agent import Agent
from agent.cli.printing.changes import show_resets
from agent.cli.printing.progress import print_notice
from agent.cli.printing.terminal import Terminal, confirm
from agent.cli.printing.text import command, print_json
from agent.state.clean import printable
from agent.state.words import counted, some_of

LISTED = 30


def main(args: Namespace) -> int:
    agent = Agent(
        resume=args.undo,
        dir=args.dir,
        user=args.user,
        workspace=args.workspace,
        on_event=print_notice,
    )
    out, agreed = Terminal(sys.stderr if args.json else sys.stdout), args.yes and not args.dry_run
    if not agreed:
        undone = asdict(agent.undo(args.at, dry_run=True))
        _show(out, undone, is_done=False)
        is_cut_off = agent.show()["undoing"]
        agreed = (_has_work(undone) or is_cut_off) and not args.dry_run and confirm("Undo it?")
    if agreed:
        undone = asdict(agent.undo(args.at))
        _show(out, undone, is_done=True)
    if not _has_work(undone):
        out.say("There is nothing to undo.")
    elif agreed:
        where = ("--workspace", args.workspace) if args.workspace else ()
        out.say("Continue with: ", (command(args, "--resume", agent.id or "", *where), "bold"))
    else:
        out.say("Nothing was changed.")
    if args.json:
        print_json({"id": agent.id, "undone": bool(agreed) and _has_work(undone), **undone})
    return 0


def _has_work(undone: dict[str, Any]) -> bool:
    return any(undone[name] for name in ("restored", "removed", "reset", "dropped"))


def _show(out: Terminal, undone: dict[str, Any], *, is_done: bool) -> None:
    left = [f"{path} ({cause})" for path, cause in undone["left"].items()]
    for past, verb, paths in (
        ("Restored", "restore", undone["restored"]),
        ("Removed", "remove", undone["removed"]),
        ("Left alone", "leave alone", left),
    ):
        if paths:
            lead = past if is_done else f"This would {verb}"
            out.say((f"{lead} {counted(len(paths), 'path')}:", "bold"))
        for path in paths if paths is left else paths[:LISTED]:
            out.say(f"  {path if path.isprintable() else repr(path)}")
        if len(paths) > LISTED and paths is not left:
            out.say(f"  and {len(paths) - LISTED:,} more, which --json lists")
    if names := some_of(map(printable, undone["others"]), LISTED):
        out.say(f"These changed outside the agent's calls and commands, and stay: {names}")
    show_resets(out, undone, is_done=is_done)
    if undone["not_covered"]:
        out.say((f"The file history does not cover: {undone['not_covered']}.", "yellow"))
    if undone["warning"]:
        out.say((undone["warning"], "yellow"))
    if names := some_of(undone["unrecorded"], 10):
        out.say((f"No history was kept of these tasks, so their changes stay: {names}", "yellow"))
    if undone["saved_in"]:
        saved = "was overwritten or removed is" if is_done else "it overwrites or removes would be"
        out.say(f"What {saved} saved in {undone['saved_in']}")
