"""A run's progress is a line or two for each event, a live status, and prompts for answers."""

import asyncio
import os
import sys
import termios
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

from agent import Answer, Progress
from agent.cli.status import show_stale
from agent.cli.terminal import (
    MARGIN,
    SANDBOX_HINT,
    LastLines,
    Part,
    Terminal,
    colour_of,
    hanging,
    polling,
    styled,
)
from agent.common.text import counted, one_line, shorten, some_of, tally
from agent.common.times import format_duration, format_time
from agent.state import events as ev
from agent.state.describe import call_line, describe, notice_in
from agent.state.model import AGENTS_FILE

TALLY_SECONDS = 5
POLL_SECONDS = 0.5
MOST_FAILURES = 10  # shown for each sweep
MOST_ROWS = 8  # of tasks at work
MOST_LINES = 3  # of their output


class ProgressPrinter:
    """The printer shows a run's events, and only counts those of a sweep's members."""

    def __init__(
        self, terminal: Terminal, progress: Callable[[], Progress | None], args: Namespace
    ) -> None:
        self._terminal, self._progress, self._args = terminal, progress, args
        self.status = _LiveStatus(terminal.console, progress)
        self._say = terminal.say
        self._tallied_at, self._failures = time.monotonic(), Counter[str]()
        self._planner_calls: dict[str, str] = {}  # of its latest reply, by id
        self._headed = ""  # the task whose heading was printed last
        self._has_named_the_sandbox = False  # a prompt for approval does, once
        self.started: ev.RunStarted | None = None

    def __call__(self, event: ev.Event) -> None:
        if note := notice_in(event):
            self._say((note, "yellow"))
        elif isinstance(event, ev.PlanChange):  # its text names the task
            self._describe(event, "  ")
        elif now := self._progress():
            subject = event.message if isinstance(event, ev.Replied) else event
            task = now.task(getattr(subject, "task_id", None) or "")
            if task is None:
                self._agent_event(event, now)
            elif not task["parent"] or _is_always_shown(event):
                self._task_event(event, now, task)
            elif isinstance(event, ev.TaskFinished | ev.TaskRetried):
                self._member_ended(event, now, task)

    async def ask(self, request: dict[str, Any]) -> Answer | None:
        """Ask for an answer, and print no progress while the user types."""
        prompt = Terminal(sys.stderr)  # ours holds back what it is given
        self.status.hide()
        try:
            with self._terminal.held():
                if request["sandbox_would_do"] and not self._has_named_the_sandbox:
                    self._has_named_the_sandbox = True
                    prompt.say((SANDBOX_HINT, "dim"))
                return await answer_on(prompt, request)
        finally:
            self.status.show()

    def continuing(self, now: Progress) -> None:
        active = filter(None, map(now.task, now.active()))
        for task in [task for task in active if not task["parent"]][:MOST_ROWS]:
            self._heading(now, task, " (continuing)")

    def _describe(self, event: ev.Event, lead: Part) -> None:
        for remark in describe(event, looking_on=bool(self._args.follow)):
            self._say(lead, (hanging(remark.brief), remark.style))

    def _agent_event(self, event: ev.Event, now: Progress) -> None:
        match event:
            case ev.RunStarted():
                self._banner(event, now)
            case ev.Replied(message=message):
                self._planner_calls = {c.id: call_line(c.name, c.arguments) for c in message.calls}
            case ev.Looked(call_id=call_id, name=name):
                self._say((f"Before planning: {self._planner_calls.get(call_id, name)}", "dim"))
            case ev.CycleStarted(late=late):
                self._failures.clear()
                lateness = f", {late} late; it stands for any that were missed" if late else ""
                self._say((f"Cycle {now.cycle}", "bold"), lateness)
            case ev.ApprovalAsked() | ev.Answered() | ev.BackgroundClosed():
                self._describe(event, "  ")
            case _:
                self._describe(event, "")

    def _task_event(self, event: ev.Event, now: Progress, task: dict[str, Any]) -> None:
        is_alone = now.parallel == 1 and not task["parent"]
        lead = ("  " if is_alone else f"  {one_line(task['id'], 40)}: ", "dim")
        match event:
            case ev.TaskStarted():
                self._heading(now, task, "")
            case ev.TaskFinished(status=status, result=result):
                shown = hanging(shorten(result, 600))
                self._say(lead, (status, colour_of(status)), f": {shown}" if shown else "")
            case ev.Replied() if is_alone and self._headed != task["id"]:  # as after a delegate
                self._heading(now, task, " (continuing)")
        self._describe(event, lead)

    def _member_ended(
        self, event: ev.TaskFinished | ev.TaskRetried, now: Progress, task: dict[str, Any]
    ) -> None:
        sweep = task["parent"]
        if isinstance(event, ev.TaskRetried) or event.status == "failed":
            self._failures[sweep] += 1
            if self._failures[sweep] <= MOST_FAILURES:
                self._task_event(event, now, task)
        if time.monotonic() - self._tallied_at >= TALLY_SECONDS:
            self._tallied_at = time.monotonic()
            self._say((f"  {sweep}: {tally(now.counts(sweep))}", "dim"))

    def _banner(self, event: ev.RunStarted, now: Progress) -> None:
        self.started, tasks = event, now.tasks()
        for label, value in _banner_fields(event, now, tasks):
            self._terminal.field(label, value)
        for change in event.changes:
            self._say((change, "yellow"))
        if not now.finished:  # or the run ends at once, and says it then
            show_stale(self._terminal, now.id, tasks, self._args)
        self.continuing(now)

    def _heading(self, now: Progress, task: dict[str, Any], remark: str) -> None:
        self._headed = task["id"]
        place = f"[{now.position(task['id'])}/{now.tasks_total}] "
        name = f"{one_line(task['id'], 40)}: " if now.parallel > 1 else ""
        self._say((f"{place}{name}{one_line(task['description'], 300)}", "bold"), remark)


