"""A place to print to. Styles come from us; the text itself is never read as markup."""

import inspect
import json
import shlex
import sys
import textwrap
import threading
from argparse import Namespace
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import islice
from typing import Any, TextIO, TypeVar

from rich.console import Console
from rich.text import Text

from agent.cli.actions import program
from agent.common.errors import UsageError
from agent.common.text import counted, one_line, printable, some_of
from agent.state.describe import as_one_question, as_ranges
from agent.state.options import STEERING

STATUS_COLOURS = {
    "completed": "green",
    "pending": "dim",
    **dict.fromkeys(("running", "sleeping", "in_progress"), "cyan"),
    **dict.fromkeys(("paused", "interrupted", "skipped"), "yellow"),
}  # the rest are red
MOST_HELD = 500
T = TypeVar("T")
Part = str | tuple[str, str]  # text, or text and its style
SANDBOX_HINT = "With --sandbox, which needs bubblewrap, commands run confined and unasked."
MOST_CAUSES = 10
MOST_COMMANDS = 5
MARGIN = "  | "  # so that no line of output passes for one of ours
LastLines = dict[str, Any]  # an item of `Agent.command_output()`


class Terminal:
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

    def latest(self, title: str, items: Sequence[T], most: int, *, count: bool) -> Sequence[T]:
        """Print a heading for a list's last items, and return them. `count` adds its length."""
        if items:
            total = f" of {len(items):,}" if count else ""
            some = f" (the last {most}{total})" if len(items) > most else ""
            self.say((f"\n{title}{some}", "bold"))
        return items[-most:]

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


def styled(*parts: Part) -> Text:
    pairs = ((part, "") if isinstance(part, str) else part for part in parts)
    return Text.assemble(*((printable(text), style) for text, style in pairs))


def print_warning(text: str) -> None:
    Terminal(sys.stderr).say((text, "yellow"))


def confirm(question: str) -> bool:
    """Ask before something that cannot be undone. With nobody to answer, it is refused."""
    Terminal(sys.stderr).say((f"{question} [y/N] ", "bold"), end="")
    if not (answer := sys.stdin.buffer.readline(100)):
        raise UsageError("No answer came, so nothing was changed. --yes skips the question.")
    return answer.strip().lower() in (b"y", b"yes")


# MERGED: Flags in, and suggested commands and JSON out.


def command(args: Namespace, *words: str) -> str:
    """With the flags that say where the agent is: under Temporal, it may have no copy here."""
    action, where = words[0].removeprefix("--"), {"--dir": args.dir}
    if args.temporal not in (None, "off"):
        if action in ("queue", "show", *STEERING):
            where["--temporal"] = args.temporal
        if "--temporal" in where or action == "resume":
            where["--mirror"] = args.mirror
    flags = (word for flag, value in where.items() if value for word in (flag, value))
    return f"{program()} {shlex.join((*words, *flags))}"


def hanging(text: str) -> str:
    """Its later lines are indented, so that none passes for one of ours."""
    return textwrap.indent(text, "    ").strip()


def keywords_for(function: Callable[..., object], args: Namespace) -> dict[str, Any]:
    """The flags that were given, and that the function takes."""
    taken = inspect.signature(function).parameters
    return {
        name: value for name, value in vars(args).items() if name in taken and value is not None
    }


def print_json(value: object, indent: int | None = 2, file: TextIO | None = None) -> None:
    """In pieces: the whole text of a large sweep's tasks would take hundreds of megabytes."""
    pieces = json.JSONEncoder(indent=indent, default=_as_text).iterencode(value)
    while text := "".join(islice(pieces, 10_000)):
        print(text, end="", file=file)
    print(file=file, flush=True)


def as_json(value: object) -> str:
    return json.dumps(value, default=_as_text)


def _as_text(value: object) -> str:
    return value.isoformat() if isinstance(value, datetime) else str(value)


# MERGED: Print the requests that wait for an answer.


def show_requests(
    terminal: Terminal, agent_id: str, requests: list[dict[str, Any]], args: Namespace
) -> None:
    """Print each request with the commands that answer it later."""
    would_do = any(request["sandbox_would_do"] for request in requests)
    if joint := as_one_question(requests):
        hint = "Give --request one number to rule on that alone; --show --json has them all."
        numbers = as_ranges(request["number"] for request in requests)
        requests = [requests[0] | {"question": f"{joint}\n{hint}", "number": numbers}]
    for request in requests:
        which = ("--request", str(request["number"]))  # so that the line can answer nothing else
        terminal.say(request["question"])
        if request["kind"] == "question":
            answer = command(args, "--tell", agent_id, "your answer", *which)
            terminal.say("  Answer: ", (answer, "bold"))
        else:
            terminal.say("  Yes: ", (command(args, "--approve", agent_id, *which), "bold"))
            terminal.say("  No:  ", (command(args, "--deny", agent_id, *which), "bold"))
    if would_do:
        terminal.say((SANDBOX_HINT, "dim"))


# MERGED: Name the stale tasks, a line for each cause, and the command that redoes them.


def show_stale(out: Terminal, agent_id: str, tasks: list[dict[str, Any]], args: Namespace) -> None:
    stale = {task["id"]: task for task in tasks if task["stale"]}
    members = Counter((task["parent"], task["stale"]) for task in stale.values())
    by_cause = defaultdict(list)
    for name, task in stale.items():
        sweep, cause = task["parent"], task["stale"]
        if sweep is None:
            by_cause[cause].append(name)
        elif sweep not in stale and (count := members.pop((sweep, cause), 0)):
            by_cause[cause].append(name if count == 1 else f"{counted(count, 'item')} of {sweep}")
    for cause, names in list(by_cause.items())[:MOST_CAUSES]:
        out.say((f"Stale: {some_of(names, 10)} ({cause}).", "yellow"))
    if len(by_cause) > MOST_CAUSES:
        out.say((f"Stale: {counted(len(stale), 'task')} in all.", "yellow"))
    if stale:
        out.say("Redo them with: ", (command(args, "--redo", agent_id, "@stale"), "bold"))


# MERGED: The last lines of running commands, for --show, --follow and the live display.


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
