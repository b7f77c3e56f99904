"""--delete: delete one agent's records."""

from argparse import Namespace

from agent import Agent
from agent.cli.printing.progress import print_notice
from agent.cli.printing.removal import confirm_and_delete, goals_by_id
from agent.errors import UsageError
from agent.state.ids import GENERATED_ID


def main(args: Namespace) -> int:
    agent = Agent(resume=args.delete, dir=args.dir, user=args.user, on_event=print_notice)
    goals, planned = goals_by_id(args), agent.delete(dry_run=True)
    if args.yes and args.delete != planned.id and not GENERATED_ID.fullmatch(planned.id):
        # Run twice, `--delete watch --yes` would go on to take `watch-prod`.
        raise UsageError(
            f"{args.delete!r} is only part of {planned.id!r}. With --yes, give all of it."
        )
    return confirm_and_delete(
        args, [planned], goals, lambda discard: [agent.delete(discard=discard)]
    )
