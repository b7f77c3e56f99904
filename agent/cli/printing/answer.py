"""The answer, and for a failed run its cause and the commands that continue it."""

from argparse import Namespace
from textwrap import indent
from typing import Any

from agent.cli.printing.command_output import MARGIN
from agent.cli.printing.terminal import Terminal
from agent.cli.printing.text import command
from agent.state.clean import one_line, shorten
from agent.state.words import counted

MOST_FAILURES, LAST_LINES = 3, 5
_TITLES = {"done": "Answer", "unverified": "Answer, unverified"}  # by the reason of a stop


def show_answer(out: Terminal, answer: str | None, reason: str | None, longest: int) -> None:
    """Print the answer of a finished agent. An unfinished one has no answer yet."""
    if answer and reason in _TITLES:
        out.say((f"{_TITLES[reason]}\n", "bold"), indent(shorten(answer, longest), "  "))


def show_ways_to_verify(
    out: Terminal, agent_id: str, tasks: list[dict[str, Any]], args: Namespace
) -> None:
    ways: dict[str, tuple[str, ...]] = {}
    ways["Accept it as it is:"] = ("--resume", agent_id, "--accept-changes")
    if not any(task["stale"] for task in tasks):  # for those, --redo has been suggested
        ways["See what it changed:"] = ("--diff", agent_id)
        ways["Ask for more work:"] = ("--tell", agent_id, "what is missing")
        ways["Take it back:"] = ("--undo", agent_id)
    for purpose, words in ways.items():
        out.say(f"  {purpose:<21}", (command(args, *words), "bold"))


def show_failures(
    out: Terminal, agent_id: str, tasks: list[dict[str, Any]], args: Namespace
) -> None:
    failed = [task for task in tasks if task["blocks"]]
    for task in (top_level := [task for task in failed if not task["parent"]])[:MOST_FAILURES]:
        member = next((one for one in failed if one["parent"] == task["id"]), None)
        for one in filter(None, (task, member)):
            out.say((f"{one['id']} failed:", "red"))
            for line in (one["result"] or "").strip().split("\n")[-LAST_LINES:]:
                out.say(MARGIN + one_line(line, 300))
    if (more := len(top_level) - MOST_FAILURES) > 0:
        out.say(f"{command(args, '--report', agent_id)} has {counted(more, 'more failure')}.")
    if top_level:
        name = top_level[0]["id"]
        out.say(f"Resuming retries it. To go on without {name}, or to steer a model first:")
        out.say("  ", (command(args, "--skip", agent_id, name), "bold"))
        for one in [task for task in failed if task["parent"] == name][:1]:
            out.say("  ", (command(args, "--skip", agent_id, one["id"]), "bold"), "  # one item")
        out.say("  ", (command(args, "--tell", agent_id, "your advice"), "bold"))
