"""--skip: go on without a task."""

from argparse import Namespace

from agent.cli.printing.steering import open_agent, show_result


def main(args: Namespace) -> int:
    name, task = args.skip
    agent = open_agent(name, args)
    detail = f"Skipped {task}."
    if not agent.skip(task):
        when = "when the agent next runs" if agent.show()["reason"] else "now"
        detail = f"{task} is in progress. It is ended and skipped {when}."
    show_result(agent, "skip", detail, args)
    return 0
