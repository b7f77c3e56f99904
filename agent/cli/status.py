"""The actions that only look: --list, --health, --diff, --follow, --report and --memory."""

import sys
import threading
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import asdict
from datetime import UTC, datetime
from itertools import islice
from textwrap import indent
from typing import Any

from agent import Agent
from agent.cli.process import has_failed
from agent.cli.progress import ProgressPrinter, print_notice
from agent.cli.terminal import (
    MARGIN,
    MOST_COMMANDS,
    STATUS_COLOURS,
    OutputPrinter,
    Terminal,
    as_json,
    command,
    hanging,
    polling,
    print_json,
    print_warning,
    show_requests,
    show_stale,
)
from agent.common.text import (
    as_text,
    counted,
    format_spend,
    one_line,
    printable,
    shorten,
    some_of,
    tally,
)
from agent.common.times import format_duration, format_time
from agent.state.describe import with_calls

POLL_SECONDS = 1
_DIFF_STYLES = {"d": "bold", "+": "green", "-": "red", "@": "cyan", "#": "yellow"}
TASKS, MEMBERS, FINDINGS, INCIDENTS, ANSWERS = 15, 5, 10, 6, 5
_PRIORITY = {"in_progress": 0, "failed": 1}
Overview = dict[str, Any]
NOTIFICATIONS = 5
_TIMED_WAITS = ("wait", "schedule", "provider")  # the detail of these stops gives the time
MOST_FAILURES, LAST_LINES = 3, 5
_TITLES = {"done": "Answer", "unverified": "Answer, unverified"}  # by the reason of a stop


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
    budget = max(out.console.width - sum(widths), 20) if out.console.is_terminal else 200
    parts: list[tuple[str, str]] = []
    colours = (("", "", STATUS_COLOURS.get(agent["status"], "red"), "") for agent in agents)
    for row, styles in zip(rows, [("bold",) * 4, *colours], strict=True):
        parts += zip(map(str.ljust, row, widths), styles, strict=True)
        parts.append((one_line(row[4], budget) + "\n", styles[0]))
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


# MERGED: --show: what an agent needs, what it cost and what it did.


def show(args: Namespace) -> int:
    agent, out = open_agent(args.show, args), Terminal(sys.stdout)
    if args.task is not None:
        _transcript(out, agent, args)
    elif args.json:
        print_json(agent.show())
    else:
        shown = agent.show()
        _answers(out, shown)
        show_heading(out, shown)
        _work(out, shown, args)
        show_notifications(out, shown)
        show_needs(out, shown, args)
    return 0


def _answers(out: Terminal, agent: Overview) -> None:
    if not agent["cycle"]:
        show_answer(out, agent["answer"], agent["reason"], 4000)
        for one in agent["evidence"] if agent["status"] == "completed" else ():
            out.say((f"  Checked in {one['step']}: {one['call']}", "dim"))
    if answers := agent["answers"][::-1][:ANSWERS]:
        out.say(("Answers of the latest cycles", "bold"))
    for one in answers:
        lead = (f"  {one['cycle']}, {format_time(one['at'])}  ", "dim")
        fault = f"{one['fault']} " if one["fault"] else ""
        out.say(lead, (fault, "red"), one_line(one["answer"], 500))
        for warning in one["warnings"]:
            out.say((f"    Warning: {warning}", "yellow"))
    if answers or (agent["answer"] and agent["reason"] in ("done", "unverified")):
        out.say()


def _work(out: Terminal, agent: Overview, args: Namespace) -> None:
    tasks, width = agent["tasks"], max(out.console.width, 60) if out.console.is_terminal else 200
    if tasks:
        out.say(("\nTasks", "bold"))
    members = defaultdict(list)
    for task in tasks:
        members[task["parent"]].append(task["status"])
    top_level = [task for task in tasks if not task["parent"]]
    for task in (shown := _most_relevant(tasks)):
        inset = "  " if task["parent"] else ""
        status = (f"  {task['status']:<12}", STATUS_COLOURS.get(task["status"], "red"))
        out.say(status, inset, one_line(f"{task['id']}: {task['description']}", width - 17))
        unfinished = task["id"] in members and task["status"] in ("pending", "in_progress")
        if said := tally(members[task["id"]]) if unfinished else task["result"]:
            out.say((f"{'':14}{inset}{one_line(said, width - 17)}", "dim"))
    seen = Counter(task["status"] for task in shown if not task["parent"])
    if hidden := Counter(task["status"] for task in top_level) - seen:
        out.say(f"  and {', '.join(f'{count:,} {status}' for status, count in hidden.items())}")
    findings = list(agent["findings"].items())
    for key, finding in out.latest("Findings", findings, FINDINGS, count=True):
        out.say((f"  {one_line(key, 60)}: ", "cyan"), one_line(as_text(finding["value"]), 200))
        if finding["step"]:
            origin = f"{finding['task_id']}, step {finding['step']}"
            if (source := finding["source"]) and source["has_value"]:
                origin += f", from {source['step']} {source['call']}"
            out.say((f"    {origin}", "dim"))
    for title, key in (("Changes to the plan", "revisions"), ("Stops and recoveries", "incidents")):
        for one in out.latest(title, agent[key], INCIDENTS, count=False):
            out.say((f"  {format_time(one['at'])}  ", "dim"), one_line(one["text"], 300))
    if tasks:
        out.say((f"\nA transcript: {command(args, '--show', agent['id'], '--task', 'ID')}", "dim"))


def _most_relevant(tasks: list[Overview]) -> list[Overview]:
    """Choose the tasks that are running or failed, then those nearest the first pending one."""
    few = len(tasks) <= TASKS
    notable = (t for t in tasks if t["parent"] and (few or t["status"] in _PRIORITY))
    members = {task["id"] for task in islice(notable, TASKS if few else MEMBERS)}
    top_level = [task for task in tasks if not task["parent"]]
    front = next(
        (n for n, task in enumerate(top_level) if task["status"] == "pending"), len(top_level)
    )

    def priority(place: int) -> tuple[int, int]:
        return _PRIORITY.get(top_level[place]["status"], 2), abs(place - front)

    names = {
        top_level[place]["id"] for place in sorted(range(len(top_level)), key=priority)[:TASKS]
    }
    return [t for t in tasks if t["id"] in names or (t["id"] in members and t["parent"] in names)]


def _transcript(out: Terminal, agent: Agent, args: Namespace) -> None:
    entries, separator = agent.transcript(args.task), "["
    for entry in entries:  # one at a time: a long task's can be hundreds of megabytes
        if args.json:
            print(separator, as_json(entry))
        else:
            step = f", step {entry['step']}" if entry["step"] else ""
            out.say((f"{entry['role']} ", "bold cyan"), (format_time(entry["at"]) + step, "dim"))
            out.say(indent(with_calls(entry["content"], entry["calls"]), "  "))
        separator = ","
    if args.json:
        print("[]" if separator == "[" else "]")
    elif separator == "[":
        out.say(f"Task {args.task} has no transcript yet.")


# MERGED: The parts of `Agent.show()` that --show and --follow both print.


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


# MERGED: The answer, and for a failed run its cause and the commands that continue it.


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
