"""--redo: reset tasks and their dependants."""

from argparse import Namespace
from dataclasses import asdict

from agent import Agent
from agent.cli.printing.changes import show_changes, show_resets
from agent.cli.printing.progress import print_notice
from agent.cli.printing.stale import show_stale
from agent.cli.printing.text import command


def main(args: Namespace) -> int:
    name, pattern = args.redo
    agent = Agent(
        resume=name, dir=args.dir, user=args.user, workspace=args.workspace, on_event=print_notice
    )
    done = agent.redo(pattern, dry_run=args.dry_run)
    out = show_changes(agent.id, asdict(done), args)
    show_resets(out, asdict(done), is_done=not args.dry_run)
    show_stale(out, agent.id or "", done.stale, args)
    if not (done.reset or done.dropped):
        out.say("No task that has begun matches, so none was reset.")
    elif args.dry_run:
        out.say("Nothing was changed.")
    else:
        out.say("Continue with: ", (command(args, "--resume", agent.id or ""), "bold"))
    return 0
