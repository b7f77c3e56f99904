"""Where the file history stands. Its contents are in packs, beside the journal."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field, NonNegativeInt

from agent.state.base import Frozen
from agent.state.words import some_of

PACK = r"\d{8,}-[0-9a-f]{8}\.pack"
PackName = Annotated[str, Field(pattern=f"^{PACK}$")]


@dataclass(frozen=True, kw_only=True, slots=True)
class Undoing(Frozen):
    before: str | None  # the task that --at named
    number: NonNegativeInt  # of the snapshot to go back to
    task_ids: tuple[str, ...]  # to reset
    saved_as: NonNegativeInt | None = None  # its folder in undone/; format 2 used `number`
    branches: tuple[str, ...] | None = None  # git's, as they were then


@dataclass(frozen=True, kw_only=True, slots=True)
class FileHistory(Frozen):
    head: PackName | None = None  # the newest pack, which names the one before it
    number: NonNegativeInt = 0  # of the newest snapshot
    # What has changed since then is the work of these tasks; or, of a path that a file tool has
    # written, which is percent-encoded here, of those.
    active: tuple[str, ...] = ()
    written: dict[str, tuple[str, ...]] = field(default_factory=dict)
    until: float | None = None  # after which those did nothing, if their run was cut off
    left_running: tuple[str, ...] = ()  # tasks with processes that outlived their commands
    unrecorded_turns: NonNegativeInt = 0  # the tasks that started before it was kept
    undoing: Undoing | None = None  # until an undo has finished

    @property
    def warning(self) -> str:
        if not self.left_running:
            return ""
        return (
            f"These tasks left processes running: {some_of(self.left_running)}. What those have "
            "changed since is not in the file history, and --undo does not end them."
        )
