"""--tell, --approve, --deny and --stop."""

import sys
from argparse import Namespace

from agent.api.agent import Agent
from agent.cli.progress import Progress
from agent.cli.showing import Overview, has_more_to_do
from agent.cli.terminal import Terminal
from agent.cli.text import command, print_json, subject
from agent.state.words import counted, some_of

_IDLE = "It was not running."
_NOT_RUNNING = {
    "crashed": "It was not running: it had crashed.",
    "completed": "It had completed already.",
    "sleeping": "No process was running it. It is still scheduled: whatever resumes it will go on.",
}


def reach(action: str, args: Namespace) -> int:
    given = getattr(args, action)
    name, *words = [given] if isinstance(given, str) else given
    notices = Progress(Terminal(sys.stderr), lambda: None, args)
    agent = Agent(resume=name, dir=args.dir, user=args.user, on_event=notices)
    text, code = " ".join(words), 0
    if action == "tell":
        question = agent.tell(text, args.request)
        said = f"Answered: {question}" if question else _when_it_is_read(agent.show(), text.strip())
    elif action == "approve":
        said = f"Approved: {subject(agent.approve(args.request))}"
    elif action == "deny":
        said = f"Denied: {subject(agent.deny(text, args.request))}"
    else:
        said, code = _stop(agent)
    shown = agent.show()
    if args.json:
        print_json({"id": agent.id, "action": action, "detail": said})
    errors = Terminal(sys.stderr)
    errors.say(said)
    if shown["reason"] and has_more_to_do(shown):
        errors.say("Continue with: ", (command(args, "--resume", shown["id"]), "bold"))
    return code


def _when_it_is_read(shown: Overview, text: str) -> str:
    if text in shown["goals"][shown["goals_planned"] :]:
        return "Told. It had completed, so this is a further goal."
    if not shown["needs_model"]:
        return (
            "Stored. Only commands are left, and this does not change them: once they have "
            "completed, it becomes a further goal, which needs a model."
        )
    return "Told."


def _stop(agent: Agent) -> tuple[str, int]:
    before = agent.show()
    has_stopped = agent.stop()
    after = agent.show()
    if not has_stopped and after["reason"] is None:
        return "Asked to stop; its process has not answered yet.", 75
    said = "Stopped." if before["reason"] is None else _NOT_RUNNING.get(before["status"], _IDLE)
    if (ended := len(before["commands"]) - len(after["commands"])) > 0:
        said += f" Ended {counted(ended, 'command')}."
    if left := after["commands"]:
        return f"{said} Asked to end, and has not ended yet: {some_of(left)}", 75
    return said, 0
