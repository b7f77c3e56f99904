"""--redo, and --resume with --dry-run."""

import sys
from argparse import Namespace
from dataclasses import asdict

from agent.api.agent import Agent
from agent.cli.progress import Progress
from agent.cli.stale import show_stale
from agent.cli.terminal import Terminal
from agent.cli.text import command, print_json
from agent.manage.amend import PlanChanges
from agent.state.words import counted, some_of

NAMED = 20


def redo(args: Namespace) -> int:
    name, pattern = args.redo
    notices = Progress(Terminal(sys.stderr), lambda: None, args)
    agent = Agent(
        resume=name, dir=args.dir, user=args.user, workspace=args.workspace, on_event=notices
    )
    done = agent.redo(pattern, dry_run=args.dry_run)
    out = _opening(agent, done, args)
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


def preview(args: Namespace) -> int:
    agent = Agent(resume=args.resume, dir=args.dir, user=args.user, workspace=args.workspace)
    found = agent.preview()
    out = _opening(agent, found, args)
    show_stale(out, agent.id or "", found.stale, args)
    if not (found.differences or found.stale):
        out.say("The plan is as it was, and no task is stale.")
    out.say("Nothing was changed.")
    return 0


def _opening(agent: Agent, amendment: PlanChanges, args: Namespace) -> Terminal:
    if args.json:
        print_json({"id": agent.id, "dry_run": args.dry_run, **asdict(amendment)})
    out = Terminal(sys.stderr if args.json else sys.stdout)
    for line in amendment.differences:
        out.say((line, "yellow"))
    return out
