"""Prints a run's events, a line or two for each. A sweep's members are only counted."""

import os
import time
from argparse import Namespace
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from agent import Progress
from agent.cli.printing.command_output import Output
from agent.cli.printing.live_status import LiveStatus
from agent.cli.printing.stale import show_stale
from agent.cli.printing.terminal import STATUS_COLOURS, Part, Terminal, print_warning
from agent.cli.printing.text import hanging
from agent.state import events as ev
from agent.state.background import handle_of
from agent.state.clean import as_text, one_line, shorten
from agent.state.context_files import AGENTS_FILE
from agent.state.notices import notice_in
from agent.state.outline import tally
from agent.state.words import counted, some_of

TALLY_SECONDS, MOST_FAILURES, MOST_CONTINUING, MOST_HELD = 5, 10, 8, 500
ENDING_TOOLS = ("mark_task_complete", "mark_task_failed")  # the task's result is printed instead

Task = dict[str, Any]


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
        self._status = LiveStatus(terminal.console, progress)
        self._held: deque[tuple[Part, ...]] | None = None
        self._tallied_at, self._failures = time.monotonic(), Counter[str]()
        self._planner_calls: dict[str, str] = {}  # of its latest reply, by id
        self.has_named_the_sandbox = False  # a prompt for approval does, once
        self.provider: str | None = None  # known once the banner is drawn
        self.asked_for_mock = False

    def __call__(self, event: ev.Event) -> None:
        if note := notice_in(event):
            self._say((note, "yellow"))
        if isinstance(event, ev.Revision):
            return self._say((f"  {one_line(event.account, 600)}", "yellow"))
        if not (now := self._progress()):
            return None
        name = event.message.task_id if isinstance(event, ev.Replied) else None
        task = now.task(getattr(event, "task_id", name) or "")
        if task is None:
            self._agent_event(event, now)
        elif task["parent"] and not _is_always_shown(event):
            self._member_event(event, now, task, task["parent"])
        else:
            self._task_event(event, now, task)

    def live(self, command_output: Callable[[], list[Output]]) -> AbstractContextManager[None]:
        return self._status.shown(command_output)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """While the user types, output is buffered."""
        self._status.hide()
        self._held = held = deque[tuple[Part, ...]](maxlen=MOST_HELD)
        try:
            yield
        finally:
            self._held = None
            if len(held) == MOST_HELD:
                self._say(("Earlier lines are left out; --show has the whole.", "dim"))
            for parts in held:
                self._say(*parts)
            self._status.show()

    def continuing(self, now: Progress) -> None:
        active = filter(None, map(now.task, now.active()))
        for task in [task for task in active if not task["parent"]][:MOST_CONTINUING]:
            self._heading(now, task, " (continuing)")

    def _say(self, *parts: Part) -> None:
        self._terminal.say(*parts) if self._held is None else self._held.append(parts)

    def _agent_event(self, event: ev.Event, now: Progress) -> None:
        match event:
            case ev.RunStarted():
                self._banner(event, now)
            case ev.Replied(message=message):
                self._planner_calls = {c.id: call_line(c.name, c.arguments) for c in message.calls}
            case ev.Looked(call_id=call_id, name=name):
                self._say((f"Before planning: {self._planner_calls.get(call_id, name)}", "dim"))
            case ev.BackgroundClosed(note=note) if note:
                self._say((f"  {one_line(note, 600)}", "yellow"))
            case ev.Planned(tasks=tasks):
                self._say(f"Planned {counted(len(tasks), 'task')}.")
            case ev.TasksReopened(task_ids=names, revised=False):
                self._say((f"Retrying what failed: {some_of(names, 10)}", "yellow"))
            case ev.CycleEnded(fault=fault, doubts=doubts):
                colour = "red" if fault else "yellow" if doubts else "green"
                self._say((" ".join(("The cycle has ended.", *doubts, fault)).strip(), colour))
            case ev.CycleStarted(late=late):
                self._failures.clear()
                lateness = f", {late} late; it stands for any that were missed" if late else ""
                self._say((f"Cycle {now.cycle}", "bold"), lateness)
            case ev.ApprovalAsked(request=request) if self._is_following:
                self._say(("  Waiting for you: ", "yellow"), one_line(request.question, 300))
            case ev.Answered(approved=approved, mail_id=sent) if sent or self._is_following:
                answer = event.reason if approved and event.reason else "yes" if approved else "no"
                self._say(
                    f"  {one_line(event.subject or event.question, 100)}: ", (answer[:300], "bold")
                )
            case ev.Untold(text=text):
                self._say(("Withdrawn: ", "bold"), one_line(text, 300))
            case ev.Told(text=text):
                self._say(("Told: ", "bold"), one_line(text, 300))

    def _task_event(self, event: ev.Event, now: Progress, task: Task) -> None:
        is_alone = now.parallel == 1 and not task["parent"]
        lead = ("  " if is_alone else f"  {one_line(task['id'], 40)}: ", "dim")
        match event:
            case ev.TaskStarted(dropped=dropped):
                self._heading(now, task, "")
                if dropped:
                    text = f"Removed what the last attempt added: {some_of(dropped, 10)}"
                    self._say(lead, (text, "yellow"))
            case ev.Swept(items=items, withdrawn=withdrawn):
                self._say(lead, (f"{counted(len(items), 'item')}", "dim"))
                if withdrawn:
                    text = f"Withdrew the findings of changed items: {some_of(withdrawn, 10)}"
                    self._say(lead, (text, "yellow"))
            case ev.TaskFinished(status=status, result=result):
                shown = hanging(shorten(result, 600))
                colour = STATUS_COLOURS.get(status, "red")
                self._say(lead, (status, colour), f": {shown}" if shown else "")
            case ev.TaskRetried(result=result):
                self._say(lead, ("failed, and will be retried: ", "yellow"), one_line(result, 300))
            case ev.Replied(message=message):
                for call in message.calls:
                    if call.name not in ENDING_TOOLS:
                        self._say(lead, (call_line(call.name, call.arguments), "dim"))
            case ev.JobStarted(job=job):
                self._say(lead, (f"$ {one_line(job.command, 200)}", "dim"))
            case ev.JobClaimed(native_id=native_id) if native_id:
                self._say(lead, (f"submitted as job {native_id}", "dim"))
            case ev.BackgroundStarted(job=job):
                self._say(lead, (f"in the background as {handle_of(job)}", "dim"))
            case ev.Notified(text=text):
                self._say(lead, ("Message from the model: ", "bold yellow"), hanging(text))
            case ev.CallFinished(outcome="ok", name=name, images=images) if images:
                self._say(lead, (f"{name} returned {counted(len(images), 'image')}.", "dim"))
            case ev.CallFinished(outcome=outcome, content=content) if outcome != "ok":
                self._say(lead, (one_line(content, 300), "yellow"))
            case ev.CutOff(what=what, repeating=True):
                self._say(lead, (f"{what} was cut off; running it again.", "yellow"))
            case ev.Checked(command=command, passed=passed, output=output):
                verdict = "passed" if passed else f"failed: {one_line(output, 200)}"
                text = f"check `{one_line(command, 80)}` {verdict}"
                self._say(lead, (text, "dim" if passed else "yellow"))
            case ev.Compacted(dropped=dropped):
                self._say(lead, (f"Compacted {dropped} messages to make room.", "dim"))
            case ev.Masked(results=results):
                text = f"Masked {counted(len(results), 'old result')} in the prompt."
                self._say(lead, (text, "dim"))
            case ev.CallAbandoned(name=name, began=True) if self._is_following:
                self._say(lead, (f"{name} was cut off.", "yellow"))

    def _member_event(self, event: ev.Event, now: Progress, task: Task, sweep: str) -> None:
        if not isinstance(event, ev.TaskFinished | ev.TaskRetried):
            return
        if isinstance(event, ev.TaskRetried) or event.status == "failed":
            self._failures[sweep] += 1
            if self._failures[sweep] <= MOST_FAILURES:
                self._task_event(event, now, task)
        if time.monotonic() - self._tallied_at >= TALLY_SECONDS:
            self._tallied_at = time.monotonic()
            counts = tally(now.counts(sweep))
            self._say((f"  {sweep}: {counts}", "dim"))

    def _banner(self, event: ev.RunStarted, now: Progress) -> None:
        connection, model = event.connection, f"none ({event.why})"
        if connection:
            self.provider, self.asked_for_mock = connection.provider, bool(event.options.mock)
            named = (
                "" if self.provider == "mock" else f", {connection.model} at {connection.base_url}"
            )
            model = f"{self.provider}{named} ({event.why})"
        tasks = now.tasks()
        done = f"{now.tasks_done} of {now.tasks_total} tasks done" if tasks else "not planned yet"
        if any(task["parent"] for task in tasks):
            done += ", with the items of sweeps"
        for label, value in (
            ("Agent", now.id),
            ("Goal", one_line(now.goal, 300)),
            ("Progress", done),
            ("Provider", model),
        ):
            self._terminal.field(label, value)
        if event.options.workspace != os.path.realpath(os.curdir):
            self._terminal.field("Works in", event.options.workspace)
        if connection and (context := _context_in(event)):
            self._terminal.field("Context", context)
        for label, value in _safeguards(event):
            self._terminal.field(label, value)
        for limit in now.limits:
            if connection or limit.flag == "--max-jobs":
                most, used = limit.format(limit.most), limit.format(limit.used)
                self._terminal.field("Limit", f"{most} ({limit.flag}); {used} used")
        for change in event.changes:
            self._say((change, "yellow"))
        if not now.finished:  # or the run ends at once, and says it then
            show_stale(self._terminal, now.id, tasks, self._args)
        self.continuing(now)

    def _heading(self, now: Progress, task: Task, remark: str) -> None:
        place = f"[{now.position(task['id'])}/{now.tasks_total}] "
        name = f"{one_line(task['id'], 40)}: " if now.parallel > 1 else ""
        self._say((f"{place}{name}{one_line(task['description'], 300)}", "bold"), remark)


