"""The last lines of running commands, for --show, --follow and the live display."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from agent.cli.printing.terminal import Terminal
from agent.state.clean import one_line

MOST_COMMANDS = 5
MARGIN = "  | "  # so that no line of output passes for one of ours

LastLines = dict[str, Any]  # an item of `Agent.command_output()`


@contextmanager
def polling(poll: Callable[[], object], seconds: float) -> Iterator[None]:
    """Call `poll` in a thread of its own, so that neither the run nor the display waits."""
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(seconds):
            with suppress(OSError):  # the next poll may succeed
                poll()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(seconds)  # it may be printing


class OutputPrinter:
    """Prints only the lines that it has not printed before."""

    def __init__(self, out: Terminal, shown: list[LastLines] | None = None) -> None:
        self._out, self._shown = out, _lines_by_job(shown or [])
        self._latest: str | None = None

    def show(self, outputs: list[LastLines]) -> None:
        for one in outputs[:MOST_COMMANDS]:
            before, lines = self._shown.get(one["job"], []), one["last_lines"]
            if not (new := _after(before, lines)):
                continue
            # With no line in common, some may have gone by unseen.
            if one["job"] != self._latest or (len(new) == len(lines) > 1):
                self._heading(one)
            self._out.say("\n".join(MARGIN + line for line in new))
        self._shown = _lines_by_job(outputs)

    def interrupted(self) -> None:
        """Something else was printed, so the next lines need a heading."""
        self._latest = None

    def _heading(self, one: LastLines) -> None:
        name = one_line(one["task_id"], 40) + (f", {one['job']}" if one["background"] else "")
        self._out.say((f"  Last lines of {name} ({one_line(one['command'], 80)}):", "dim"))
        self._latest = one["job"]


def _lines_by_job(outputs: list[LastLines]) -> dict[str, list[str]]:
    return {one["job"]: one["last_lines"] for one in outputs[:MOST_COMMANDS]}


def _after(before: list[str], lines: list[str]) -> list[str]:
    """Return the lines that are new. The last line of `before` may have been redrawn since."""
    for earlier in (before, before[:-1]):
        for common in range(min(len(earlier), len(lines)), 0, -1):
            if earlier[-common:] == lines[:common]:
                return lines[common:]
    return lines
