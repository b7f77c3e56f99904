"""The state and its record. Events gather between effects, and each batch is synced as one."""

from collections.abc import Callable
from typing import Any

from agent.clock import Clock
from agent.state import events as ev
from agent.state.apply import replay
from agent.state.clean import Cleaner
from agent.state.model import AgentState
from agent.store.records import Position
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
    ev.Alert: {"text"},
}


class EventLog:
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
        self._kinds: set[type] = set()  # of the events since the last checkpoint
        self._failure: OSError | None = None

    def record(self, *events: ev.Event) -> None:
        now = self._clock.now()
        cleaned = [self.cleaner.model(event.model_copy(update={"at": now})) for event in events]
        self.state = replay(self.state, cleaned)
        self._unsynced += cleaned
        self._kinds.update(map(type, events))

    def sync(self) -> None:
        if self._failure:  # no other task may write on after half a record
            raise self._failure
        if self._unsynced:
            try:
                self.writer.append(self._unsynced)
            except OSError as error:
                self._failure = error
                raise
            self._publish()

    def before_effect(self) -> None:
        """Nothing outside is touched until its cause is on disk and the agent is still ours."""
        self.sync()
        self.writer.check_ownership()

    def checkpoint(self) -> None:
        self.sync()
        self.writer.checkpoint(self.state)
        self._kinds.clear()

    def between_steps(self) -> None:
        if ev.CheckpointAsked in self._kinds or self.writer.checkpoint_is_due:
            self.checkpoint()
        if not self._failure:
            self.writer.roll_if_full()

    def between_tasks(self) -> None:
        if self._kinds & {ev.TaskFinished, ev.Planned} and self.writer.checkpoint_is_affordable:
            self.checkpoint()
        self.between_steps()

    def salvage(self, stopped: ev.Stopped) -> None:
        """After a write has failed, try once more to store what is in hand."""
        # A tool whose start was not synced never ran.
        self._unsynced = [one for one in self._unsynced if not isinstance(one, ev.CallStarted)]
        self.state = replay(self._synced, self._unsynced)
        self.record(stopped)
        self.writer.append_after_failure(self._unsynced)
        self._failure = None
        self._publish()

    def synced(self) -> tuple[AgentState, Position]:
        return self._synced, self.writer.end

    def notice(self, text: str, kind: type[ev.Notice] = ev.Notice) -> None:
        self._announce(kind(text=self.cleaner.text(text), at=self._clock.now()))

    def _publish(self) -> None:
        events, self._unsynced, self._synced = self._unsynced, [], self.state
        for event in events:
            self._announce(event)

    def _announce(self, event: ev.Event) -> None:
        if fields := _LOGGED.get(type(event)):
            self.log.info(event.type, **event.model_dump(include=fields))
        if self._observer:
            self._observer(event)
