"""The file history up to this moment, for a reader that does not hold the agent."""

from contextlib import suppress

from agent.file_history.authors import Authors, last_sign_of_work
from agent.file_history.compare import Comparer
from agent.file_history.history import History
from agent.state.clean import Cleaner
from agent.state.model import AgentState
from agent.store.layout import Home
from agent.store.lease import live_holder


def current_history(home: Home, state: AgentState, cleaner: Cleaner) -> History:
    """With what the tasks that are at work, or were cut off, have changed so far."""
    recorded = state.history
    history = History(home, recorded.head)
    if recorded.head and (recorded.active or recorded.written):
        until = None if live_holder(home) else last_sign_of_work(home, state)
        with suppress(FileNotFoundError):  # the workspace is gone, or on another machine
            comparer = Comparer(history, state.options, home.dir, cleaner)
            history.assume(comparer.workspace(Authors.of(recorded, until)))
    return history
