"""These actions only look: --list, --show, --health, --diff, --follow, --report and --memory.

Other actions print parts of what --show does, through the `show_` functions.
"""

import sys
import threading
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from datetime import UTC, datetime
from itertools import groupby, islice
from textwrap import indent
from typing import Any

from agent import Agent
from agent.cli import terminal
from agent.cli.process import has_failed
from agent.cli.terminal import MOST_COMMANDS, Terminal, colour_of, command, print_json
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
from agent.state.describe import ANSWER_TITLES, as_one_question, with_calls

POLL_SECONDS = 1
MOST_TASKS = 15
MOST_MEMBERS = 5  # of sweeps, in a long plan
MOST_FINDINGS = 10
MOST_INCIDENTS = 6
MOST_ANSWERS = 5
MOST_NOTIFICATIONS = 5
MOST_CAUSES = 10  # of stale tasks
MOST_FAILURES = 3
LAST_LINES = 5  # of a failure
Overview = dict[str, Any]  # from `Agent.show()`, or the fields of an `Outcome`
_DIFF_STYLES = {"d": "bold", "+": "green", "-": "red", "@": "cyan", "#": "yellow"}
_PRIORITY = {"in_progress": 0, "failed": 1}
_TIMED_WAITS = ("wait", "schedule", "provider")  # the detail of these stops gives the time


def agent_named(name: str | bool, args: Namespace) -> Agent:
    """Return the stored agent that an action names, wherever the flags say that it is."""
    where = {one: getattr(args, one) for one in ("dir", "user", "workspace", "temporal", "mirror")}
    return Agent(resume=name, on_event=terminal.print_notice, **where)


def do_list(args: Namespace) -> None:
    agents = [vars(agent) for agent in Agent.list(args.dir, args.mirror, user=args.user)]
    if args.json:
        print_json(agents)
    elif agents:
        _show_table(Terminal(sys.stdout), agents)
    else:
        whose, start = f" of {args.user}" if args.user else "", command(args, "--goal", "your goal")
        print(f"There is no agent{whose} in {Agent(dir=args.dir).dir}. Start one with: {start}")


def do_show(args: Namespace) -> None:
    agent, out = agent_named(args.show, args), Terminal(sys.stdout)
    if args.task is not None:
        _show_transcript(out, agent, args)
    elif args.json:
        print_json(agent.show())
    else:
        shown = agent.show()
        _show_answers(out, shown)
        _show_heading(out, shown)
        _show_work(out, shown, args)
        _show_notifications(out, shown)
        show_branch(out, shown["branch"])
        _show_needs(out, shown, args)


def do_health(args: Namespace) -> int:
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


def do_diff(args: Namespace) -> None:
    agent = agent_named(args.diff, args)
    changes, out = agent.diff(args.task, text=not args.json), Terminal(sys.stdout)
    if args.json:
        return print_json(changes)
    for change in changes:
        note = f"# {printable(one_line(change['note'], 500))}\n" if change["note"] else ""
        if out.console.is_terminal:
            lines = (note + change["diff"]).removesuffix("\n").split("\n")
            out.say(*((f"{line}\n", _DIFF_STYLES.get(line[:1], "")) for line in lines), end="")
        else:  # with its carriage returns, and in UTF-8 in any locale, so that `git apply` takes it
            sys.stdout.buffer.write((note + change["diff"]).encode())
    if left := [change["path"] for change in changes if change["diff"].startswith("#")]:
        Terminal(sys.stderr).say(f"Only in comments, which `git apply` skips: {some_of(left, 20)}.")
    if not changes:
        whose = f"task {args.task}" if args.task else agent.id
        Terminal(sys.stderr).say(f"The file history has no change by {whose}.")


def do_follow(args: Namespace) -> None:
    from agent.cli.progress import ProgressPrinter  # which --list should not wait for

    agent = agent_named(args.follow, args)
    events, out = agent.follow(), Terminal(sys.stderr if args.json else sys.stdout)
    printer = ProgressPrinter(out, lambda: agent.progress, args)
    _show_heading(out, before := agent.show())
    _show_notifications(out, before)
    if before["reason"] is None and (progress := agent.progress):
        printer.continuing(progress)
        _show_needs(out, before, args)
    output, printing = terminal.OutputPrinter(out), threading.Lock()
    output.skip(before["command_output"])

    def show_output() -> None:
        with printing:
            output.show(agent.command_output() if agent.progress else [])

    with terminal.polling(show_output, POLL_SECONDS):
        for event in events:
            with printing:
                if args.json:
                    print(event.model_dump_json(), flush=True)
                else:
                    printer(event)
                output.latest_job = None
            if has_failed(sys.stdout):  # as in `--follow | head`
                return
    after = agent.show()
    out.say((f"It is not running: {after['status']}.", "bold"))
    _show_needs(out, after, args)


