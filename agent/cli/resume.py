"""--resume with --dry-run: show what has changed. Without --dry-run it is a run; see `run`."""

from argparse import Namespace
from dataclasses import asdict

from agent import Agent
from agent.cli.printing.changes import show_changes
from agent.cli.printing.stale import show_stale


def main(args: Namespace) -> int:
    agent = Agent(resume=args.resume, dir=args.dir, user=args.user, workspace=args.workspace)
    found = agent.preview()
    out = show_changes(agent.id, asdict(found), args)
    show_stale(out, agent.id or "", found.stale, args)
    if not (found.differences or found.stale):
        out.say("The plan is as it was, and no task is stale.")
    out.say("Nothing was changed.")
    return 0
