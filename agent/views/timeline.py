"""One pass over the whole history, keeping a bounded part of it for the report."""

from collections import deque
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from agent.state import events as ev
from agent.state.clean import shorten
from agent.state.notices import with_calls
from agent.state.usage import Usage
from agent.views.transcript import Transcriber, TranscriptEntry

MOST_TASKS, MOST_SPANS, MOST_MARKS, MOST_POINTS = 200, 30, 300, 400
FIRST_ENTRIES, LAST_ENTRIES, LONGEST_ENTRY = 20, 100, 2000


class Bar(NamedTuple):
    start: datetime
    end: datetime
    ending: str  # a task's status, or "interrupted"


class Mark(NamedTuple):
    at: datetime
    kind: str  # stop, crash or resume
    text: str


@dataclass
class TaskHistory:
    """When one task was worked on, and the start and end of its transcript."""

    spans: deque[Bar] = field(default_factory=lambda: deque(maxlen=MOST_SPANS))
    first: list[TranscriptEntry] = field(default_factory=list)
    last: deque[TranscriptEntry] = field(default_factory=lambda: deque(maxlen=LAST_ENTRIES))
    entries: int = 0
    span_count: int = 0

    def add(self, entry: TranscriptEntry) -> None:
        text = with_calls(entry.content, entry.calls)
        entry = entry._replace(content=shorten(text, LONGEST_ENTRY), calls=())
        (self.first if len(self.first) < FIRST_ENTRIES else self.last).append(entry)
        self.entries += 1


class Timeline:
    def __init__(self) -> None:
        self.histories: dict[str | None, TaskHistory] = {}  # the task last worked on comes last
        self.marks: deque[Mark] = deque(maxlen=MOST_MARKS)
        self.mark_count = 0
        self.spend: list[tuple[datetime, Usage]] = []
        self._transcriber, self._usage = Transcriber(), Usage()
        self._calls, self._stride = 0, 1
        self._at_work: dict[str, datetime] = {}
        self._latest: datetime | None = None  # None between runs
        self._has_run = False

    def add(self, event: ev.Event) -> None:
        match event:
            case ev.RunStarted():
                self._mark_any_crash()
                if self._has_run:
                    self._mark(Mark(event.at, "resume", "Resumed"))
                self._has_run, self._latest = True, event.at
                self._at_work = dict.fromkeys(self._at_work, event.at)
            case ev.Stopped(stop=stop):
                if stop.status != "completed" and stop.reason not in ("redo", "undo"):
                    self._halt(Mark(event.at, "stop", f"{stop.status} ({stop.reason})"))
                self._latest = None
            case ev.TaskStarted():
                self._at_work[event.task_id] = event.at
            case ev.TaskFinished() | ev.TaskRetried() if event.task_id in self._at_work:
                ending = event.status if isinstance(event, ev.TaskFinished) else "failed"
                self._span(event.task_id, Bar(self._at_work.pop(event.task_id), event.at, ending))
            case ev.Redone(by=str(caller)) if caller in (*event.reset, *event.dropped):
                start = self._at_work.pop(caller, event.at)
                self._span(caller, Bar(start, event.at, "interrupted"))
            case ev.Redone(reset=reset, dropped=dropped, by=None):
                self._mark_any_crash()
                self._mark(Mark(event.at, "stop", f"Tasks were reset by {event.author}"))
                for name in (*reset, *dropped):
                    self._at_work.pop(name, None)
                self._latest = None
            case ev.StateSnapshot(state=state):
                at_work = (t.id for t in state.tasks.values() if t.status == "in_progress")
                self._at_work = {name: self._at_work.get(name, event.at) for name in at_work}
                self._usage = state.usage
            case ev.Replied() | ev.Compacted() | ev.Spent():
                self._spent(event.at, event.usage)
        # A new run records its repairs before it starts, and they do not date the crash.
        opening = ev.Repaired | ev.StateSnapshot | ev.PlanRead | ev.StaleFound
        if self._latest and not isinstance(event, opening):
            self._latest = event.at
        if entry := self._transcriber.entry(event):
            self._history(entry.task_id).add(entry)

    def close(self, now: datetime, *, running: bool) -> None:
        if self._latest and running:
            for name, start in self._at_work.items():
                self._span(name, Bar(start, now, "in_progress"))
        else:
            self._mark_any_crash()

    def _mark_any_crash(self) -> None:
        if self._latest:
            self._halt(Mark(self._latest, "crash", "The process died"))

    def _halt(self, mark: Mark) -> None:
        self._mark(mark)
        for name, start in self._at_work.items():
            self._span(name, Bar(start, mark.at, "interrupted"))

    def _mark(self, mark: Mark) -> None:
        self.marks.append(mark)
        self.mark_count += 1

    def _span(self, task_id: str, span: Bar) -> None:
        history = self._history(task_id)
        history.spans.append(span)
        history.span_count += 1

    def _history(self, task_id: str | None) -> TaskHistory:
        history = self.histories[task_id] = (
            self.histories.pop(task_id) if task_id in self.histories else TaskHistory()
        )
        if len(self.histories) > MOST_TASKS:
            del self.histories[next(iter(self.histories))]
        return history

    def _spent(self, at: datetime, usage: Usage) -> None:
        """Add to the chart of spending, which keeps every `stride`th call and the latest."""
        self._usage += usage
        if self._calls % self._stride:
            self.spend.pop()
        self._calls += 1
        self.spend.append((at, self._usage))
        if len(self.spend) == MOST_POINTS and self._calls % self._stride == 0:
            self.spend, self._stride = self.spend[1::2], self._stride * 2
