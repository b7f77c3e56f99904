"""`--mirror-files`: bring a workspace up to the file history that came from the mirror."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from agent.errors import UsageError
from agent.file_history.coverage import not_covered
from agent.file_history.entry import Entry
from agent.file_history.history import History, stored_history
from agent.file_history.pack import DamagedError
from agent.file_history.restore import Restorer
from agent.fs import Disk
from agent.state.model import AgentState
from agent.state.words import some_of
from agent.store.layout import Home


def restore_workspace(
    home: Home, state: AgentState, given: Mapping[str, Any], disk: Disk
) -> list[str]:
    """After a download, or if it is missing or empty. Returns what to tell the user."""
    if not (state.options.mirror_files and given.get("mirror_files", True) and state.history.head):
        if home.restoring.exists():
            disk.remove(home.restoring)
        return []
    root = Path(given.get("workspace", state.options.workspace)).resolve()
    if not home.restoring.exists():
        if root.is_dir() and any(root.iterdir()):
            return []
    elif "workspace" not in given and (begun := home.restoring.read_text()) not in ("", str(root)):
        raise UsageError(f"A restore of the workspace was cut off. Give --workspace {begun} again.")
    try:
        history = stored_history(home, state)
        root.mkdir(parents=True, exist_ok=True)
    except DamagedError as error:
        raise UsageError(
            f"{error} Copy the workspace yourself, and give --no-mirror-files."
        ) from None
    except OSError as error:
        cause = f"The workspace {root} cannot be made ({error.strerror})."
        raise UsageError(f"{cause} Name another with --workspace.") from None
    disk.replace(home.restoring, [os.fsencode(root)])
    restorer = _write(history, root, disk)
    disk.remove(home.restoring)
    disk.sync_folder(home.file_history)
    return list(_remarks(history, state, restorer))


def _write(history: History, root: Path, disk: Disk) -> Restorer:
    """Only a version that the history has is overwritten or removed."""
    versions = defaultdict[str, list[Entry]](list)
    for step in history.steps:
        for path, entry in step.changes.items():
            if entry and not entry.omitted:
                versions[path].append(entry)
    now = {path: history.tree.get(path) for path in versions}
    restorer = Restorer(history, disk, root, versions.__getitem__, keep_times=True)
    restorer.restore({path: one for path, one in now.items() if not (one and one.omitted)})
    return restorer


def _remarks(history: History, state: AgentState, restorer: Restorer) -> Iterator[str]:
    yield f"Restored the workspace {restorer.root} from the file history."
    if restorer.replaced:
        yield f"Replaced or removed, as earlier versions: {some_of(sorted(restorer.replaced), 20)}."
    if left := restorer.left:
        yield f"Left as they were: {some_of((f'{p} ({why})' for p, why in left.items()), 10, 200)}."
    if words := not_covered(history.tree, everything=True):
        yield f"Not restored, since the file history does not cover them: {words}."
    writers = (name for names in state.history.written.values() for name in names)
    if names := dict.fromkeys((*state.history.active, *writers)):
        yield f"The latest changes of these tasks may be missing: {some_of(names)}."
