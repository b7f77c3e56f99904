"""The file history up to this moment, for a reader that does not hold the agent."""

from contextlib import suppress

from agent.errors import UsageError
from agent.file_history.authors import Authors, last_sign_of_work
from agent.file_history.compare import Comparer
from agent.file_history.history import History, stored_history
from agent.settings import workspace_secrets
from agent.state.clean import Cleaner
from agent.state.model import AgentState
from agent.store.catalog import check_no_undo_is_open
from agent.store.layout import Home
from agent.store.lease import holder_of, live_holder


def current_history(home: Home, state: AgentState, cleaner: Cleaner) -> History:
    """Return the stored history, plus what running or interrupted tasks have changed so far."""
    history, recorded = stored_history(home, state), state.history
    cleaner.learn_all(workspace_secrets(state.options.root))
    if recorded.active or recorded.written:
        until = None if live_holder(home) else last_sign_of_work(home, state, holder_of(home))
        with suppress(FileNotFoundError):  # the workspace is gone, or on another machine
            comparer = Comparer(history, state.options, home, cleaner)
            history.assume(comparer.workspace(Authors.of(recorded, until)))
    return history


def damage_in(home: Home, state: AgentState) -> list[str]:
    """List the faults of the file history. A copy from a mirror may have none, which is fine."""
    try:
        if not live_holder(home):
            check_no_undo_is_open(state)
        if state.history.head and home.file_history.is_dir():
            stored_history(home, state).verify()
    except UsageError as error:
        return [str(error)]
    return []
