"""The text of a turn as it arrives, so that its pieces always end with the whole reply."""

from collections.abc import Callable


class TextStream:
    """An empty line follows a text that came before a tool call, or whose stream broke off."""

    def __init__(self, on_text: Callable[[str], None]) -> None:
        self._on_text = on_text
        self._received = self._sent = self._gap = ""

    def begin(self) -> None:
        """Start on the text of another request."""
        self._gap = "\n\n" if self._sent else self._gap
        self._received = self._sent = ""

    def add(self, piece: str) -> None:
        self._received += piece
        self.complete(self._received)

    def complete(self, text: str) -> None:
        """Send what has not been sent of this text."""
        if not (text := text.strip()).startswith(self._sent):
            self.begin()
        if rest := text[len(self._sent) :]:
            gap, self._gap, self._sent = self._gap, "", text
            self._on_text(gap + rest)
