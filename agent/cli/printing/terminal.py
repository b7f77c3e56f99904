"""A place to print to. Styles come from us; the text itself is never read as markup."""

import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO, TypeVar

from rich.console import Console
from rich.text import Text

from agent.errors import UsageError
from agent.state.clean import printable

STATUS_COLOURS = {
    "completed": "green",
    "pending": "dim",
    **dict.fromkeys(("running", "sleeping", "in_progress"), "cyan"),
    **dict.fromkeys(("paused", "interrupted", "skipped"), "yellow"),
}  # the rest are red
MOST_HELD = 500

T = TypeVar("T")
Part = str | tuple[str, str]  # text, or text and its style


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
