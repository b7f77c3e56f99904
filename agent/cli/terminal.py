"""These helpers print text, JSON, suggested commands and the output of running commands."""

import inspect
import json
import os
import shlex
import sys
import textwrap
import threading
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import islice
from typing import Any, TextIO, TypeVar

from rich.console import Console
from rich.text import Text

from agent.cli.actions import program
from agent.common.errors import UsageError
from agent.common.text import one_line, printable
from agent.state.describe import notice_in
from agent.state.events import Event
from agent.state.options import STEERING

_STATUS_COLOURS = {
    "completed": "green",
    "pending": "dim",
    **dict.fromkeys(("running", "sleeping", "in_progress"), "cyan"),
    **dict.fromkeys(("paused", "interrupted", "skipped"), "yellow"),
}
MOST_HELD = 500
T = TypeVar("T")
Part = str | tuple[str, str]  # text, or text and its style
SANDBOX_HINT = "With --sandbox, which needs bubblewrap, commands run confined and unasked."
MOST_COMMANDS = 5
MARGIN = "  | "  # so that no line of output passes for one of ours
LastLines = dict[str, Any]  # an item of `Agent.command_output()`


class Terminal:
    """A terminal prints to a stream. Styles come from us; the text is never read as markup."""

    def __init__(self, stream: TextIO) -> None:
        self.console = Console(
            file=stream, soft_wrap=True, markup=False, emoji=False, highlight=False
        )
        self._stream, self._is_plain = stream, not self.console.is_terminal
        self._held: deque[tuple[Part, ...]] | None = None

    def say(self, *parts: Part, end: str = "\n") -> None:
        if self._held is not None:
            self._held.append((*parts, end))
        elif self._is_plain:
            text = "".join(part if isinstance(part, str) else part[0] for part in parts)
            self._stream.write(printable(text) + end)
        else:
            self.console.print(styled(*parts), end=end)

    def field(self, label: str, *parts: Part) -> None:
        self.say((f"{label:<10}", "bold"), *parts)

    def latest(self, title: str, items: Sequence[T], limit: int, *, count: bool) -> Sequence[T]:
        """Print a heading for a list's last items, and return them. `count` adds its length."""
        if items:
            total = f" of {len(items):,}" if count else ""
            some = f" (the last {limit}{total})" if len(items) > limit else ""
            self.say((f"\n{title}{some}", "bold"))
        return items[-limit:]

    @contextmanager
    def held(self) -> Iterator[None]:
        """Hold back all that is said while the user types, and print it afterwards."""
        self._held = held = deque[tuple[Part, ...]](maxlen=MOST_HELD)
        try:
            yield
        finally:
            self._held = None
            if len(held) == MOST_HELD:
                self.say(("Earlier lines are left out; --show has the whole.", "dim"))
            for parts in held:
                self.say(*parts, end="")


class OutputPrinter:
    """The printer shows those of the commands' last lines that it has not shown before."""

    def __init__(self, out: Terminal) -> None:
        self._out, self._shown = out, dict[str, list[str]]()
        self.latest_job: str | None = None  # set it to None when anything else is printed

    def show(self, outputs: list[LastLines]) -> None:
        for one in outputs[:MOST_COMMANDS]:
            job, lines = one["job"], one["last_lines"]
            if not (new := _after(self._shown.get(job, []), lines)):
                continue
            # With no line in common, some may have gone by unseen.
            if job != self.latest_job or (len(new) == len(lines) > 1):
                name = one_line(one["task_id"], 40) + (f", {job}" if one["background"] else "")
                self._out.say((f"  Last lines of {name} ({one_line(one['command'], 80)}):", "dim"))
                self.latest_job = job
            self._out.say("\n".join(MARGIN + line for line in new))
        self.skip(outputs)

    def skip(self, outputs: list[LastLines]) -> None:
        """Count these lines as printed."""
        self._shown = {one["job"]: one["last_lines"] for one in outputs[:MOST_COMMANDS]}


def colour_of(status: str) -> str:
    return _STATUS_COLOURS.get(status, "red")


def styled(*parts: Part) -> Text:
    pairs = ((part, "") if isinstance(part, str) else part for part in parts)
    return Text.assemble(*((printable(text), style) for text, style in pairs))


def print_warning(text: str) -> None:
    Terminal(sys.stderr).say((text, "yellow"))


def print_notice(event: Event) -> None:
    """Print an event's warning. This is the `on_event` of actions that run no task."""
    if note := notice_in(event):
        print_warning(note)


def is_interactive() -> bool:
    """Return whether a person can answer. A background job would be suspended for reading."""
    try:
        return sys.stderr.isatty() and os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return os.isatty(0) and sys.stderr.isatty()


def confirm(question: str) -> bool:
    """Ask before something that cannot be undone. With nobody to answer, it is refused."""
    Terminal(sys.stderr).say((f"{question} [y/N] ", "bold"), end="")
    if not (answer := sys.stdin.buffer.readline(100)):
        raise UsageError("No answer came, so nothing was changed. --yes skips the question.")
    return answer.strip().lower() in (b"y", b"yes")


def command(args: Namespace, *words: str) -> str:
    """Write a command to suggest, with the flags that say where the agent is stored."""
    action, where = words[0].removeprefix("--"), {"--dir": args.dir}
    if args.temporal not in (None, "off"):  # the agent may have no copy here
        if action in ("queue", "show", *STEERING):
            where["--temporal"] = args.temporal
        if "--temporal" in where or action == "resume":
            where["--mirror"] = args.mirror
    flags = (word for flag, value in where.items() if value for word in (flag, value))
    return f"{program()} {shlex.join((*words, *flags))}"


def hanging(text: str) -> str:
    """Indent the later lines of a text, so that none passes for one of ours."""
    return textwrap.indent(text, "    ").strip()


def keywords_for(function: Callable[..., object], args: Namespace) -> dict[str, Any]:
    """Return the flags that were given and that the function takes."""
    taken = inspect.signature(function).parameters
    return {
        name: value for name, value in vars(args).items() if name in taken and value is not None
    }


def print_json(value: object, indent: int | None = 2, file: TextIO | None = None) -> None:
    """Print JSON in pieces, since a large sweep's tasks would take hundreds of megabytes."""
    pieces = json.JSONEncoder(indent=indent, default=_as_text).iterencode(value)
    while text := "".join(islice(pieces, 10_000)):
        print(text, end="", file=file)
    print(file=file, flush=True)


def as_json(value: object) -> str:
    return json.dumps(value, default=_as_text)


def _as_text(value: object) -> str:
    return value.isoformat() if isinstance(value, datetime) else str(value)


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


def _after(before: list[str], lines: list[str]) -> list[str]:
    """Return the lines that are new. The last line of `before` may have been redrawn since."""
    for earlier in (before, before[:-1]):
        for common in range(min(len(earlier), len(lines)), 0, -1):
            if earlier[-common:] == lines[:common]:
                return lines[common:]
    return lines
