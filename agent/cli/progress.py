"""Draws a run from its events, as lines that stay. A sweep's members are only counted."""

import os
import time
from argparse import Namespace
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from textwrap import indent

from agent.cli.live_status import LiveStatus
from agent.cli.stale import show_stale
from agent.cli.terminal import STATUS_COLOURS, Part, Terminal
from agent.cli.text import subject
from agent.state import events as ev
from agent.state.clean import as_text, one_line, shorten
from agent.state.limits import limits
from agent.state.model import AgentState, Task
from agent.state.outline import members_of, tally
from agent.state.queries import count_done, in_progress, is_finished
from agent.state.words import counted, some_of

TALLY_SECONDS, MOST_FAILURES, MOST_CONTINUING, MOST_HELD = 5, 10, 8, 500


class Progress:
    def __init__(
        self,
        terminal: Terminal,
        state: Callable[[], AgentState | None],
        args: Namespace,
        *,
        following: bool = False,
    ) -> None:
        self._terminal, self._state, self._args = terminal, state, args
        self._is_following = following
        self._status = LiveStatus(terminal.console, state)
        self._held: deque[tuple[Part, ...]] | None = None
        self._tallied_at, self._failures = time.monotonic(), Counter[str]()
        self.provider: str | None = None  # known once the banner is drawn

    def __call__(self, event: ev.Event) -> None:
        match event:
            case ev.Notice(text=note) | ev.Repaired(note=note) | ev.QuirksLearnt(note=note) if note:
                self._say((note, "yellow"))
        if not (state := self._state()):
            return
        name = event.message.task_id if isinstance(event, ev.Replied) else None
        task = state.tasks.get(getattr(event, "task_id", name) or "")
        if task is None:
            self._of_the_agent(event, state)
        elif task.parent and not _must_be_told(event):
            self._of_a_member(event, state, task, task.parent)
        else:
            self._of_a_task(event, state, task)

    @contextmanager
    def live(self) -> Iterator[None]:
        self._status.show()
        try:
            yield
        finally:
            self._status.hide()

    @contextmanager
    def held(self) -> Iterator[None]:
        """While a person types, what other tasks have to say waits."""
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

    def continuing(self, state: AgentState) -> None:
        for task in [task for task in in_progress(state) if not task.parent][:MOST_CONTINUING]:
            self._heading(state, task, " (continuing)")

    def _say(self, *parts: Part) -> None:
        self._terminal.say(*parts) if self._held is None else self._held.append(parts)

    def _of_the_agent(self, event: ev.Event, state: AgentState) -> None:
        match event:
            case ev.RunStarted():
                self._banner(event, state)
            case ev.Planned(tasks=tasks):
                self._say(f"Planned {counted(len(tasks), 'task')}.")
            case ev.TasksReopened(task_ids=names, revised=False):
                self._say((f"Retrying what failed: {some_of(names, 10)}", "yellow"))
            case ev.CycleEnded(fault=fault):
                self._say((f"The cycle has ended. {fault}".strip(), "red" if fault else "green"))
            case ev.CycleStarted(late=late):
                self._failures.clear()
                lateness = f", {late} late; it stands for any that were missed" if late else ""
                self._say((f"Cycle {state.cycle.number}", "bold"), lateness)
            case ev.ApprovalAsked(request=request) if self._is_following:
                self._say(("  Waiting for you: ", "yellow"), one_line(request.question, 300))
            case ev.Answered(approved=approved, mail_id=mail) if mail or self._is_following:
                answer = event.reason if approved and event.reason else "yes" if approved else "no"
                self._say(f"  {one_line(subject(event.question), 100)}: ", (answer[:300], "bold"))
            case ev.Told(text=text):
                self._say(("Told: ", "bold"), one_line(text, 300))

    def _of_a_task(self, event: ev.Event, state: AgentState, task: Task) -> None:
        is_alone = state.options.parallel == 1 and not task.parent
        lead = ("  " if is_alone else f"  {one_line(task.id, 40)}: ", "dim")
        match event:
            case ev.TaskStarted(dropped=dropped):
                self._heading(state, task, "")
                if dropped:
                    text = f"Removed what the last attempt added: {some_of(dropped, 10)}"
                    self._say(lead, (text, "yellow"))
            case ev.Swept(items=items, withdrawn=withdrawn):
                self._say(lead, (f"{counted(len(items), 'item')}", "dim"))
                if withdrawn:
                    text = f"Withdrew the findings of changed items: {some_of(withdrawn, 10)}"
                    self._say(lead, (text, "yellow"))
            case ev.TaskFinished(status=status, result=result):
                shown = indent(shorten(result, 600), "    ").lstrip()
                colour = STATUS_COLOURS.get(status, "red")
                self._say(lead, (status, colour), f": {shown}" if shown else "")
            case ev.TaskRetried(result=result):
                self._say(lead, ("failed, and will be retried: ", "yellow"), one_line(result, 300))
            case ev.Replied(message=message):
                for call in message.calls:
                    if not call.name.startswith("mark_task_"):
                        values = ", ".join(map(as_text, call.arguments.values()))
                        self._say(lead, (f"{call.name}({one_line(values, 90)})", "dim"))
            case ev.JobStarted(job=job):
                self._say(lead, (f"$ {one_line(job.command, 200)}", "dim"))
            case ev.JobClaimed(native_id=native_id) if native_id:
                self._say(lead, (f"submitted as job {native_id}", "dim"))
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
            case ev.CallAbandoned(name=name) if self._is_following:
                self._say(lead, (f"{name} was cut off.", "yellow"))

    def _of_a_member(self, event: ev.Event, state: AgentState, task: Task, sweep: str) -> None:
        if not isinstance(event, ev.TaskFinished | ev.TaskRetried):
            return
        if isinstance(event, ev.TaskRetried) or event.status == "failed":
            self._failures[sweep] += 1
            if self._failures[sweep] <= MOST_FAILURES:
                self._of_a_task(event, state, task)
        if time.monotonic() - self._tallied_at >= TALLY_SECONDS:
            self._tallied_at = time.monotonic()
            counts = tally(one.status for one in members_of(state, sweep))
            self._say((f"  {sweep}: {counts}", "dim"))

    def _banner(self, event: ev.RunStarted, state: AgentState) -> None:
        connection, model = event.connection, f"none ({event.why})"
        if connection:
            self.provider = connection.provider
            named = (
                "" if self.provider == "mock" else f", {connection.model} at {connection.base_url}"
            )
            model = f"{self.provider}{named} ({event.why})"
        done = (
            f"{count_done(state)} of {len(state.tasks)} tasks done"
            if state.tasks
            else "not planned yet"
        )
        if any(task.parent for task in state.tasks.values()):
            done += ", with the items of sweeps"
        for label, value in (
            ("Agent", state.identity.id),
            ("Goal", one_line(state.goals[-1], 300)),
            ("Progress", done),
            ("Provider", model),
        ):
            self._terminal.field(label, value)
        if state.options.workspace != os.path.realpath(os.curdir):
            self._terminal.field("Works in", state.options.workspace)
        for limit in limits(state):
            if connection or limit.flag == "--max-jobs":
                spent = f"{limit.say(limit.most)} ({limit.flag}); {limit.say(limit.used)} used"
                self._terminal.field("Limit", spent)
        for change in event.changes:
            self._say((change, "yellow"))
        if not is_finished(state):  # or the run ends at once, and says it then
            stale = [task.shown for task in state.tasks.values() if task.stale]
            show_stale(self._terminal, state.identity.id, stale, self._args)
        self.continuing(state)

    def _heading(self, state: AgentState, task: Task, remark: str) -> None:
        # By the order of starting, and with the members of sweeps, as --list counts them.
        earlier = sum(t.status != "pending" and t.turn < task.turn for t in state.tasks.values())
        place = f"[{earlier + 1}/{len(state.tasks)}] "
        name = f"{one_line(task.id, 40)}: " if state.options.parallel > 1 else ""
        self._say((f"{place}{name}{one_line(task.description, 300)}", "bold"), remark)


def _must_be_told(event: ev.Event) -> bool:
    """Nothing is repeated silently, however large the sweep."""
    if isinstance(event, ev.CallFinished):
        return event.outcome == "unknown"
    return isinstance(event, ev.CutOff | ev.CallAbandoned)
