"""The parts of `Agent.show()` that --show and --follow both print."""

from argparse import Namespace
from datetime import UTC, datetime
from typing import Any

from agent.cli.printing.answer import show_failures, show_ways_to_verify
from agent.cli.printing.command_output import MOST_COMMANDS, OutputPrinter
from agent.cli.printing.requests import show_requests
from agent.cli.printing.stale import show_stale
from agent.cli.printing.terminal import STATUS_COLOURS, Terminal
from agent.cli.printing.text import command, hanging
from agent.state.clean import one_line
from agent.state.durations import format_duration, format_time
from agent.state.limits import format_spend
from agent.state.words import some_of

Overview = dict[str, Any]

NOTIFICATIONS = 5
_TIMED_WAITS = ("wait", "schedule", "provider")  # the detail of these stops gives the time


def show_heading(out: Terminal, agent: Overview) -> None:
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


def show_needs(out: Terminal, agent: Overview, args: Namespace) -> None:
    """Print what the agent waits for, and the commands that answer and continue it."""
    if agent["detail"] and agent["reason"] not in ("approval", "question"):
        out.say((f"\n{agent['detail']}", "yellow"))
    is_timed_wait = agent["status"] == "sleeping" and agent["reason"] in _TIMED_WAITS
    is_for_a_command = any(one["awaited_until"] == agent["wake_at"] for one in agent["background"])
    is_said_elsewhere = is_timed_wait or is_for_a_command
    if agent["wake_at"] and agent["status"] != "completed" and not is_said_elsewhere:
        out.say(f"\nWaiting until {format_time(agent['wake_at'])}.")
    _show_commands(out, agent)
    show_warnings(out, agent, args)
    if agent["requests"]:
        out.say(("\nWaiting for you", "bold yellow"))
    show_choices(out, agent, args)
    is_over = agent["status"] == "completed" or agent["reason"] == "unverified"
    if agent["reason"] and not (is_over or agent["undoing"]):
        show_continuation(out, agent, args)


def show_warnings(out: Terminal, agent: Overview, args: Namespace) -> None:
    """Print the stale tasks and the warnings of an overview, or of an outcome."""
    show_stale(out, agent["id"], agent["tasks"], args)
    for warning in agent["warnings"]:
        out.say((f"Warning: {warning}", "yellow"))


def show_choices(out: Terminal, agent: Overview, args: Namespace) -> None:
    """Print what a person can do about the stop in an overview, or in an outcome."""
    show_requests(out, agent["id"], agent["requests"], args)
    if agent["status"] == "failed":
        show_failures(out, agent["id"], agent["tasks"], args)
    if agent["reason"] == "unverified":
        show_ways_to_verify(out, agent["id"], agent["tasks"], args)


def show_continuation(out: Terminal, agent: Overview, args: Namespace) -> None:
    lead, flags = "Continue with: ", ["--resume", agent["id"]]
    if agent["left_to_workers"] and agent["status"] != "crashed":
        lead = "It is left to a worker. Without one, continue with: "
    elif agent["has_workers"] and agent["reason"] in ("approval", "question"):
        lead = "Once it is answered, a worker goes on. Without one, continue with: "
    elif agent["has_workers"]:
        flags.insert(0, "--queue")
    out.say(lead, (command(args, *flags), "bold"))


def _show_commands(out: Terminal, agent: Overview) -> None:
    if running := agent["commands"]:
        label = _commands_label(len(running), agent["commands_queued"])
        out.say(f"\n{label}: ", one_line(running[0], 200))
    if agent["job_ids"]:
        out.say(f"Cluster jobs, queued or running: {some_of(agent['job_ids'], 20)}")
    if background := agent["background"]:
        out.say(f"In the background: {some_of((one['job'] for one in background), 10)}")
    for one in [one for one in background if one["awaited_until"]][:MOST_COMMANDS]:
        name, until = one_line(one["task_id"], 40), format_time(one["awaited_until"])
        out.say(f"Task {name} is waiting for {one['job']}, until {until} at the latest.")
    OutputPrinter(out).show(agent["command_output"])
    if len(agent["command_output"]) > MOST_COMMANDS:
        out.say((f"  Output is shown for {MOST_COMMANDS} of the {len(running):,} commands.", "dim"))


def show_notifications(out: Terminal, agent: Overview) -> None:
    messages = agent["notifications"]
    for one in out.latest("Messages from the model", messages, NOTIFICATIONS, count=False):
        out.say((f"  {format_time(one['at'])}  ", "dim"), hanging(one["text"]))


def _commands_label(commands: int, queued: int) -> str:
    if 0 < queued < commands:
        return f"Commands: {commands - queued:,} running and {queued:,} queued, such as"
    doing = "queued" if queued else "running"
    return (
        f"{commands:,} commands are {doing}, such as" if commands > 1 else f"A command is {doing}"
    )
