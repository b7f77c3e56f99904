"""--approve: say yes to a request."""

from argparse import Namespace

from agent.cli.printing.steering import open_agent, show_result, subject_of


def main(args: Namespace) -> int:
    agent = open_agent(args.approve, args)
    waiting = agent.show()["requests"]
    subject = subject_of(waiting, args.request, agent.approve(args.request))
    show_result(agent, "approve", f"Approved: {subject}", args)
    return 0
