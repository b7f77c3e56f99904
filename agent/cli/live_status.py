"""The live lines at the foot of a terminal: the totals, and what each task in flight is doing."""

import time
from collections.abc import Callable
from contextlib import suppress

from rich.console import Console
from rich.live import Live
from rich.text import Text

from agent.cli.terminal import styled
from agent.state.clean import one_line
from agent.state.durations import format_duration, format_time
from agent.state.model import AgentState, Task
from agent.state.outline import members_of, tally
from agent.state.queries import count_done, in_progress, open_calls, unanswered

MOST_ROWS = 8


class LiveStatus:
    def __init__(self, console: Console, state: Callable[[], AgentState | None]) -> None:
        self._console, self._state, self._began = console, state, time.monotonic()
        self._live: Live | None = None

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
        lines = [styled((one_line(row, self._console.width - 1), "cyan")) for row in self._rows()]
        for line in lines:  # wide characters take two columns
            line.truncate(self._console.width - 1, overflow="ellipsis")
        return Text("\n").join(lines)

    def _rows(self) -> list[str]:
        elapsed = format_duration(time.monotonic() - self._began)
        if (state := self._state()) is None:
            return [f"{elapsed} | starting"]
        spent = f"step {state.usage.steps} | {state.usage.tokens:,} tokens | "
        done = f"{count_done(state):,} of {len(state.tasks):,} done | " if state.tasks else ""
        totals, tasks = f"{done}{spent if state.connection else ''}{elapsed}", in_progress(state)
        if not tasks:
            return [f"{totals} | {'sleeping' if state.cycle.next_at else 'waiting for the model'}"]
        if len(tasks) == 1:
            return [f"{totals} | {_activity(state, tasks[0])}"]
        rows = [f"{task.id} | {_activity(state, task)}" for task in tasks[:MOST_ROWS]]
        more = [f"and {len(tasks) - MOST_ROWS:,} more"] if len(tasks) > MOST_ROWS else []
        return [*rows, *more, totals]


def _activity(state: AgentState, task: Task) -> str:
    work = task.work
    if work and work.job:
        job = f"job {work.job.native_id}: " if work.job.native_id else ""
        return job + (task.description if task.parent and task.run else work.job.command)
    if work and work.wake_at:
        return f"sleeping until {format_time(work.wake_at)}"
    if any(request.task_id == task.id for request in unanswered(state)):
        return "waiting for you"
    if task.foreach is not None:
        return tally(one.status for one in members_of(state, task.id))
    calls = open_calls(state, task.id)
    return calls[0].name if calls else "starting" if task.run else "waiting for the model"