def do_report(args: Namespace) -> None:
    agent = agent_named(args.report, args)
    path = agent.report()
    if args.json:
        print_json({"id": agent.id, "path": path})
    else:
        Terminal(sys.stdout).say(str(path))


def do_memory(args: Namespace) -> None:
    from agent import Memory  # which --list should not wait for

    memory = Memory(args.dir, args.user, on_notice=terminal.print_warning)
    shown, out = memory.show(), Terminal(sys.stdout)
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


def show_answer(out: Terminal, answer: str | None, reason: str | None, longest: int) -> None:
    """Print a finished agent's answer, or the account of one that has stopped at a limit."""
    if answer and reason in ANSWER_TITLES:
        out.say((f"{ANSWER_TITLES[reason]}\n", "bold"), indent(shorten(answer, longest), "  "))


def show_warnings(out: Terminal, agent: Overview, args: Namespace) -> None:
    show_stale(out, agent["id"], agent["tasks"], args)
    for warning in agent["warnings"]:
        out.say((f"Warning: {warning}", "yellow"))


def show_branch(out: Terminal, branch: dict[str, str] | None) -> None:
    if branch:
        out.say(f"Its commits are on the branch {branch['name']}, from {branch['worktree']}.")
        out.say("  Review it: ", (branch["review"], "bold"))
        out.say("  Merge it:  ", (branch["merge"], "bold"))


def show_stale(out: Terminal, agent_id: str, tasks: list[dict[str, Any]], args: Namespace) -> None:
    """Name the stale tasks, with a line for each cause, and the command that redoes them."""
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


def show_choices(out: Terminal, agent: Overview, args: Namespace) -> None:
    """Print what a person can do about the agent's stop."""
    _show_requests(out, agent, args)
    if agent["status"] == "failed":
        _show_failures(out, agent, args)
    if agent["reason"] == "unverified":
        ways: dict[str, tuple[str, ...]] = {"Accept it as it is:": ("--resume", "--accept-changes")}
        if not any(task["stale"] for task in agent["tasks"]):  # or --redo has been suggested
            ways["See what it changed:"] = ("--diff",)
            ways["Ask for more work:"] = ("--tell", "what is missing")
            ways["Take it back:"] = ("--undo",)
        for purpose, (action, *words) in ways.items():
            out.say(f"  {purpose:<21}", (command(args, action, agent["id"], *words), "bold"))


def past_the_limit(agent: Overview) -> list[str]:
    """List the flags that lift the deadline, or double the budget, at which an agent has paused."""
    limits = agent["limits"].items() if agent["reason"] == "budget" else ()
    for flag, most in limits:
        if flag in agent["detail"]:
            return [flag, f"{2 * most:.15g}"]
    return ["--until", "off"] if agent["reason"] == "deadline" else []


def show_continuation(out: Terminal, agent: Overview, args: Namespace) -> None:
    lead, flags = "Continue with: ", ["--resume", agent["id"], *past_the_limit(agent)]
    if agent["left_to_workers"] and agent["status"] != "crashed":
        lead = "It is left to a worker. Without one, continue with: "
    elif agent["has_workers"] and agent["reason"] in ("approval", "question"):
        lead = "Once it is answered, a worker goes on. Without one, continue with: "
    elif agent["has_workers"]:
        flags.insert(0, "--queue")
    out.say(lead, (command(args, *flags), "bold"))


def _show_table(out: Terminal, agents: list[dict[str, Any]]) -> None:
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
        age = format_duration((now - agent["updated_at"]).total_seconds())
        tasks = f"{agent['tasks_done']}/{agent['tasks_total']}{stale}"
        rows.append((agent["id"], age, status, tasks, agent["goal"] or agent["detail"]))
    widths = [max(len(row[column]) for row in rows) + 2 for column in range(4)]
    budget = max(out.console.width - sum(widths), 20) if out.console.is_terminal else 200
    parts: list[tuple[str, str]] = []
    colours = (("", "", colour_of(agent["status"]), "") for agent in agents)
    for row, styles in zip(rows, [("bold",) * 4, *colours], strict=True):
        parts += zip(map(str.ljust, row, widths), styles, strict=True)
        parts.append((one_line(row[4], budget) + "\n", styles[0]))
    out.say(*parts, end="")


