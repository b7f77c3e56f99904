"""--deny: say no to a request."""

from argparse import Namespace

from agent.cli.printing.steering import open_agent, show_result, subject_of


def main(args: Namespace) -> int:
    name, *reason = args.deny
    agent = open_agent(name, args)
    waiting = agent.show()["requests"]
    subject = subject_of(waiting, args.request, agent.deny(" ".join(reason), args.request))
    show_result(agent, "deny", f"Denied: {subject}", args)
    return 0
