"""Recognise a copy of a project, whose agents still name the original as their workspace."""

import os
from contextlib import suppress
from pathlib import Path

from agent.errors import UsageError
from agent.state.model import AgentState
from agent.store.layout import Home


def check_not_a_copy(dir: Path, state: AgentState) -> None:
    """Raise UsageError if the agent's records have been copied together with its workspace.

    The copy lies where the workspace lay, as seen from the records, and the original still has
    records of its own. It has none if these were moved.
    """
    dir, original, name = dir.resolve(), state.options.root, state.identity.id
    way = state.options.workspace_from_dir
    for above in () if way else (dir, *dir.parents):  # formats 1 and 2 do not store the way
        if Home(original / dir.relative_to(above), name).journal.is_dir():
            way = os.path.relpath(above, dir)
    if not way or state.options.moves_between_machines:
        return
    copy = (dir / way).resolve()
    with suppress(OSError):
        records = Home(original / os.path.relpath(dir, copy), name)
        if records.journal.is_dir() and not (records.dir.samefile(dir) or copy.samefile(original)):
            raise UsageError(
                f"Agent {name} worked in {original}, and these records are in a copy of that. "
                f"Say whose files to change: --workspace {copy} or --workspace {original}."
            )
