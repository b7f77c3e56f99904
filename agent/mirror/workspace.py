"""`--mirror-files`: bring a workspace up to the file history that came from the mirror."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from agent.errors import UsageError
from agent.file_history.coverage import not_covered
from agent.file_history.current import stored_history
from agent.file_history.entry import Entry
from agent.file_history.history import History
from agent.file_history.restore import Restorer
from agent.fs import Disk
from agent.state.model import AgentState
from agent.state.words import some_of
from agent.store.layout import Home


def restore_workspace(home: Home, state: AgentState, given: str | None, disk: Disk) -> list[str]:
    """After a download, or if it is missing or empty. Returns what to tell the user."""
    if not (state.options.mirror_files and state.history.head):
        return []
    root = Path(given or state.options.workspace).resolve()
    if root.is_dir() and any(root.iterdir()) and not home.restoring.exists():
        return []
    history = stored_history(home, state)
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        cause = f"The workspace {root} cannot be made ({error.strerror})."
        raise UsageError(f"{cause} Name another with --workspace.") from None
    disk.replace(home.restoring, [])
    left = _write(history, root, disk)
    disk.remove(home.restoring)
    disk.sync_folder(home.file_history)
    return list(_remarks(history, state, root, left))


def _write(history: History, root: Path, disk: Disk) -> dict[str, str]:
    """Only a version that the history has is overwritten or removed."""
    versions = defaultdict[str, list[Entry]](list)
    for step in history.steps:
        for path, entry in step.changes.items():
            if entry and not entry.omitted:
                versions[path].append(entry)
    now = {path: history.tree.get(path) for path in versions}
    restorer = Restorer(history, disk, root, versions.__getitem__, keep_times=True)
    restorer.restore({path: one for path, one in now.items() if not (one and one.omitted)})
    return restorer.left


def _remarks(
    history: History, state: AgentState, root: Path, left: dict[str, str]
) -> Iterator[str]:
    yield f"Restored the workspace {root} from the file history."
    if left:
        yield f"Left as they were: {some_of((f'{p} ({why})' for p, why in left.items()), 10, 200)}."
    if words := not_covered(history.tree, everything=True):
        yield f"Not restored, since the file history does not cover them: {words}."
    writers = (name for names in state.history.written.values() for name in names)
    if names := dict.fromkeys((*state.history.active, *writers)):
        yield f"The latest changes of these tasks may be missing: {some_of(names)}."
