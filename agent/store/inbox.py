"""How other processes reach the writer: a file each, journaled before it is deleted."""

import os
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from agent.fs import Disk
from agent.state.base import Frozen
from agent.state.events import ANY_WORKER, Answered, StopAsked, TaskSkipped, Told, Untold
from agent.state.model import AgentState
from agent.store.changes import note_change
from agent.store.layout import Home

InboxMessage = Answered | Told | Untold | TaskSkipped | StopAsked


@dataclass(frozen=True, kw_only=True, slots=True)
class _MessageFile(Frozen):
    format_version: Literal[1] = 1
    event: Annotated[InboxMessage, Field(discriminator="type")]


class Inbox:
    def __init__(self, home: Home, disk: Disk) -> None:
        self._home, self._folder, self._disk = home, home.folder / "inbox", disk

    def send(self, message: InboxMessage, name: str | None = None) -> None:
        name = name or f"{time.time_ns()}-{os.urandom(4).hex()}"
        envelope = _MessageFile(
            event=message.model_copy(update={"mail_id": name, "at": datetime.now(UTC)})
        )
        self._disk.replace(self._folder / f"{name}.json", [envelope.model_dump_json().encode()])
        note_change(self._home)

    def is_empty(self) -> bool:
        """Whether no whole message waits. This is cheap enough to ask on the event loop."""
        if not os.access(self._folder, os.F_OK):
            return True
        return not any(path.suffix == ".json" for path in self._folder.iterdir())

    def waiting(self) -> list[tuple[Path, InboxMessage | None]]:
        """List the messages, oldest first, with None for a file that cannot be read."""
        if not os.access(self._folder, os.F_OK):
            return []
        return [(path, _read(path)) for path in sorted(self._folder.glob("*.json"))]

    def unread(self, state: AgentState) -> list[InboxMessage]:
        return [one for _, one in self.waiting() if one and one.mail_id not in state.mail_read]

    def remove(self, path: Path) -> None:
        self._disk.remove(path)
        self._disk.sync_folder(self._folder)


def outlasts_a_run(message: InboxMessage) -> bool:
    return not isinstance(message, StopAsked) or message.holder == ANY_WORKER


def _read(path: Path) -> InboxMessage | None:
    try:
        return _MessageFile.model_validate_json(path.read_bytes()).event
    except (ValueError, OSError):
        return None
