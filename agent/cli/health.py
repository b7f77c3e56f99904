"""--health: exit 1 if an agent is damaged, has crashed or has stalled."""

import sys
from argparse import Namespace
from dataclasses import asdict

from agent import Agent
from agent.cli.printing.terminal import Terminal
from agent.cli.printing.text import print_json


def main(args: Namespace) -> int:
    agents = Agent.health(args.dir, args.notify, on_notice=Terminal(sys.stderr).say)
    if args.user:
        own = {agent.id for agent in Agent.list(args.dir, user=args.user)}
        agents = [agent for agent in agents if agent.id in own]
    if args.json:
        print_json([asdict(agent) for agent in agents])
    else:
        out = Terminal(sys.stdout)
        for agent in agents:
            out.say(f"{agent.id}: ", ("fault", "red") if agent.faults else ("ok", "green"))
            for fault in agent.faults:
                out.say(f"  {fault}")
        if not agents:
            out.say(f"There is no agent in {Agent(dir=args.dir).dir}.")
    return int(any(agent.faults for agent in agents))
