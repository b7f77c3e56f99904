"""An agent that cannot go on is left byte for byte as it is, however often it is resumed."""

from datetime import datetime

from agent.jobs.runner import is_running
from agent.runtime.setup import Setup
from agent.state.model import Stop
from agent.state.next_run import QUEUED
from agent.state.queries import is_finished
from agent.state.readiness import readiness
from agent.store.layout import Home
from agent.store.recovery import Loaded


def unchanged_stop(
    home: Home, loaded: Loaded, setup: Setup, now: datetime, *, attended: bool
) -> Stop | None:
    """The last stop, if nothing has changed that could lift it."""
    state, problems, stop = loaded.state, loaded.problems, loaded.state.stop
    untouched = loaded.settled and not (problems.faults or problems.remarks)
    if not (stop and untouched and setup.options == state.options) or setup.revision.events:
        return None
    if setup.given.accept_changes and (state.watched.script_changes or stop.reason == "unverified"):
        return None
    if now < state.updated_at:  # the clock was set back, so its waits may have to move
        return None
    if setup.choice and setup.choice.connection != state.connection:
        return None
    if setup.given.role == "submit" and stop.reason not in ("done", "task"):
        return stop if stop == QUEUED else None
    ready = readiness(state, now)
    # Only its scheduler can say whether a cluster job has ended.
    running = (job.executor == "local" and is_running(home.folder, job) for job in ready.jobs)
    is_waiting = not ready.is_due and all(running)
    if stop.status == "sleeping":
        is_asleep = is_waiting and not ready.can_go_on and (ready.until or ready.jobs)
        return stop if setup.given.no_wait and is_asleep else None
    is_reported = is_finished(state) and (home.folder / "report.md").exists()
    still_holds = {
        "done": is_reported,
        "unverified": is_reported and not state.watched.script_changes,  # one may be restored
        "task": state.cycle.next_at is None,
        "approval": is_waiting and not attended,
        "question": is_waiting and not attended,
        "budget": is_waiting,
    }
    return stop if still_holds.get(stop.reason) else None
