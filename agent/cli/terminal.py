"""A place to print to. Styles come from us; the text itself is never read as markup."""

from contextlib import suppress
from typing import TextIO

from rich.console import Console
from rich.text import Text

from agent.cli.text import printable

Part = str | tuple[str, str]  # text, or text and its style


class _Console(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True  # rich would end the program


class Terminal:
    def __init__(self, stream: TextIO) -> None:
        self.console = _Console(
            file=stream, soft_wrap=True, markup=False, emoji=False, highlight=False
        )

    def say(self, *parts: Part, end: str = "\n") -> None:
        with suppress(OSError):  # the terminal may have been closed
            self.console.print(styled(*parts), end=end)


def styled(*parts: Part) -> Text:
    pairs = ((part, "") if isinstance(part, str) else part for part in parts)
    return Text.assemble(*((printable(text), style) for text, style in pairs))
