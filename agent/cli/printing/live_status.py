"""The live lines at the foot of a terminal: the totals, and what each task does and prints."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

from rich.console import Console
from rich.live import Live
from rich.text import Text

from agent import Progress
from agent.cli.printing.command_output import MARGIN, LastLines, polling
from agent.cli.printing.terminal import styled
from agent.state.clean import one_line
from agent.state.durations import format_duration

MOST_ROWS, MOST_LINES, POLL_SECONDS = 8, 3, 0.5


class LiveStatus:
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
