"""Draws a run from its events, on stderr: lines that stay, and on a terminal one that is live."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from textwrap import indent

from rich.live import Live
from rich.text import Text

from agent.cli.terminal import STATUS_COLOURS, Terminal, styled
from agent.cli.text import subject
from agent.state import events as ev
from agent.state.clean import as_text, one_line, shorten
from agent.state.durations import say_duration
from agent.state.limits import limits
from agent.state.model import AgentState
from agent.state.queries import count_done, next_task


class Progress:
    def __init__(
        self, terminal: Terminal, state: Callable[[], AgentState | None], *, following: bool = False
    ) -> None:
        self._is_following = following
        self._say, self._state, self._console = terminal.say, state, terminal.console
        self._field = terminal.field
        self._began = time.monotonic()
        self._activity = "starting"
        self._live: Live | None = None
        self.provider: str | None = None  # known once the banner is drawn

    def __call__(self, event: ev.Event) -> None:
        match event:
            case ev.Notice(text=note) | ev.Repaired(note=note) | ev.QuirksLearnt(note=note) if note:
                self._say((note, "yellow"))
        if state := self._state():
            self._draw(event, state)

    @contextmanager
    def live(self) -> Iterator[None]:
        if self._console.is_interactive:
            self._live = Live(
                console=self._console,
                get_renderable=self._status,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()
        try:
            yield
        finally:
            self.hide()

    def hide(self) -> None:
        if self._live:
            with suppress(OSError):
                self._live.stop()

    def show(self) -> None:
        if self._live:
            self._live.start()

    def _draw(self, event: ev.Event, state: AgentState) -> None:
        match event:
            case ev.RunStarted():
                self._banner(event, state)
            case ev.Planned(tasks=tasks):
                self._say(f"Planned {len(tasks)} task{'' if len(tasks) == 1 else 's'}.")
            case ev.TasksReopened(task_ids=names):
                self._say((f"Retrying what failed: {one_line(', '.join(names), 200)}", "yellow"))
            case ev.TaskStarted(task_id=name):
                self._heading(state, name, "")
            case ev.TaskFinished(status=status, result=result):
                shown = indent(shorten(result, 600), "    ").lstrip()
                self._say(
                    (f"  {status}", STATUS_COLOURS.get(status, "red")),
                    f": {shown}" if shown else "",
                )
            case ev.TaskRetried(result=result):
                self._say(("  failed, and will be retried: ", "yellow"), one_line(result, 300))
            case ev.Replied(message=message):
                for call in message.calls:
                    if not call.name.startswith("mark_task_"):
                        values = ", ".join(map(as_text, call.arguments.values()))
                        self._say((f"  {call.name}({one_line(values, 90)})", "dim"))
            case ev.CallStarted(name=name):
                self._activity = name
            case ev.JobStarted(job=job):
                self._activity = one_line(job.command, 60)
                self._say((f"  $ {one_line(job.command, 200)}", "dim"))
            case ev.CallFinished(outcome=outcome, content=content):
                self._activity = "waiting for the model"
                if outcome != "ok":
                    self._say((f"  {one_line(content, 300)}", "yellow"))
            case ev.CutOff(what=what, repeating=True):
                self._say((f"  {what} was cut off; running it again.", "yellow"))
            case ev.Checked(command=command, passed=passed, output=output):
                verdict = "passed" if passed else f"failed: {one_line(output, 200)}"
                self._say(
                    (f"  check `{one_line(command, 80)}` {verdict}", "dim" if passed else "yellow")
                )
            case ev.Compacted(dropped=dropped):
                self._say((f"  Compacted {dropped} messages to make room.", "dim"))
            case ev.WaitStarted():
                self._activity = "sleeping"
            case ev.CycleEnded(fault=fault):
                self._activity = "sleeping"
                self._say((f"The cycle has ended. {fault}".strip(), "red" if fault else "green"))
            case ev.CycleStarted(late=late):
                lateness = f", {late} late; it stands for any that were missed" if late else ""
                self._say((f"Cycle {state.cycle.number}", "bold"), lateness)
            case ev.ApprovalAsked(request=request) if self._is_following:
                self._say(("  Waiting for you: ", "yellow"), one_line(request.question, 300))
            case ev.Answered(approved=approved, mail_id=mail) if mail or self._is_following:
                answer = event.reason if approved and event.reason else "yes" if approved else "no"
                self._say(f"  {one_line(subject(event.question), 100)}: ", (answer[:300], "bold"))
            case ev.CallAbandoned(name=name) if self._is_following:
                self._say((f"  {name} was cut off.", "yellow"))
            case ev.Told(text=text):
                self._say(("Told: ", "bold"), one_line(text, 300))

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
        for label, value in (
            ("Agent", state.identity.id),
            ("Goal", one_line(state.goals[-1], 300)),
            ("Progress", done),
            ("Provider", model),
        ):
            self._field(label, value)
        for limit in limits(state) if connection else ():
            spent = f"{limit.say(limit.most)} ({limit.flag}); {limit.say(limit.used)} used"
            self._field("Limit", spent)
        for change in event.changes:
            self._say((change, "yellow"))
        self.continuing(state)

    def continuing(self, state: AgentState) -> None:
        self._activity = "waiting for the model"
        if (task := next_task(state)) and task.status == "in_progress":
            self._heading(state, task.id, " (continuing)")
            if task.work and task.work.job:
                self._activity = one_line(task.work.job.command, 60)

    def _heading(self, state: AgentState, name: str, remark: str) -> None:
        self._activity = "waiting for the model"
        place = f"[{list(state.tasks).index(name) + 1}/{len(state.tasks)}] "
        self._say((place + one_line(state.tasks[name].description, 300), "bold"), remark)

    def _status(self) -> Text:
        state, elapsed = self._state(), say_duration(time.monotonic() - self._began)
        step, tokens = (state.usage.steps, state.usage.tokens) if state else (0, 0)
        line = styled((f"step {step} | {tokens:,} tokens | {elapsed} | {self._activity}", "cyan"))
        line.truncate(self._console.width - 1, overflow="ellipsis")
        return line
