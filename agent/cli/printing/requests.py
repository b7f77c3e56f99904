"""Print the requests that wait for an answer."""

from argparse import Namespace
from typing import Any

from agent.cli.printing.terminal import Terminal
from agent.cli.printing.text import command
from agent.state.questions import as_one_question, as_ranges

SANDBOX_HINT = "With --sandbox, which needs bubblewrap, commands run confined and unasked."


def show_requests(
    terminal: Terminal, agent_id: str, requests: list[dict[str, Any]], args: Namespace
) -> None:
    """Print each request with the commands that answer it later."""
    would_do = any(request["sandbox_would_do"] for request in requests)
    if joint := as_one_question(requests):
        hint = "Give --request one number to rule on that alone; --show --json has them all."
        numbers = as_ranges(request["number"] for request in requests)
        requests = [requests[0] | {"question": f"{joint}\n{hint}", "number": numbers}]
    for request in requests:
        which = ("--request", str(request["number"]))  # so that the line can answer nothing else
        terminal.say(request["question"])
        if request["kind"] == "question":
            answer = command(args, "--tell", agent_id, "your answer", *which)
            terminal.say("  Answer: ", (answer, "bold"))
        else:
            terminal.say("  Yes: ", (command(args, "--approve", agent_id, *which), "bold"))
            terminal.say("  No:  ", (command(args, "--deny", agent_id, *which), "bold"))
    if would_do:
        terminal.say((SANDBOX_HINT, "dim"))
