"""These actions reach an agent whether or not it runs, such as --tell, --approve and --stop."""

import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial

from agent import Agent
from agent.cli.status import agent_named, show_continuation
from agent.cli.terminal import Terminal, print_json
from agent.common.text import counted, some_of
from agent.state.describe import as_one_question, is_among

_IDLE = "It was not running."
_NOT_RUNNING = {
    "crashed": "It was not running: it had crashed.",
    "completed": "It had completed already.",
    "sleeping": "No process was running it.",
}


def main(action: str, args: Namespace) -> int:
    """Do the action, and say what it did and what continues the agent."""
    given = getattr(args, action)
    name, *words = given if isinstance(given, list) else [given]
    agent, text, code = agent_named(name, args), " ".join(words), 0
    match action:
        case "tell":
            detail = _tell(agent, text, args.request)
        case "untell":
            detail = f"Withdrawn: {agent.untell(text)}"
        case "skip":
            detail = _skip(agent, text)
        case "approve":
            detail = f"Approved: {_answer(agent, agent.approve, args.request)}"
        case "deny":
            detail = f"Denied: {_answer(agent, partial(agent.deny, text), args.request)}"
        case _:
            detail, code = _stop(agent)
    shown, errors = agent.show(), Terminal(sys.stderr)
    if args.json:
        print_json({"id": shown["id"], "action": action, "detail": detail})
    errors.say(detail)
    if any(task["role"] == "chat" for task in shown["tasks"]):
        errors.say("To continue, send the same message to --chat again.")
    elif shown["reason"] and shown["status"] != "completed":
        show_continuation(errors, shown, args)
    return code


def _tell(agent: Agent, text: str, request: int | None) -> str:
    if question := agent.tell(text, request):
        return f"Answered: {question}"
    shown = agent.show()
    if text.strip() in shown["goals"][shown["goals_planned"] :]:
        return "Told. Its tasks were done, so this is a further goal."
    if not shown["needs_model"]:
        return (
            "Stored. Only commands are left, and this does not change them: once they are "
            "done, or only the goal's check fails, it becomes a further goal, which needs a model."
        )
    return "Told."


def _skip(agent: Agent, task: str) -> str:
    if agent.skip(task):
        return f"Skipped {task}."
    when = "when the agent next runs" if agent.show()["reason"] else "now"
    return f"{task} is in progress. It is ended and skipped {when}."


def _answer(agent: Agent, answer: Callable[..., str], numbers: int | set[int] | None) -> str:
    """Answer the requests of these numbers, and return what they were about."""
    answered = [one for one in agent.show()["requests"] if is_among(one["number"], numbers)]
    question = answer(numbers)
    subject = answered[0]["subject"] if answered else ""  # not every request has one
    return (as_one_question(answered, subject) or subject) if subject else question


def _stop(agent: Agent) -> tuple[str, int]:
    before = agent.show()
    has_stopped = agent.stop()
    after = agent.show()
    if not has_stopped and after["reason"] is None:
        return "Asked to stop; its process has not answered yet.", 75
    if not (has_stopped or after["commands"] or after["status"] == "interrupted"):
        return "Asked to stop; no worker has carried that out yet.", 75
    detail = "Stopped." if before["reason"] is None else _NOT_RUNNING.get(before["status"], _IDLE)
    if after["reason"] == "stopped":
        detail += " It stays stopped until it is resumed."
    if (ended := len(before["commands"]) - len(after["commands"])) > 0:
        detail += f" Ended {counted(ended, 'command')}."
    if left := after["commands"]:
        return f"{detail} Asked to end, and has not ended yet: {some_of(left)}", 75
    return detail, 0
