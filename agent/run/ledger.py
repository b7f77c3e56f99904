"""The state and its record. Events gather between effects, and each batch is synced as one."""

from collections.abc import Callable
from typing import Any

from agent.clock import Clock
from agent.state import events as ev
from agent.state.apply import replay
from agent.state.clean import Cleaner
from agent.state.model import AgentState
from agent.store.writer import Writer

Observer = Callable[[ev.Event], object]

_LOGGED = {
    ev.RunStarted: {"connection", "changes"},
    ev.Repaired: {"note"},
    ev.TaskStarted: {"task_id"},
    ev.TaskFinished: {"task_id", "status"},
    ev.CutOff: {"task_id", "what"},
    ev.Stopped: {"stop"},
    ev.Notice: {"text"},
}


class Ledger:
    def __init__(
        self,
        state: AgentState,
        writer: Writer,
        clock: Clock,
        cleaner: Cleaner,
        log: Any,
        observer: Observer | None,
    ) -> None:
        self.state, self.writer, self.cleaner, self.log = state, writer, cleaner, log
        self._clock, self._observer = clock, observer
        self._synced = state
        self._unsynced: list[ev.Event] = []
        self._checkpoint_wanted = False

    def record(self, *events: ev.Event) -> None:
        now = self._clock.now()
        cleaned = [self.cleaner.model(event.but(at=now)) for event in events]
        self.state = replay(self.state, cleaned)
        self._unsynced += cleaned

    def sync(self) -> None:
        if self._unsynced:
            self.writer.append(self._unsynced)
            self._publish()

    def before_effect(self) -> None:
        """Nothing outside is touched until its cause is on disk and the agent is still ours."""
        self.sync()
        self.writer.check_ownership()

    def checkpoint(self) -> None:
        self.sync()
        self.writer.checkpoint(self.state)
        self._checkpoint_wanted = False

    def between_steps(self) -> None:
        kinds = {type(event) for event in self._unsynced}
        self._checkpoint_wanted |= ev.TaskFinished in kinds or ev.Planned in kinds
        due = self._checkpoint_wanted and self.writer.checkpoint_is_affordable
        if due or ev.CheckpointAsked in kinds or self.writer.checkpoint_is_due:
            self.checkpoint()
        self.writer.roll_if_full()

    def salvage(self, stopped: ev.Stopped) -> None:
        """After a write has failed, try once more to store what is in hand."""
        if self._unsynced and isinstance(self._unsynced[-1], ev.CallStarted):
            self._unsynced.pop()  # that tool never ran
            self.state = replay(self._synced, self._unsynced)
        self.record(stopped)
        self.writer.append_after_failure(self._unsynced)
        self._publish()

    def notice(self, text: str) -> None:
        self._announce(ev.Notice(text=self.cleaner.text(text), at=self._clock.now()))

    def _publish(self) -> None:
        events, self._unsynced, self._synced = self._unsynced, [], self.state
        for event in events:
            self._announce(event)

    def _announce(self, event: ev.Event) -> None:
        if fields := _LOGGED.get(type(event)):
            self.log.info(event.type, **event.model_dump(include=fields))
        if self._observer:
            try:
                self._observer(event)
            except Exception:  # a closed terminal, say
                self.log.warning("observer_failed", exc_info=True)
