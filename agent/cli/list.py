"""--list: a table of the agents."""

import sys
from argparse import Namespace
from datetime import UTC, datetime
from typing import Any

from agent import Agent
from agent.cli.printing.terminal import STATUS_COLOURS, Terminal
from agent.cli.printing.text import command, print_json
from agent.state.clean import one_line
from agent.state.durations import format_duration


def main(args: Namespace) -> int:
    agents = [vars(agent) for agent in Agent.list(args.dir, args.mirror, user=args.user)]
    if args.json:
        print_json(agents)
    elif agents:
        _table(Terminal(sys.stdout), agents)
    else:
        whose, start = f" of {args.user}" if args.user else "", command(args, "--goal", "your goal")
        print(f"There is no agent{whose} in {Agent(dir=args.dir).dir}. Start one with: {start}")
    return 0


def _table(out: Terminal, agents: list[dict[str, Any]]) -> None:
    # Padded by hand: an id must never be cut or wrapped, and rich lays out 1,000 rows slowly.
    now = datetime.now(UTC)
    rows = [("ID", "AGE", "STATUS", "TASKS", "GOAL")]
    for agent in agents:
        explained = agent["status"] in ("paused", "interrupted") and agent["reason"]
        status = f"{agent['status']} ({agent['reason']})" if explained else agent["status"]
        if agent["status"] == "sleeping" and agent["wake_at"]:
            left = (agent["wake_at"] - now).total_seconds()
            status += f" ({format_duration(left)} more)" if left > 0 else " (due)"
        stale = f" ({agent['tasks_stale']} stale)" if agent["tasks_stale"] else ""
        rows.append(
            (
                agent["id"],
                format_duration((now - agent["updated_at"]).total_seconds()),
                status,
                f"{agent['tasks_done']}/{agent['tasks_total']}{stale}",
                agent["goal"] or agent["detail"],
            )
        )
    widths = [max(len(row[column]) for row in rows) + 2 for column in range(4)]
    room = max(out.console.width - sum(widths), 20) if out.console.is_terminal else 200
    parts: list[tuple[str, str]] = []
    colours = (("", "", STATUS_COLOURS.get(agent["status"], "red"), "") for agent in agents)
    for row, styles in zip(rows, [("bold",) * 4, *colours], strict=True):
        parts += zip(map(str.ljust, row, widths), styles, strict=True)
        parts.append((one_line(row[4], room) + "\n", styles[0]))
    out.say(*parts, end="")
