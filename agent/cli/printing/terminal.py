"""A place to print to. Styles come from us; the text itself is never read as markup."""

import sys
from typing import TextIO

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

Part = str | tuple[str, str]  # text, or text and its style


class Terminal:
    def __init__(self, stream: TextIO) -> None:
        self.console = Console(
            file=stream, soft_wrap=True, markup=False, emoji=False, highlight=False
        )
        self._stream, self._is_plain = stream, not self.console.is_terminal

    def say(self, *parts: Part, end: str = "\n") -> None:
        if self._is_plain:
            text = "".join(part if isinstance(part, str) else part[0] for part in parts)
            self._stream.write(printable(text) + end)
        else:
            self.console.print(styled(*parts), end=end)

    def field(self, label: str, *parts: Part) -> None:
        self.say((f"{label:<10}", "bold"), *parts)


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
