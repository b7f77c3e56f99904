"""What --tell, --approve, --deny and --stop have in common."""

import sys
from argparse import Namespace
from typing import Any

from agent import Agent
from agent.cli.printing.overview import show_continuation
from agent.cli.printing.progress import print_notice
from agent.cli.printing.terminal import Terminal
from agent.cli.printing.text import print_json
from agent.state.questions import as_one_question, is_among


def open_agent(name: str | bool, args: Namespace) -> Agent:
    where = {"dir": args.dir, "temporal": args.temporal, "mirror": args.mirror}
    return Agent(resume=name, user=args.user, on_event=print_notice, **where)


def subject_of(waiting: list[dict[str, Any]], numbers: int | set[int] | None, question: str) -> str:
    """What an answered question was about. `waiting` are the requests from before the answer."""
    answered = [request for request in waiting if is_among(request["number"], numbers)]
    subject = answered[0]["subject"] if answered else ""  # none in a store of format 1
    return (as_one_question(answered, subject) or subject) if subject else question


def show_result(agent: Agent, action: str, detail: str, args: Namespace) -> None:
    shown, errors = agent.show(), Terminal(sys.stderr)
    if args.json:
        print_json({"id": shown["id"], "action": action, "detail": detail})
    errors.say(detail)
    if any(task["role"] == "chat" for task in shown["tasks"]):
        errors.say("To continue, send the same message to --chat again.")
    elif shown["reason"] and shown["status"] != "completed":
        show_continuation(errors, shown, args)
