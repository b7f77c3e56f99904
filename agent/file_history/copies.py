"""Recognise a copy of a project, whose agents still name the original as their workspace."""

import os
from contextlib import suppress
from pathlib import Path

from agent.errors import UsageError
from agent.state.model import AgentState
from agent.store.layout import Home


def check_not_a_copy(dir: Path, state: AgentState) -> None:
    """Raise UsageError if the agent's records have been copied together with its workspace.

    The copy lies where the workspace lay, as seen from the records, and has some of its files.
    Records that were moved alone, or that came from a mirror, have no such folder beside them.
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
        shared = set(os.listdir(copy)) & set(os.listdir(original)) - {dir.name}
        if not copy.samefile(original) and any(not one.startswith(".") for one in shared):
            raise UsageError(
                f"Agent {name} worked in {original}, and these records are in a copy of that. "
                f"Say whose files to change: --workspace {copy} or --workspace {original}."
            )