def _show_heading(out: Terminal, agent: Overview) -> None:
    ago = format_duration((datetime.now(UTC) - agent["updated_at"]).total_seconds())
    reason = f" ({agent['reason']})" if agent["reason"] not in (None, "done") else ""
    status = (agent["status"] + reason, f"bold {colour_of(agent['status'])}")
    cycle = f", in cycle {agent['cycle']}" if agent["cycle"] else ""
    limits = "".join(f"; {flag} {limit:,.10g}" for flag, limit in agent["limits"].items())
    out.field("Agent", agent["id"], ": ", status, f", last active {ago} ago")
    for place, goal in enumerate(agent["goals"]):
        unplanned = " (not planned yet)" if place >= agent["goals_planned"] else ""
        out.field("Goal", one_line(goal, 300), (unplanned, "yellow"))
    for text in agent["directions"][-3:]:
        out.field("Told", one_line(text, 300))
    out.field("Progress", f"{agent['tasks_done']} of {agent['tasks_total']} tasks done{cycle}")
    if agent["model"]:
        out.field("Spend", f"{format_spend(agent['usage'])}, on {agent['model']}", (limits, "dim"))


def _show_answers(out: Terminal, agent: Overview) -> None:
    if not agent["cycle"]:
        show_answer(out, agent["answer"], agent["reason"], 4000)
        for one in agent["evidence"] if agent["status"] == "completed" else ():
            out.say((f"  Checked in {one['step']}: {one['call']}", "dim"))
    if answers := agent["answers"][::-1][:MOST_ANSWERS]:
        out.say(("Answers of the latest cycles", "bold"))
    for one in answers:
        lead = (f"  {one['cycle']}, {format_time(one['at'])}  ", "dim")
        fault = f"{one['fault']} " if one["fault"] else ""
        out.say(lead, (fault, "red"), one_line(one["answer"], 500))
        for warning in one["warnings"]:
            out.say((f"    Warning: {warning}", "yellow"))
    if answers or (agent["answer"] and agent["reason"] in ANSWER_TITLES):
        out.say()


def _show_work(out: Terminal, agent: Overview, args: Namespace) -> None:
    tasks, width = agent["tasks"], max(out.console.width, 60) if out.console.is_terminal else 200
    if tasks:
        out.say(("\nTasks", "bold"))
    members = defaultdict(list)
    for task in tasks:
        members[task["parent"]].append(task["status"])
    top_level = [task for task in tasks if not task["parent"]]
    for task in (shown := _most_relevant(tasks)):
        inset = "  " if task["parent"] else ""
        status = (f"  {task['status']:<12}", colour_of(task["status"]))
        out.say(status, inset, one_line(f"{task['id']}: {task['description']}", width - 17))
        unfinished = task["id"] in members and task["status"] in ("pending", "in_progress")
        if said := tally(members[task["id"]]) if unfinished else task["result"]:
            out.say((f"{'':14}{inset}{one_line(said, width - 17)}", "dim"))
    seen = Counter(task["status"] for task in shown if not task["parent"])
    if hidden := Counter(task["status"] for task in top_level) - seen:
        out.say(f"  and {', '.join(f'{count:,} {status}' for status, count in hidden.items())}")
    findings = list(agent["findings"].items())
    for key, finding in out.latest("Findings", findings, MOST_FINDINGS, count=True):
        out.say((f"  {one_line(key, 60)}: ", "cyan"), one_line(as_text(finding["value"]), 200))
        if finding["step"]:
            origin = f"{finding['task_id']}, step {finding['step']}"
            if (source := finding["source"]) and source["has_value"]:
                origin += f", from {source['step']} {source['call']}"
            out.say((f"    {origin}", "dim"))
    for title, key in (("Changes to the plan", "revisions"), ("Stops and recoveries", "incidents")):
        for one in out.latest(title, agent[key], MOST_INCIDENTS, count=False):
            out.say((f"  {format_time(one['at'])}  ", "dim"), one_line(one["text"], 300))
    if tasks:
        out.say((f"\nA transcript: {command(args, '--show', agent['id'], '--task', 'ID')}", "dim"))


def _most_relevant(tasks: list[Overview]) -> list[Overview]:
    """Choose the tasks that are running or failed, then those nearest the first pending one."""
    few = len(tasks) <= MOST_TASKS
    notable = (t for t in tasks if t["parent"] and (few or t["status"] in _PRIORITY))
    members = {task["id"] for task in islice(notable, MOST_TASKS if few else MOST_MEMBERS)}
    top_level = [task for task in tasks if not task["parent"]]
    pending = (place for place, task in enumerate(top_level) if task["status"] == "pending")
    front = next(pending, len(top_level))

    def priority(place: int) -> tuple[int, int]:
        return _PRIORITY.get(top_level[place]["status"], 2), abs(place - front)

    places = sorted(range(len(top_level)), key=priority)[:MOST_TASKS]
    names = {top_level[place]["id"] for place in places}
    return [t for t in tasks if t["id"] in names or (t["id"] in members and t["parent"] in names)]


