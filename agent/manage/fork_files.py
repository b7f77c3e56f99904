"""`--fork --with-files`: write the workspace as it was into another folder."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from agent.errors import UsageError
from agent.file_history.authors import Authors
from agent.file_history.compare import Comparer
from agent.file_history.coverage import not_covered
from agent.file_history.history import stored_history
from agent.file_history.restore import Restorer
from agent.fs import Disk
from agent.settings import workspace_secrets
from agent.state.clean import Cleaner
from agent.state.model import AgentState
from agent.state.words import some_of
from agent.store.layout import Home


class ForkFiles:
    def __init__(
        self, source: Home, latest: AgentState, then: AgentState, at: str | None, cleaner: Cleaner
    ) -> None:
        """Raises UsageError unless the history has that moment."""
        self._history = history = stored_history(source, latest)
        if at is None:
            cleaner.learn_all(workspace_secrets(latest.options.root))
            with suppress(FileNotFoundError):  # the workspace is gone, and its last snapshot serves
                history.assume(
                    Comparer(history, latest.options, source, cleaner).workspace(Authors())
                )
        elif (task := then.tasks[at]).recorded_as != at:
            raise UsageError(
                f"A sweep of commands is recorded as a whole: give --at {task.parent}."
            )
        elif not then.options.history or then.history.number < history.steps[0].number:
            raise UsageError(f"The file history does not have the moment before task {at}.")
        self._tree = history.tree_at(then.history.number) if at else history.tree

    def write(self, folder: Path, disk: Disk) -> Iterator[str]:
        """Yields words for what it could not write."""
        folder.mkdir(parents=True, exist_ok=True)
        restorer = Restorer(self._history, disk, folder, keep_times=True)
        restorer.restore({path: entry for path, entry in self._tree.items() if not entry.omitted})
        if left := [f"{path} ({cause})" for path, cause in restorer.left.items()]:
            yield f"Could not be written: {some_of(left, 10, 200)}."

    def omissions(self) -> Iterator[str]:
        if words := not_covered(self._tree, everything=True):
            yield f"Left out, since the file history does not cover them: {words}."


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
