"""--show: in ten seconds, what an agent needs, what it cost and what it did."""

import sys
from argparse import Namespace
from collections import Counter, defaultdict
from datetime import UTC, datetime
from itertools import islice
from textwrap import indent
from typing import Any

from agent.cli.asking import show_requests
from agent.cli.stale import show_stale
from agent.cli.terminal import STATUS_COLOURS, Terminal
from agent.cli.text import as_json, command, print_json
from agent.memory.names import user_name
from agent.settings import load_settings
from agent.state.clean import as_text, one_line
from agent.state.durations import format_duration, format_time
from agent.state.limits import format_spend
from agent.state.outline import tally
from agent.state.words import some_of
from agent.store import catalog
from agent.store.layout import Home
from agent.store.recovery import Loaded
from agent.views.overview import overview
from agent.views.transcript import transcript

TASKS, MEMBERS, FINDINGS, INCIDENTS = 15, 5, 10, 6
_CLAIMS = {"in_progress": 0, "failed": 1}

Overview = dict[str, Any]


def find(args: Namespace, given: str | bool) -> tuple[Home, Loaded]:
    dir = load_settings().folder(args.dir, must_exist=True)
    user = args.user and user_name(args.user)
    home = catalog.find(dir, given) if isinstance(given, str) else catalog.latest(dir, user)
    loaded = catalog.must_load(home)
    catalog.check_user(loaded.state, user)
    return home, loaded


def show(args: Namespace) -> int:
    (home, loaded), out = find(args, args.show), Terminal(sys.stdout)
    if args.task is not None:
        _transcript(out, home, loaded, args)
    elif args.json:
        print_json(overview(home, loaded))
    else:
        agent = overview(home, loaded)
        heading(out, agent)
        _work(out, agent, args)
        needs(out, agent, args)
    return 0


def heading(out: Terminal, agent: Overview) -> None:
    ago = format_duration((datetime.now(UTC) - agent["updated_at"]).total_seconds())
    reason = f" ({agent['reason']})" if agent["reason"] not in (None, "done") else ""
    status = (agent["status"] + reason, f"bold {STATUS_COLOURS.get(agent['status'], 'red')}")
    cycle = f", in cycle {agent['cycle']}" if agent["cycle"] else ""
    limits = "".join(f"; {flag} {most:,.10g}" for flag, most in agent["limits"].items())
    out.field("Agent", agent["id"], ": ", status, f", last active {ago} ago")
    for place, goal in enumerate(agent["goals"]):
        unplanned = " (not planned yet)" if place >= agent["goals_planned"] else ""
        out.field("Goal", one_line(goal, 300), (unplanned, "yellow"))
    for text in agent["directions"][-3:]:
        out.field("Told", one_line(text, 300))
    out.field("Progress", f"{agent['tasks_done']} of {agent['tasks_total']} tasks done{cycle}")
    if agent["model"]:
        out.field("Spend", f"{format_spend(agent['usage'])}, on {agent['model']}", (limits, "dim"))


