"""--tell, --approve, --deny and --stop."""

import sys
from argparse import Namespace

from agent.cli.terminal import Terminal
from agent.cli.text import command, print_json
from agent.run.agent import Agent
from agent.store.lease import live_holder


def reach(action: str, args: Namespace) -> int:
    given = getattr(args, action)
    name, *words = [given] if isinstance(given, str) else given
    agent, text, code = Agent(resume=name, dir=args.dir), " ".join(words), 0
    if action == "tell":
        question = agent.tell(text, args.request)
        said = f"Answered: {question}" if question else "Told."
    elif action == "approve":
        said = f"Approved: {agent.approve(args.request)}"
    elif action == "deny":
        said = f"Denied: {agent.deny(text, args.request)}"
    elif agent.stop():
        said = "Stopped, with its commands."
        if agent.show()["status"] == "sleeping":
            said = (
                "No process was running it. It is still scheduled: whatever resumes it will go on."
            )
    else:
        said, code = "Asked to stop; its process has not answered yet.", 75
    if args.json:
        print_json({"id": agent.id, "action": action, "detail": said})
    errors = Terminal(sys.stderr)
    errors.say(said)
    if action == "stop" or not live_holder(agent._home()):
        errors.say("Continue with: ", (command(args, "--resume", str(agent.id)), "bold"))
    return code
