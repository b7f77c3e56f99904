"""--redo: reset tasks and their dependants."""

from argparse import Namespace
from dataclasses import asdict

from agent import Agent
from agent.cli.printing.changes import show_changes
from agent.cli.printing.progress import print_notice
from agent.cli.printing.stale import show_stale
from agent.cli.printing.text import command
from agent.state.words import counted, some_of

NAMED = 20


def main(args: Namespace) -> int:
    name, pattern = args.redo
    agent = Agent(
        resume=name, dir=args.dir, user=args.user, workspace=args.workspace, on_event=print_notice
    )
    done = agent.redo(pattern, dry_run=args.dry_run)
    out = show_changes(agent.id, asdict(done), args)
    for past, verb, noun, names in (
        ("Reset", "reset", "task", done.reset),
        ("Removed", "remove", "task", done.dropped),
        ("Withdrew", "withdraw", "finding", done.withdrawn),
    ):
        if names:
            lead = f"This would {verb}" if args.dry_run else past
            out.say((f"{lead} {counted(len(names), noun)}: ", "bold"), some_of(names, NAMED))
    show_stale(out, agent.id or "", done.stale, args)
    if not (done.reset or done.dropped):
        out.say("No task that has begun matches, so none was reset.")
    elif args.dry_run:
        out.say("Nothing was changed.")
    else:
        out.say("Continue with: ", (command(args, "--resume", agent.id or ""), "bold"))
    return 0
