"""Name the stale tasks, a line for each cause, and the command that redoes them."""

from argparse import Namespace
from collections import Counter, defaultdict
from typing import Any

from agent.cli.printing.terminal import Terminal
from agent.cli.printing.text import command
from agent.state.words import counted, some_of

MOST_CAUSES = 10


def show_stale(out: Terminal, agent_id: str, tasks: list[dict[str, Any]], args: Namespace) -> None:
    stale = {task["id"]: task for task in tasks if task["stale"]}
    members = Counter((task["parent"], task["stale"]) for task in stale.values())
    by_cause = defaultdict(list)
    for name, task in stale.items():
        sweep, cause = task["parent"], task["stale"]
        if sweep is None:
            by_cause[cause].append(name)
        elif sweep not in stale and (count := members.pop((sweep, cause), 0)):
            by_cause[cause].append(name if count == 1 else f"{counted(count, 'item')} of {sweep}")
    for cause, names in list(by_cause.items())[:MOST_CAUSES]:
        out.say((f"Stale: {some_of(names, 10)} ({cause}).", "yellow"))
    if len(by_cause) > MOST_CAUSES:
        out.say((f"Stale: {counted(len(stale), 'task')} in all.", "yellow"))
    if stale:
        out.say("Redo them with: ", (command(args, "--redo", agent_id, "@stale"), "bold"))
