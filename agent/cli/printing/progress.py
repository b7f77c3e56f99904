"""Prints a run's events, a line or two for each. A sweep's members are only counted."""

import os
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from agent import Progress
from agent.cli.printing.live_status import LiveStatus
from agent.cli.printing.stale import show_stale
from agent.cli.printing.terminal import STATUS_COLOURS, Part, Terminal, print_warning
from agent.cli.printing.text import hanging
from agent.state import events as ev
from agent.state.clean import one_line, shorten
from agent.state.context_files import AGENTS_FILE
from agent.state.notices import call_line, describe, notice_in
from agent.state.words import counted, some_of, tally

TALLY_SECONDS, MOST_FAILURES, MOST_CONTINUING = 5, 10, 8


class ProgressPrinter:
    def __init__(
        self,
        terminal: Terminal,
        progress: Callable[[], Progress | None],
        args: Namespace,
        *,
        following: bool = False,
    ) -> None:
        self._terminal, self._progress, self._args = terminal, progress, args
        self._is_following = following
        self.status = LiveStatus(terminal.console, progress)
        self._say = terminal.say
        self._tallied_at, self._failures = time.monotonic(), Counter[str]()
        self._planner_calls: dict[str, str] = {}  # of its latest reply, by id
        self.has_named_the_sandbox = False  # a prompt for approval does, once
        self.provider: str | None = None  # known once the banner is drawn
        self.asked_for_mock = False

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

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Print nothing while the user types."""
        self.status.hide()
        try:
            with self._terminal.held():
                yield
        finally:
            self.status.show()

    def continuing(self, now: Progress) -> None:
        active = filter(None, map(now.task, now.active()))
        for task in [task for task in active if not task["parent"]][:MOST_CONTINUING]:
            self._heading(now, task, " (continuing)")

    def _describe(self, event: ev.Event, lead: Part) -> None:
        for remark in describe(event):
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
            case ev.ApprovalAsked(request=request) if self._is_following:
                self._say(("  Waiting for you: ", "yellow"), one_line(request.question, 300))
            case ev.Answered(approved=approved, mail_id=sent) if sent or self._is_following:
                answer = event.reason if approved and event.reason else "yes" if approved else "no"
                subject = one_line(event.subject or event.question, 100)
                self._say(f"  {subject}: ", (answer[:300], "bold"))
            case _:
                self._describe(event, "  " if isinstance(event, ev.BackgroundClosed) else "")

    def _task_event(self, event: ev.Event, now: Progress, task: dict[str, Any]) -> None:
        is_alone = now.parallel == 1 and not task["parent"]
        lead = ("  " if is_alone else f"  {one_line(task['id'], 40)}: ", "dim")
        match event:
            case ev.TaskStarted():
                self._heading(now, task, "")
            case ev.TaskFinished(status=status, result=result):
                shown = hanging(shorten(result, 600))
                colour = STATUS_COLOURS.get(status, "red")
                self._say(lead, (status, colour), f": {shown}" if shown else "")
            case ev.CallAbandoned(name=name, began=True) if self._is_following:
                self._say(lead, (f"{name} was cut off.", "yellow"))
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
        if event.connection:
            self.provider, self.asked_for_mock = event.connection.provider, bool(event.options.mock)
        tasks = now.tasks()
        for label, value in _banner_fields(event, now, tasks):
            self._terminal.field(label, value)
        for change in event.changes:
            self._say((change, "yellow"))
        if not now.finished:  # or the run ends at once, and says it then
            show_stale(self._terminal, now.id, tasks, self._args)
        self.continuing(now)

    def _heading(self, now: Progress, task: dict[str, Any], remark: str) -> None:
        place = f"[{now.position(task['id'])}/{now.tasks_total}] "
        name = f"{one_line(task['id'], 40)}: " if now.parallel > 1 else ""
        self._say((f"{place}{name}{one_line(task['description'], 300)}", "bold"), remark)


def print_notice(event: ev.Event) -> None:
    """Print an event's warning. This is the `on_event` of actions that run no task."""
    if note := notice_in(event):
        print_warning(note)


def _is_always_shown(event: ev.Event) -> bool:
    """Nothing is repeated silently, and no message is lost, however large the sweep."""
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
    if options.workspace != os.path.realpath(os.curdir):
        yield "Works in", options.workspace
    if connection and (context := _context_in(event)):
        yield "Context", context
    if options.has_sandbox:
        writable = ", ".join(("the workspace", *options.writable))
        rules = f"{'with the' if options.network else 'no'} network; writes to {writable}"
        scope = "" if options.sandbox else "; for the model's commands and checks"
        yield "Sandbox", rules + scope
    if options.edit:
        yield "To edit", some_of(options.edit, 10)
    if options.protect:
        yield "Protected", some_of(options.protect, 10)
    if not options.history:
        yield "History", "off, so changes to files cannot be undone"
    for limit in now.limits:
        if connection or limit.flag == "--max-jobs":
            most, used = limit.format(limit.most), limit.format(limit.used)
            yield "Limit", f"{most} ({limit.flag}); {used} used"


def _context_in(event: ev.RunStarted) -> str:
    files = event.context_files
    added = files.instructions and f"{AGENTS_FILE} added to the instructions"
    listed = f"{counted(len(files.skills), 'skill')} listed" if files.skills else ""
    return "; ".join(filter(None, (added, listed)))
