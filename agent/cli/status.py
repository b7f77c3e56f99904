"""The actions that only look: --list, --health, --diff, --follow, --report and --memory."""

import sys
import threading
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from agent import Agent
from agent.cli.printing.command_output import OutputPrinter, polling
from agent.cli.printing.overview import show_heading, show_needs, show_notifications
from agent.cli.printing.progress import ProgressPrinter, print_notice
from agent.cli.printing.terminal import STATUS_COLOURS, Terminal, print_warning
from agent.cli.printing.text import command, print_json
from agent.cli.process.streams import has_failed
from agent.state.clean import one_line, printable
from agent.state.durations import format_duration

POLL_SECONDS = 1
_DIFF_STYLES = {"d": "bold", "+": "green", "-": "red", "@": "cyan", "#": "yellow"}


def open_agent(name: str | bool, args: Namespace) -> Agent:
    """Return the stored agent that an action names, wherever the flags say that it is."""
    where = {one: getattr(args, one) for one in ("dir", "user", "workspace", "temporal", "mirror")}
    return Agent(resume=name, on_event=print_notice, **where)


def _list(args: Namespace) -> None:
    agents = [vars(agent) for agent in Agent.list(args.dir, args.mirror, user=args.user)]
    if args.json:
        print_json(agents)
    elif agents:
        _table(Terminal(sys.stdout), agents)
    else:
        whose, start = f" of {args.user}" if args.user else "", command(args, "--goal", "your goal")
        print(f"There is no agent{whose} in {Agent(dir=args.dir).dir}. Start one with: {start}")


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


def _health(args: Namespace) -> int:
    agents = Agent.health(args.dir, args.notify, on_notice=Terminal(sys.stderr).say)
    if args.user:
        own = {agent.id for agent in Agent.list(args.dir, user=args.user)}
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
            out.say(f"There is no agent in {Agent(dir=args.dir).dir}.")
    return int(any(agent.faults for agent in agents))


def _diff(args: Namespace) -> None:
    agent = open_agent(args.diff, args)
    changes, out = agent.diff(args.task, text=not args.json), Terminal(sys.stdout)
    if args.json:
        return print_json(changes)
    for change in changes:
        note = f"# {printable(one_line(change['note'], 500))}\n" if change["note"] else ""
        if out.console.is_terminal:
            lines = (note + change["diff"]).removesuffix("\n").split("\n")
            out.say(*((f"{line}\n", _DIFF_STYLES.get(line[:1], "")) for line in lines), end="")
        else:  # with its carriage returns, so that `git apply` takes it
            sys.stdout.write(note + change["diff"])
    if not changes:
        whose = f"task {args.task}" if args.task else agent.id
        Terminal(sys.stderr).say(f"The file history has no change by {whose}.")


def _follow(args: Namespace) -> None:
    agent = open_agent(args.follow, args)
    events, out = agent.follow(), Terminal(sys.stderr if args.json else sys.stdout)
    printer = ProgressPrinter(out, lambda: agent.progress, args, following=True)
    show_heading(out, before := agent.show())
    show_notifications(out, before)
    if before["reason"] is None and (progress := agent.progress):
        printer.continuing(progress)
        show_needs(out, before, args)
    output, printing = OutputPrinter(out, before["command_output"]), threading.Lock()

    def show_output() -> None:
        with printing:
            output.show(agent.command_output() if agent.progress else [])

    with polling(show_output, POLL_SECONDS):
        for event in events:
            with printing:
                print(event.model_dump_json(), flush=True) if args.json else printer(event)
                output.interrupted()
            if has_failed(sys.stdout):  # as in `--follow | head`
                return
    after = agent.show()
    out.say((f"It is not running: {after['status']}.", "bold"))
    show_needs(out, after, args)


def _report(args: Namespace) -> None:
    agent = open_agent(args.report, args)
    path = agent.report()
    if args.json:
        print_json({"id": agent.id, "path": path})
    else:
        Terminal(sys.stdout).say(str(path))


def _memory(args: Namespace) -> None:
    from agent import Memory  # which --list should not wait for

    memory, out = Memory(args.dir, args.user, on_notice=print_warning), Terminal(sys.stdout)
    shown = memory.show()
    facts, summary = shown["facts"], shown["summary"]
    if args.json:
        return print_json(shown)
    if not (shown["turns"] or facts or summary):
        return out.say(f"Nothing is known of {memory.user}.")
    out.say(f"{memory.user}: {shown['turns']:,} turns, in {memory.folder}")
    out.say(("\nFacts", "bold"), "" if facts else "\n  None yet. A language model finds them.")
    for fact in facts:
        quote = (one_line(fact["quote"], 200), "dim")
        out.say(f"  {fact['at']:%Y-%m-%d}  {fact['key']}: {fact['value']}  ", quote)
    if summary:
        out.say((f"\nSummary, of {summary['at']:%Y-%m-%d}", "bold"), f"\n  {summary['text']}")
    out.say(("\nSaid lately", "bold"))
    for turn in shown["recent"]:
        if turn["speaker"] != "assistant":
            who = memory.user if turn["speaker"] == "user" else turn["speaker"]
            out.say(f"  {turn['at']:%Y-%m-%d %H:%M}  {who}: {one_line(turn['text'], 300)}")


ACTIONS: dict[str, Callable[[Namespace], int | None]] = {
    "list": _list,
    "health": _health,
    "diff": _diff,
    "follow": _follow,
    "report": _report,
    "memory": _memory,
}
