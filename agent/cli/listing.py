"""--list and --health."""

import sys
from argparse import Namespace
from dataclasses import asdict
from datetime import UTC, datetime

from agent.cli.terminal import STATUS_COLOURS, Terminal
from agent.cli.text import command, print_json
from agent.memory.names import user_name
from agent.mirror.listing import summaries
from agent.settings import load_settings
from agent.state.clean import one_line
from agent.state.durations import format_duration
from agent.store.catalog import Summary, of_user


def show_list(args: Namespace) -> int:
    settings = load_settings()
    dir, agents = settings.folder(args.dir), summaries(settings, args.dir, args.mirror)
    agents = of_user(agents, user := args.user and user_name(args.user))
    if args.json:
        print_json([asdict(agent) for agent in agents])
    elif agents:
        _table(Terminal(sys.stdout), agents)
    else:
        whose, start = f" of {user}" if user else "", command(args, "--goal", "your goal")
        print(f"There is no agent{whose} in {dir}. Start one with: {start}")
    return 0


def _table(out: Terminal, agents: list[Summary]) -> None:
    # Padded by hand: an id must never be cut or wrapped, and rich lays out 1,000 rows slowly.
    now = datetime.now(UTC)
    rows = [("ID", "AGE", "STATUS", "TASKS", "GOAL")]
    for agent in agents:
        explained = agent.status in ("paused", "interrupted") and agent.reason
        status = f"{agent.status} ({agent.reason})" if explained else agent.status
        if agent.status == "sleeping" and agent.wake_at:
            left = (agent.wake_at - now).total_seconds()
            status += f" ({format_duration(left)} more)" if left > 0 else " (due)"
        stale = f" ({agent.tasks_stale} stale)" if agent.tasks_stale else ""
        rows.append(
            (
                agent.id,
                format_duration((now - agent.updated_at).total_seconds()),
                status,
                f"{agent.tasks_done}/{agent.tasks_total}{stale}",
                agent.goal or agent.detail,
            )
        )
    widths = [max(len(row[column]) for row in rows) + 2 for column in range(4)]
    room = max(out.console.width - sum(widths), 20) if out.console.is_terminal else 200
    parts: list[tuple[str, str]] = []
    colours = (("", "", STATUS_COLOURS.get(agent.status, "red"), "") for agent in agents)
    for row, styles in zip(rows, [("bold",) * 4, *colours], strict=True):
        parts += zip(map(str.ljust, row, widths), styles, strict=True)
        parts.append((one_line(row[4], room) + "\n", styles[0]))
    out.say(*parts, end="")


def show_health(args: Namespace) -> int:
    from agent.api.agent import Agent  # which --list has no need of

    agents = Agent.health(args.dir, args.notify, on_notice=Terminal(sys.stderr).say)
    dir = load_settings().folder(args.dir, must_exist=True)
    if args.user:
        own = {one.id for one in of_user(Agent.list(args.dir), user_name(args.user))}
        agents = [agent for agent in agents if agent.id in own]
    if args.json:
        print_json([asdict(agent) for agent in agents])
    else:
        out = Terminal(sys.stdout)
        for agent in agents:
            out.say(f"{agent.id}: ", ("fault", "red") if agent.faults else ("ok", "green"))
            for fault in agent.faults:
                out.say(f"  {fault}")
        if not agents:
            out.say(f"There is no agent in {dir}.")
    return int(any(agent.faults for agent in agents))
