"""--prune: delete the completed agents."""

from argparse import Namespace
from functools import partial

from agent import Agent
from agent.cli.printing.removal import confirm_and_delete, goals_by_id


def main(args: Namespace) -> int:
    goals = goals_by_id(args)
    planned = Agent.prune(args.dir, dry_run=True, only=goals)
    shown = [one.id for one in planned]  # not one that completes while the user is asked
    return confirm_and_delete(args, planned, goals, partial(Agent.prune, args.dir, only=shown))
