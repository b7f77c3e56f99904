"""These actions run or queue agents: --goal, --plan, --resume and --worker."""

import gc
import sys
from argparse import Namespace
from datetime import datetime
from textwrap import indent
from typing import TextIO

from agent import Agent, Outcome, Pause
from agent.cli import terminal
from agent.cli.process import Process, Signals, notify_failure, reserve_stdout
from agent.cli.progress import ProgressPrinter
from agent.cli.status import past_the_limit, show_answer, show_branch, show_choices, show_warnings
from agent.cli.terminal import Part, Terminal, as_json, colour_of, command, keywords_for, print_json
from agent.common.text import as_text, one_line, shorten

LONGEST_ANSWER = 20_000
MOST_SHOWN = 40  # results and findings; the report has them all


def main(args: Namespace, process: Process) -> int:
    if not (args.worker or args.queue):
        Agent.serve_one_user()
    gc.freeze()  # our imports live to the end, so collections can skip them, at exit too
    out, errors = reserve_stdout(), Terminal(sys.stderr)  # what a tool prints is no result
    try:
        return (_work if args.worker else _run)(args, process.signals, out, errors)
    finally:
        process.waits_for_tools = not Agent.has_abandoned_calls()


def _run(args: Namespace, signals: Signals, out: TextIO, errors: Terminal) -> int:
    """Run or queue an agent, and say how it ended and what continues it."""
    progress = ProgressPrinter(errors, lambda: agent.progress, args)
    on_request = progress.ask if terminal.is_interactive() else None
    try:
        agent: Agent = Agent(
            **keywords_for(Agent, args), on_event=progress, on_request=on_request, ask_ahead=True
        )
    except Exception as error:
        notify_failure(error, args)
        raise
    signals.forward_to(agent.interrupt)
    if args.queue:
        return _queue(agent, args, signals, out, errors)
    with progress.status.shown(agent.command_output):
        outcome = agent.run(asked_at=signals.began_at)
    if outcome.status == "interrupted":  # by --stop too, which sends no signal
        signals.note_stop()
    if args.json:
        print_json(vars(outcome), file=out)
    elif outcome.report:
        _show_results(Terminal(out), outcome)
    _show_ending(errors, agent, outcome, args)
    started = progress.started
    if started and started.connection and started.connection.provider == "mock":
        resume = command(args, "--resume", outcome.id or "")
        switch = f"{resume} --provider NAME" if started.options.mock else resume
        advice = f"set OPENAI_API_KEY, FIRST_API_KEY or OLLAMA_MODEL, and then: {switch}"
        errors.say((f"The mock is no language model. For a real one, {advice}", "yellow"))
    return outcome.exit_code


def _show_results(out: Terminal, outcome: Outcome) -> None:
    show_answer(out, outcome.answer, outcome.reason, LONGEST_ANSWER)
    ended = [task for task in outcome.tasks if task["result"] is not None]
    ended = [task for task in ended if task["role"] != "delegate"]  # its caller has used its result
    if outcome.status == "completed" and [task["result"] for task in ended] == [outcome.answer]:
        ended = []
    if len(ended) > MOST_SHOWN:  # a sweep's own result stands for those of its members
        ended = [task for task in ended if not task["parent"]]
    sweeps = {task["parent"] for task in outcome.tasks}  # their descriptions are only templates
    names = (task["id"] if task["id"] in sweeps else task["description"] for task in ended)
    results = [
        (f"{one_line(name, 100)} ({task['status']})", task["result"])
        for name, task in zip(names, ended, strict=True)
    ]
    findings = [(key, as_text(value)) for key, value in outcome.findings.items()]
    for title, entries in (("Results", results), ("Findings", findings)):
        for name, text in out.latest(title, entries, MOST_SHOWN, count=True):
            out.say((f"  {name}", "cyan"), f"\n{indent(shorten(text, 4000), '    ')}".rstrip())
    out.say(("\nReport: ", "bold"), str(outcome.report))


def _show_ending(errors: Terminal, agent: Agent, outcome: Outcome, args: Namespace) -> None:
    if outcome.id is None:
        start = f" Start one with: {command(args, '--goal', 'your goal')}"
        return errors.say(outcome.detail, start if outcome.reason == "nothing" else "")
    show_warnings(errors, vars(outcome), args)
    show_branch(errors, outcome.branch)
    if outcome.status == "completed":
        return errors.say((f"Completed: {outcome.id}", "bold green"))
    title = (f"{outcome.status.capitalize()} ({outcome.reason}). ", "bold yellow")
    saved = "Checkpoint saved. " if outcome.status == "interrupted" else ""
    errors.say(title, saved, "" if outcome.reason in ("approval", "question") else outcome.detail)
    show_choices(errors, vars(outcome), args)
    if outcome.reason != "unverified":
        lifted = past_the_limit(agent.show()) if outcome.reason in ("budget", "deadline") else ()
        errors.say("Continue with: ", (command(args, "--resume", outcome.id, *lifted), "bold"))
    return None


def _queue(agent: Agent, args: Namespace, signals: Signals, out: TextIO, errors: Terminal) -> int:
    """Store an agent for a worker, and print its id."""
    trouble = None
    try:
        agent.submit(asked_at=signals.began_at)
    except Pause as pause:
        if pause.reason == "stopped" and signals.first:
            errors.say(str(pause))
            return 128 + signals.first
        if pause.reason != "temporal":
            raise
        trouble = pause  # it is stored all the same, so its id is needed
    shown = agent.show()
    if args.json:
        print_json({name: shown[name] for name in ("id", "status", "reason", "detail")}, file=out)
    else:
        print(agent.id, file=out, flush=True)
    if trouble:
        raise trouble
    if args.notify:
        errors.say("The URL of --notify is a secret, and was not stored. Give it to the worker.")
    if shown["reason"] != "queued":
        errors.say(f"It is {shown['status']}.")
        return 0
    where = ["--temporal", shown["temporal"]] if shown["temporal"] else []
    if where and shown["mirror"]:
        where += ["--mirror", shown["mirror"]]
    errors.say("Queued. A worker runs it: ", (command(args, "--worker", *where), "bold"))
    return 0


def _work(args: Namespace, signals: Signals, out: TextIO, errors: Terminal) -> int:
    """Run every agent that can go on, and print a line for the end of each run."""
    from agent import Worker  # which a single run should not wait for

    def say(*parts: Part) -> None:
        errors.say((f"{datetime.now():%Y-%m-%d %H:%M:%S} ", "dim"), *parts)

    def notice(text: str) -> None:
        say(terminal.hanging(text))

    def show(outcome: Outcome) -> None:
        if args.json:
            fields = ("id", "status", "reason", "detail", "wake_at", "answer", "warnings")
            print(as_json({name: getattr(outcome, name) for name in fields}), file=out, flush=True)
        text = outcome.answer if outcome.status == "completed" else outcome.detail
        say(
            f"{outcome.id}: ",
            (f"{outcome.status} ({outcome.reason})", colour_of(outcome.status)),
            f". {one_line(text or '', 600)}".rstrip(),
        )
        for warning in outcome.warnings:
            say((f"{outcome.id}: Warning: {one_line(warning, 300)}", "yellow"))

    try:
        worker = Worker(**keywords_for(Worker, args), on_outcome=show, on_notice=notice)
        signals.forward_to(worker.interrupt)
        code = worker.run()
    except Exception as error:
        notify_failure(error, args)
        raise
    if code > 128:
        errors.say("Stopped. The agents that were running are queued for the next worker.")
    return code