def _work(out: Terminal, agent: Overview, args: Namespace) -> None:
    tasks, width = agent["tasks"], max(out.console.width, 60) if out.console.is_terminal else 200
    if tasks:
        out.say(("\nTasks", "bold"))
    members = defaultdict(list)
    for task in tasks:
        members[task["parent"]].append(task["status"])
    plain = [task for task in tasks if not task["parent"]]
    for task in (shown := _telling(tasks)):
        inset = "  " if task["parent"] else ""
        status = (f"  {task['status']:<12}", STATUS_COLOURS.get(task["status"], "red"))
        out.say(status, inset, one_line(f"{task['id']}: {task['description']}", width - 17))
        at_work = task["id"] in members and task["status"] in ("pending", "in_progress")
        if said := tally(members[task["id"]]) if at_work else task["result"]:
            out.say((f"{'':14}{inset}{one_line(said, width - 17)}", "dim"))
    seen = Counter(task["status"] for task in shown if not task["parent"])
    if hidden := Counter(task["status"] for task in plain) - seen:
        out.say(f"  and {', '.join(f'{count:,} {status}' for status, count in hidden.items())}")
    if findings := list(agent["findings"].items()):
        of = f" (the last {FINDINGS} of {len(findings):,})" if len(findings) > FINDINGS else ""
        out.say((f"\nFindings{of}", "bold"))
    for key, finding in findings[-FINDINGS:]:
        out.say((f"  {one_line(key, 60)}: ", "cyan"), one_line(as_text(finding["value"]), 200))
    if agent["incidents"]:
        out.say(("\nStops and recoveries", "bold"))
    for incident in agent["incidents"][-INCIDENTS:]:
        out.say((f"  {format_time(incident['at'])}  ", "dim"), one_line(incident["text"], 200))
    if tasks:
        out.say((f"\nA transcript: {command(args, '--show', agent['id'], '--task', 'ID')}", "dim"))


def _telling(tasks: list[Overview]) -> list[Overview]:
    """Those that failed or are at work, and then those nearest to where the work stands."""
    few = len(tasks) <= TASKS
    notable = (t for t in tasks if t["parent"] and (few or t["status"] in _CLAIMS))
    members = {task["id"] for task in islice(notable, TASKS if few else MEMBERS)}
    plain = [task for task in tasks if not task["parent"]]
    front = next((n for n, task in enumerate(plain) if task["status"] == "pending"), len(plain))

    def claim(place: int) -> tuple[int, int]:
        return _CLAIMS.get(plain[place]["status"], 2), abs(place - front)

    names = {plain[place]["id"] for place in sorted(range(len(plain)), key=claim)[:TASKS]}
    return [t for t in tasks if t["id"] in names or (t["id"] in members and t["parent"] in names)]


def needs(out: Terminal, agent: Overview, args: Namespace) -> None:
    """Last, where the eye lands."""
    if agent["detail"] and agent["reason"] not in ("approval", "question"):
        out.say((f"\n{agent['detail']}", "yellow"))
    if agent["wake_at"] and agent["status"] != "completed" and "until" not in agent["detail"]:
        out.say(f"\nWaiting until {format_time(agent['wake_at'])}.")
    if running := agent["commands"]:
        out.say(
            f"\n{_at_work(len(running), agent['commands_queued'])}: ", one_line(running[0], 200)
        )
    if agent["job_ids"]:
        out.say(f"Cluster jobs, queued or running: {some_of(agent['job_ids'], 20)}")
    show_stale(out, agent["id"], agent["tasks"], args)
    if agent["requests"]:
        out.say(("\nWaiting for you", "bold yellow"))
        show_requests(out, agent["id"], agent["requests"], args)
    if agent["reason"] and has_more_to_do(agent):
        out.say("Continue with: ", (command(args, "--resume", agent["id"]), "bold"))


def _at_work(commands: int, queued: int) -> str:
    if 0 < queued < commands:
        return f"Commands: {commands - queued:,} running and {queued:,} queued, such as"
    doing = "queued" if queued else "running"
    return (
        f"{commands:,} commands are {doing}, such as" if commands > 1 else f"A command is {doing}"
    )


def has_more_to_do(agent: Overview) -> bool:
    return bool(agent["status"] != "completed")


def _transcript(out: Terminal, home: Home, loaded: Loaded, args: Namespace) -> None:
    entries, separator = transcript(home, loaded, args.task), "["
    for entry in entries:  # one at a time: a long task's can be hundreds of megabytes
        if args.json:
            print(separator, as_json(entry._asdict()))
        else:
            out.say((f"{entry.role} ", "bold cyan"), (format_time(entry.at), "dim"))
            out.say(indent(entry.text, "  "))
        separator = ","
    if args.json:
        print("[]" if separator == "[" else "]")
    elif separator == "[":
        out.say(f"Task {args.task} has no transcript yet.")