def _show_transcript(out: Terminal, agent: Agent, args: Namespace) -> None:
    entries, separator = agent.transcript(args.task), "["
    for entry in entries:  # one at a time: a long task's can be hundreds of megabytes
        if args.json:
            print(separator, terminal.as_json(entry))
        else:
            step = f", step {entry['step']}" if entry["step"] else ""
            out.say((f"{entry['role']} ", "bold cyan"), (format_time(entry["at"]) + step, "dim"))
            out.say(indent(with_calls(entry["content"], entry["calls"]), "  "))
        separator = ","
    if args.json:
        print("[]" if separator == "[" else "]")
    elif separator == "[":
        out.say(f"Task {args.task} has no transcript yet.")


def _show_needs(out: Terminal, agent: Overview, args: Namespace) -> None:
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


def _show_notifications(out: Terminal, agent: Overview) -> None:
    messages = agent["notifications"]
    for one in out.latest("Messages from the model", messages, MOST_NOTIFICATIONS, count=False):
        out.say((f"  {format_time(one['at'])}  ", "dim"), terminal.hanging(one["text"]))


def _show_commands(out: Terminal, agent: Overview) -> None:
    if running := agent["commands"]:
        count, queued = len(running), agent["commands_queued"]
        doing = "queued" if queued else "running"
        label = f"{count:,} commands are {doing}, such as" if count > 1 else f"A command is {doing}"
        if 0 < queued < count:
            label = f"Commands: {count - queued:,} running and {queued:,} queued, such as"
        out.say(f"\n{label}: ", one_line(running[0], 200))
    waiting = dict.fromkeys(agent["job_ids_queued"])
    started = [one for one in agent["job_ids"] if one not in waiting]
    for doing, ids in (("running", started), ("queued", list(waiting))):
        if ids:
            out.say(f"Cluster jobs {doing}: {some_of(ids, 20)}")
    if background := agent["background"]:
        out.say(f"In the background: {some_of((one['job'] for one in background), 10)}")
    for one in [one for one in background if one["awaited_until"]][:MOST_COMMANDS]:
        name, until = one_line(one["task_id"], 40), format_time(one["awaited_until"])
        out.say(f"Task {name} is waiting for {one['job']}, until {until} at the latest.")
    terminal.OutputPrinter(out).show(agent["command_output"])
    if len(agent["command_output"]) > MOST_COMMANDS:
        out.say((f"  Output is shown for {MOST_COMMANDS} of the {len(running):,} commands.", "dim"))


def _show_failures(out: Terminal, agent: Overview, args: Namespace) -> None:
    agent_id, failed = agent["id"], [task for task in agent["tasks"] if task["blocks"]]
    for task in (top_level := [task for task in failed if not task["parent"]])[:MOST_FAILURES]:
        member = next((one for one in failed if one["parent"] == task["id"]), None)
        for one in filter(None, (task, member)):
            out.say((f"{one['id']} failed:", "red"))
            for line in (one["result"] or "").strip().split("\n")[-LAST_LINES:]:
                out.say(terminal.MARGIN + one_line(line, 300))
    if (more := len(top_level) - MOST_FAILURES) > 0:
        out.say(f"{command(args, '--report', agent_id)} has {counted(more, 'more failure')}.")
    if top_level:
        name = top_level[0]["id"]
        out.say(f"Resuming retries it. To go on without {name}, or to steer a model first:")
        out.say("  ", (command(args, "--skip", agent_id, name), "bold"))
        for one in [task for task in failed if task["parent"] == name][:1]:
            out.say("  ", (command(args, "--skip", agent_id, one["id"]), "bold"), "  # one item")
        out.say("  ", (command(args, "--tell", agent_id, "your advice"), "bold"))


def _show_requests(out: Terminal, agent: Overview, args: Namespace) -> None:
    """Print each request with the commands that answer it later."""
    requests = agent["requests"]
    if joint := as_one_question(requests):
        hint = "Give --request one number to rule on that alone; --show --json has them all."
        numbers = _as_ranges(request["number"] for request in requests)
        requests = [requests[0] | {"question": f"{joint}\n{hint}", "number": numbers}]
    for request in requests:
        which = ("--request", str(request["number"]))  # so that the line can answer nothing else
        out.say(request["question"])
        if request["kind"] == "question":
            answer = command(args, "--tell", agent["id"], "your answer", *which)
            out.say("  Answer: ", (answer, "bold"))
        else:
            out.say("  Yes: ", (command(args, "--approve", agent["id"], *which), "bold"))
            out.say("  No:  ", (command(args, "--deny", agent["id"], *which), "bold"))
    if any(request["sandbox_would_do"] for request in agent["requests"]):
        out.say((terminal.SANDBOX_HINT, "dim"))


def _as_ranges(numbers: Iterable[int]) -> str:
    """Write numbers in the form `3-6,9`."""
    runs = groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    ranges = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{one[0]}-{one[-1]}" if one[1:] else str(one[0]) for one in ranges)