def print_notice(event: ev.Event) -> None:
    """An `on_event` for actions that run no task."""
    if note := notice_in(event):
        print_warning(note)


def call_line(name: str, arguments: dict[str, Any]) -> str:
    return f"{name}({one_line(', '.join(map(as_text, arguments.values())), 90)})"


def _safeguards(event: ev.RunStarted) -> Iterator[tuple[str, str]]:
    options = event.options
    if options.has_sandbox:
        writable = ", ".join(("the workspace", *options.writable))
        limits = f"{'with the' if options.network else 'no'} network; writes to {writable}"
        yield (
            "Sandbox",
            limits if options.sandbox else f"{limits}; for the model's commands and checks",
        )
    if options.edit:
        yield "To edit", some_of(options.edit, 10)
    if options.protect:
        yield "Protected", some_of(options.protect, 10)
    if not options.history:
        yield "History", "off, so changes to files cannot be undone"


def _context_in(event: ev.RunStarted) -> str:
    files = event.context_files
    added = files.instructions and f"{AGENTS_FILE} added to the instructions"
    listed = f"{counted(len(files.skills), 'skill')} listed" if files.skills else ""
    return "; ".join(filter(None, (added, listed)))


def _is_always_shown(event: ev.Event) -> bool:
    """Nothing is repeated silently, and no message is lost, however large the sweep."""
    if isinstance(event, ev.Notified):
        return True
    if isinstance(event, ev.CallFinished):
        return event.outcome == "unknown"
    return isinstance(event, ev.CutOff) or (isinstance(event, ev.CallAbandoned) and event.began)
