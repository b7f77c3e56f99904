"""What the chats of one `Agent` object share. None of it is stored."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime

from agent.state.usage import Usage


@dataclass
class SharedByChats:
    usage: Usage = field(default_factory=Usage)
    down_until: dict[int, datetime] = field(default_factory=dict)  # as a `ModelGroup` has it
    stops: set[Callable[[], object]] = field(default_factory=set)  # one for each running turn

    def stop(self) -> bool:
        """From any thread. Returns whether a turn was running."""
        for stop in (stops := self.stops.copy()):
            stop()
        return bool(stops)
