"""--tell, --approve, --deny and --stop."""

import sys
from argparse import Namespace

from agent.cli.showing import has_more_to_do
from agent.cli.terminal import Terminal
from agent.cli.text import command, print_json, subject
from agent.run.agent import Agent
from agent.state.words import counted

_NOT_RUNNING = {
    "completed": "It had completed already.",
    "sleeping": "No process was running it. It is still scheduled: whatever resumes it will go on.",
}


def reach(action: str, args: Namespace) -> int:
    given = getattr(args, action)
    name, *words = [given] if isinstance(given, str) else given
    agent, text, code = Agent(resume=name, dir=args.dir), " ".join(words), 0
    if action == "tell":
        question = agent.tell(text, args.request)
        said = f"Answered: {question}" if question else "Told."
    elif action == "approve":
        said = f"Approved: {subject(agent.approve(args.request))}"
    elif action == "deny":
        said = f"Denied: {subject(agent.deny(text, args.request))}"
    else:
        said, code = _stop(agent)
    shown = agent.show()
    if action == "tell" and text.strip() in shown["goals"][shown["goals_planned"] :]:
        said = "Told. It had completed, so this is a further goal."
    if args.json:
        print_json({"id": agent.id, "action": action, "detail": said})
    errors = Terminal(sys.stderr)
    errors.say(said)
    if shown["reason"] and has_more_to_do(shown):
        errors.say("Continue with: ", (command(args, "--resume", shown["id"]), "bold"))
    return code


def _stop(agent: Agent) -> tuple[str, int]:
    commands = agent.show()["commands"]
    if not agent.stop():
        return "Asked to stop; its process has not answered yet.", 75
    if idle := _NOT_RUNNING.get(agent.show()["status"]):
        return idle + (f" Ended {counted(len(commands), 'command')}." if commands else ""), 0
    return "Stopped, with its commands.", 0
