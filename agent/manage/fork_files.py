"""`--fork --with-files`: write the workspace as it was into another folder."""

from contextlib import suppress
from pathlib import Path

from agent.errors import UsageError
from agent.file_history.authors import Authors
from agent.file_history.compare import Comparer
from agent.file_history.entry import Tree
from agent.file_history.history import History, stored_history
from agent.file_history.restore import Restorer
from agent.fs import Disk
from agent.manage.undo_point import check_is_recorded_alone
from agent.settings import workspace_secrets
from agent.state.clean import Cleaner
from agent.state.model import AgentState
from agent.store.layout import Home


def files_at(
    source: Home, latest: AgentState, then: AgentState, at: str | None, cleaner: Cleaner
) -> tuple[History, Tree]:
    """Return the history, and the files as they were before the task `at` or as they are now."""
    history = stored_history(source, latest)
    if at is None:
        cleaner.learn_all(workspace_secrets(latest.options.root))
        with suppress(FileNotFoundError):  # the workspace is gone, and its last snapshot serves
            history.assume(Comparer(history, latest.options, source, cleaner).workspace(Authors()))
        return history, history.tree
    check_is_recorded_alone(then.tasks[at])
    if not then.options.history or then.history.number < history.steps[0].number:
        raise UsageError(f"The file history does not have the moment before task {at}.")
    return history, history.tree_at(then.history.number)


def write_files(history: History, tree: Tree, folder: Path, disk: Disk) -> list[str]:
    """Write the files into a folder. Return those that could not be, each with the cause."""
    folder.mkdir(parents=True, exist_ok=True)
    restorer = Restorer(history, disk, folder, keep_times=True)
    restorer.restore({path: entry for path, entry in tree.items() if not entry.omitted})
    return [f"{path} ({cause})" for path, cause in restorer.left.items()]


def check_workspace(folder: Path | None, *, with_files: bool) -> None:
    if not with_files:
        if folder and not folder.is_dir():
            raise UsageError(f"The workspace {folder} is not there. --with-files would fill it.")
    elif folder is None:
        raise UsageError("--with-files needs --workspace DIR, a new or empty folder.")
    elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(
            f"--with-files writes into a new or empty folder, and {folder} is not. "
            "If a fork into it was cut off, empty it."
        )
