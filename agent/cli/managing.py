"""--fork, --delete and --prune."""

import os
import sys
from argparse import Namespace
from dataclasses import asdict

from agent.api.agent import Agent
from agent.cli.terminal import Terminal, confirm
from agent.cli.text import command, print_json
from agent.errors import UsageError
from agent.manage.forking import NOT_REWOUND
from agent.memory.names import user_name
from agent.state.words import some_of
from agent.store.catalog import of_user
from agent.store.layout import GENERATED_ID


def fork(args: Namespace) -> int:
    source, errors = Agent(resume=args.fork, dir=args.dir, user=args.user), Terminal(sys.stderr)
    name = source.fork(args.at, id=args.id, dry_run=args.dry_run)
    moment = f"before its task {args.at}" if args.at else "as it stands"
    errors.say(f"{'Forked' if name else 'This would fork'} {source.id} {moment}. {NOT_REWOUND}")
    if args.json:
        print_json({"id": name, "source": source.id, "at": args.at})
    elif name:
        print(name)
    if name:
        errors.say("Start it, adding any new --model or --instructions, with: ", end="")
        errors.say((command(args, "--resume", name), "bold"))
    return 0


def remove(action: str, args: Namespace) -> int:
    out = Terminal(sys.stderr if args.json else sys.stdout)
    agent = Agent(resume=args.delete, dir=args.dir, user=args.user) if action == "delete" else None
    listed = of_user(Agent.list(args.dir), args.user and user_name(args.user))
    goals = {one.id: f"{one.status}: {one.goal}" for one in listed}
    going = (
        [agent.delete(dry_run=True)] if agent else Agent.prune(args.dir, dry_run=True, only=goals)
    )
    if agent and args.yes and args.delete != agent.id and not GENERATED_ID.fullmatch(going[0].id):
        # Run twice, `--delete watch --yes` would go on to take `watch-prod`.
        raise UsageError(
            f"{args.delete!r} is only part of {agent.id!r}. With --yes, give all of it."
        )
    out.say("This would be deleted:" if going else "There is no completed agent to prune.")
    for one in going:
        out.say(f"  {one.id}  {one.bytes / 1e6:,.1f} MB  {' '.join(goals[one.id][:100].split())}")
        if one.kept:
            names = some_of((os.path.relpath(path) for path in one.kept), 10)
            out.say((f"    Kept, since Stayer did not make them: {names}", "yellow"))
    agreed = bool(going) and not args.dry_run and (args.yes or confirm("Delete it for good?"))
    if agreed:
        shown = [one.id for one in going]
        going = [agent.delete()] if agent else Agent.prune(args.dir, only=shown)
        out.say(
            f"Deleted {', '.join(one.id for one in going) or 'none'}. Workspaces are untouched."
        )
    elif going:
        out.say("Nothing was changed.")
    if args.json:
        print_json({"deleted": bool(agreed), "agents": list(map(asdict, going))})
    return 0