class _LiveStatus:
    """These lines at the foot of a terminal show the totals, and what each task does and prints."""

    def __init__(self, console: Console, progress: Callable[[], Progress | None]) -> None:
        self._console, self._progress, self._began = console, progress, time.monotonic()
        self._live: Live | None = None
        self._outputs: list[LastLines] = []

    @contextmanager
    def shown(self, command_output: Callable[[], list[LastLines]]) -> Iterator[None]:
        def poll() -> None:
            self._outputs = command_output() if self._progress() else []

        with polling(poll, POLL_SECONDS) if self._console.is_interactive else nullcontext():
            self.show()
            try:
                yield
            finally:
                self.hide()

    def show(self) -> None:
        if self._console.is_interactive:
            self._live = Live(
                console=self._console,
                get_renderable=self._lines,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()

    def hide(self) -> None:
        if self._live:
            with suppress(OSError):
                self._live.stop()

    def _lines(self) -> Text:
        width = self._console.width - 1
        lines = [styled((row, "dim")) for row in self._output_rows()]
        lines += [styled((one_line(row, width), "cyan")) for row in self._rows()]
        for line in lines:  # wide characters take two columns
            line.expand_tabs()
            line.truncate(width, overflow="ellipsis")
        return Text("\n").join(lines)

    def _output_rows(self) -> Iterator[str]:
        outputs = self._outputs[:MOST_ROWS]
        now = self._progress()
        is_alone = len(outputs) == 1 and now and len(now.active()) == 1
        for one in outputs:
            owner = "" if is_alone else f"{one_line(one['task_id'], 30)}: "
            name = f"{one['job']}: " if one["background"] else owner
            for line in one["last_lines"][-max(MOST_LINES // len(outputs), 1) :]:
                yield MARGIN + name + line

    def _rows(self) -> list[str]:
        elapsed = format_duration(time.monotonic() - self._began)
        if (now := self._progress()) is None:
            return [f"{elapsed} | starting"]
        spent = f"step {now.steps} | {now.tokens:,} tokens | " if now.model else ""
        done = f"{now.tasks_done:,} of {now.tasks_total:,} done | " if now.tasks_total else ""
        totals, active = f"{done}{spent}{elapsed}", now.active()
        if not active:
            return [f"{totals} | {'sleeping' if now.next_cycle_at else 'waiting for the model'}"]
        if len(active) == 1:
            return [f"{totals} | {now.activity(active[0])}"]
        rows = [f"{name} | {now.activity(name)}" for name in active[:MOST_ROWS]]
        more = [f"and {len(active) - MOST_ROWS:,} more"] if len(active) > MOST_ROWS else []
        return [*rows, *more, totals]


async def answer_on(terminal: Terminal, request: dict[str, Any]) -> Answer | None:
    """Prompt until the request is answered. Return None at the end of input."""
    is_question, scope = request["kind"] == "question", request["scope"]
    always = f", [a]lways allow {scope}" if scope else ""
    prompt = "Your answer: " if is_question else f"[y]es, [n]o (a reason may follow){always}: "
    terminal.say((request["question"], "bold yellow"))
    while line := await _read_line(terminal, prompt):
        if is_question and line.strip():
            return Answer(approved=True, reason=line.strip())
        word, _, reason = line.strip().partition(" ")
        word = word.lower().rstrip(",.:")
        if word in ("y", "yes", "n", "no") or (scope and word in ("a", "always") and not reason):
            return Answer(approved=word[0] != "n", reason=reason, always=word[0] == "a")
    return None


async def _read_line(terminal: Terminal, prompt: str) -> str:
    # Not input(): a stop, or an answer from another terminal, must be able to cancel the wait.
    loop, descriptor, readable = asyncio.get_running_loop(), sys.stdin.fileno(), asyncio.Event()
    terminal.say(prompt, end="")
    loop.add_reader(descriptor, readable.set)
    try:
        await readable.wait()
        return os.read(descriptor, 4096).decode(errors="replace")
    except OSError:
        return ""
    except asyncio.CancelledError:
        with suppress(termios.error):  # what was half typed must not answer the next request
            termios.tcflush(sys.stdin, termios.TCIFLUSH)
        terminal.say()
        raise
    finally:
        loop.remove_reader(descriptor)


def _is_always_shown(event: ev.Event) -> bool:
    """Return whether to show a sweep member's event: a message, or work that was cut off."""
    if isinstance(event, ev.CallFinished):
        return event.outcome == "unknown"
    return isinstance(event, ev.Notified | ev.CutOff | ev.CallAbandoned)


def _banner_fields(
    event: ev.RunStarted, now: Progress, tasks: list[dict[str, Any]]
) -> Iterator[tuple[str, str]]:
    options, connection = event.options, event.connection
    yield "Agent", now.id
    yield "Goal", one_line(now.goal, 300)
    done = f"{now.tasks_done} of {now.tasks_total} tasks done" if tasks else "not planned yet"
    has_members = any(task["parent"] for task in tasks)
    yield "Progress", f"{done}, with the items of sweeps" if has_members else done
    provider: str = connection.provider if connection else "none"
    if connection and provider != "mock":
        provider += f", {connection.model} at {connection.base_url}"
    yield "Provider", f"{provider} ({event.why})"
    if connection and now.window:
        yield "Window", now.window
    if options.workspace != os.path.realpath(os.curdir):
        yield "Works in", options.workspace
    if branch := options.branch:
        yield "Branch", f"{branch.name}, from commit {branch.base[:12]} of {branch.checkout}"
    files = event.context_files
    sources = ", ".join(files.sources) or AGENTS_FILE  # format 2 has none
    added = files.instructions and f"{sources} added to the instructions"
    nested = f"{some_of(files.nested)} named" if files.nested else ""
    listed = f"{counted(len(files.skills), 'skill')} listed" if files.skills else ""
    if connection and (context := "; ".join(filter(None, (added, nested, listed)))):
        yield "Context", context
    if options.has_sandbox:
        writable = ", ".join(("the workspace", *options.writable))
        network = f"{'with the' if options.network else 'no'} network"
        hosts = options.hosts and f"reaches only {some_of(options.hosts, 20)}"
        rules = f"{hosts or network}; writes to {writable}"
        scope = "" if options.sandbox else "; for the model's commands and checks"
        yield "Sandbox", rules + scope
    if options.edit:
        yield "To edit", some_of(options.edit, 10)
    if options.protect:
        yield "Protected", some_of(options.protect, 10)
    if options.hide:
        yield "Hidden", some_of(options.hide, 10)
    if not options.history:
        yield "History", "off, so changes to files cannot be undone"
    if options.until:
        yield "Until", format_time(options.until)
    for limit in now.limits:
        if connection or limit.flag == "--max-jobs":
            allowed, used = limit.format(limit.most), limit.format(limit.used)
            yield "Limit", f"{allowed} ({limit.flag}); {used} used"
