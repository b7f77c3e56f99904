"""An agent that cannot go on is left byte for byte as it is, however often it is asked."""

from datetime import datetime

from agent.api.setup import Setup
from agent.jobs.runner import is_running
from agent.state.model import Stop
from agent.state.queries import is_finished, live_jobs, wake_at
from agent.store.layout import Home
from agent.store.recovery import Loaded


def standing_stop(
    home: Home, loaded: Loaded, setup: Setup, now: datetime, *, attended: bool, no_wait: bool
) -> Stop | None:
    """The last stop, if nothing has changed that could lift it."""
    state, problems, stop = loaded.state, loaded.problems, loaded.state.stop
    untouched = loaded.settled and not (problems.faults or problems.remarks)
    if not (stop and untouched and setup.options == state.options) or setup.revision.events:
        return None
    if now < state.updated_at:  # the clock was set back, so its waits may have to move
        return None
    if setup.choice and setup.choice.connection != state.connection:
        return None
    due, jobs = wake_at(state), live_jobs(state)
    # Only its scheduler can say whether a cluster job is still to come.
    at_work = (job.executor == "local" and is_running(home.folder, job) for job in jobs)
    asleep = (due is None or due > now) and all(at_work)
    if stop.status == "sleeping":
        return stop if no_wait and asleep and (due or jobs) else None
    stands = {
        "done": is_finished(state) and (home.folder / "report.md").exists(),
        "task": state.cycle.next_at is None,
        "approval": asleep and not attended,
        "question": asleep and not attended,
        "budget": asleep,
    }
    return stop if stands.get(stop.reason) else None
