"""When to open an agent next, so that one that cannot go on is not opened again and again."""

import math
from dataclasses import dataclass

from agent.state.next_run import NextRun
from agent.store.backoff import Backoff

SHORTEST_POLL = 1  # in seconds; between the two, a poll comes after a tenth of the wait so far
LONGEST_POLL = 30


@dataclass(frozen=True, slots=True)
class Pacing:
    """A worker's last attempt at an agent, in seconds since the epoch."""

    began: float = 0
    ended: float = 0
    progress: float = -1
    waiting_since: float = 0  # the end of the last attempt that made progress

    def after(self, began: float, ended: float, planned: NextRun) -> "Pacing":
        since = self.waiting_since if planned.progress == self.progress else ended
        return Pacing(began, ended, planned.progress, since)

    def due(self, planned: NextRun, backoff: Backoff) -> float | None:
        if not planned.is_planned or backoff.has_given_up:
            return None
        at = planned.at.timestamp() if planned.at else math.inf
        interval = (self.ended - self.waiting_since) / 10
        poll = self.ended + min(max(interval, SHORTEST_POLL), LONGEST_POLL)
        if at <= self.began:  # it was due at the last attempt too
            at = poll
        elif planned.polls:
            at = min(at, poll)
        return max(at, backoff.until.timestamp()) if backoff.until else at
