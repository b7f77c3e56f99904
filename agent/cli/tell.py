"""--tell: a direction, the answer to a question, or a further goal."""

from argparse import Namespace
from typing import Any

from agent.cli.printing.steering import open_agent, show_result


def main(args: Namespace) -> int:
    name, text = args.tell
    agent = open_agent(name, args)
    question = agent.tell(text, args.request)
    detail = f"Answered: {question}" if question else _confirmation(agent.show(), text.strip())
    show_result(agent, "tell", detail, args)
    return 0


def _confirmation(shown: dict[str, Any], text: str) -> str:
    if text in shown["goals"][shown["goals_planned"] :]:
        return "Told. Its tasks were done, so this is a further goal."
    if not shown["needs_model"]:
        return (
            "Stored. Only commands are left, and this does not change them: once they are "
            "done, or only the goal's check fails, it becomes a further goal, which needs a model."
        )
    return "Told."
