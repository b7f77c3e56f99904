"""--untell: take back a --tell."""

from argparse import Namespace

from agent.cli.printing.steering import open_agent, show_result


def main(args: Namespace) -> int:
    name, text = args.untell
    agent = open_agent(name, args)
    show_result(agent, "untell", f"Withdrawn: {agent.untell(text)}", args)
    return 0
