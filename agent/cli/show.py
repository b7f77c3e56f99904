"""--show: what an agent needs, what it cost and what it did."""

import sys
from argparse import Namespace
from collections import Counter, defaultdict
from itertools import islice
from textwrap import indent

from agent import Agent
from agent.cli.printing.answer import show_answer
from agent.cli.printing.overview import Overview, show_heading, show_needs, show_notifications
from agent.cli.printing.terminal import STATUS_COLOURS, Terminal
from agent.cli.printing.text import as_json, command, print_json
from agent.cli.status import open_agent
from agent.state.clean import as_text, one_line
from agent.state.durations import format_time
from agent.state.notices import with_calls
from agent.state.words import tally

TASKS, MEMBERS, FINDINGS, INCIDENTS, ANSWERS = 15, 5, 10, 6, 5
_PRIORITY = {"in_progress": 0, "failed": 1}


def main(args: Namespace) -> int:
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
