"""These views read the whole journal: a task's transcript, and the page that `--report` writes.

The page is one HTML file with no script and no outside file. Every part of it is bounded.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import escape

from agent.common.errors import no_such_task
from agent.common.fs import Disk
from agent.common.redaction import Redactor
from agent.common.text import format_dollars, format_spend, printable, shorten
from agent.common.times import format_duration, format_time
from agent.state import events as ev
from agent.state.describe import ANSWER_TITLES, answer_in, describe, with_calls
from agent.state.model import Request, Usage
from agent.store.checkpoint import Loaded
from agent.store.journal import events_in_order
from agent.store.layout import AgentPaths
from agent.views.markdown import as_html, figure
from agent.views.overview import overview, with_unread_messages
from agent.views.plots import MOST_PLOTS, Plots
from agent.views.report import (
    ReportItem,
    answers_in_markdown,
    evidence_for_the_answer,
    reported,
    sections,
)

# These are in bytes once escaped. With the timeline and the bounded texts, they are under 5 MB.
# The plots come on top.
TRANSCRIPT_BYTES = 2_000_000
FINDING_BYTES = 500_000
TASK_BYTES = 500_000
MARKUP = 200  # around one item
MOST_LISTED = 10  # of goals, directions and requests
MOST_TASKS = 200
MOST_SPANS = 30  # of one task
MOST_MARKS = 300
MOST_POINTS = 400  # of a chart
FIRST_ENTRIES = 20
LAST_ENTRIES = 100
LONGEST_ENTRY = 2000
_PAGES = Environment(
    loader=PackageLoader("agent.views", ""),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=lambda value: printable(value) if type(value) is str else value,
)
_PAGES.filters |= {"time": format_time, "cut": shorten}


class TranscriptEntry(NamedTuple):
    task_id: str | None  # None while planning
    at: datetime
    role: str  # user, assistant, tool, or runner for what Stayer itself did
    content: str
    calls: tuple[dict[str, Any], ...] = ()
    step: str | None = None  # the id of the call whose result it is


def transcript(paths: AgentPaths, loaded: Loaded, task_id: str) -> Iterator[TranscriptEntry]:
    """Read a task's entries from every attempt and cycle, even after --redo has removed it."""

    def read() -> Iterator[TranscriptEntry]:
        transcriber = _Transcriber()
        for event in events_in_order(paths.journal, loaded.end):
            if isinstance(event, ev.Redone) and task_id in (*event.reset, *event.dropped):
                fate = "Reset" if task_id in event.reset else "Removed"
                text = f"{fate} by {event.author}. {event.reason}".strip()
                yield TranscriptEntry(task_id, event.at, "runner", text)
            elif (entry := transcriber.entry(event)) and entry.task_id == task_id:
                yield entry

    first = list(islice(entries := read(), 1))
    if not first and task_id not in loaded.state.tasks:
        raise no_such_task(paths.id, task_id)
    return chain(first, entries)


def write_page(
    paths: AgentPaths, loaded: Loaded, disk: Disk, redactor: Redactor, now: datetime
) -> Path:
    agent, events = overview(paths, loaded), events_in_order(paths.journal, loaded.end)
    timeline = _Timeline(events, now, running=agent["reason"] is None)
    times = [mark.at for mark in timeline.marks] + [at for at, _ in timeline.spend]
    times += [at for history in timeline.histories.values() for s in history.spans for at in s[:2]]
    start, end = min(times, default=agent["created_at"]), max(times, default=agent["updated_at"])
    seconds = max((end - start).total_seconds(), 0.001)

    def place(at: datetime) -> float:
        return round((at - start).total_seconds() / seconds * 100, 2)

    state, tasks = with_unread_messages(paths, loaded.state), _tasks(agent["tasks"], timeline)
    changes, plots = reported(paths, state, redactor)
    shared = {title: list(items) for title, items in sections(state, changes).items()}
    shared["Findings"] = _within(FINDING_BYTES, shared["Findings"][::-1], _text_of)
    page = _PAGES.get_template("page.html").render(
        agent=agent,
        now=now,
        answer_title=ANSWER_TITLES.get(agent["reason"]),
        is_markdown=answers_in_markdown(state),
        markdown=lambda text: as_html(text, plots),
        gallery=lambda: _gallery(plots),
        evidence=evidence_for_the_answer(state),
        spend=format_spend(agent["usage"]),
        listed=MOST_LISTED,
        longest=LONGEST_ENTRY,
        start=start,
        end=end,
        length=format_duration(seconds),
        place=place,
        marks=timeline.marks,
        tasks=tasks,
        sections=shared,
        steps={entry.step for task in tasks for entry in (*task["first"], *task["last"])},
        charts=list(_charts(timeline.spend, place)),
        left_out=list(_left_out(agent, timeline, tasks, len(shared["Findings"]))),
    )
    disk.replace(path := paths.folder / "report.html", [page.encode()])
    return path


class _Transcriber:
    """A transcriber makes entries of events. An answer or a job's end goes to its own task."""

    def __init__(self) -> None:
        self._askers: dict[int, Request] = {}
        self._starters: dict[str, str] = {}  # by job name

    def entry(self, event: ev.Event) -> TranscriptEntry | None:
        at = event.at
        match event:
            case ev.Prompted() | ev.Compacted() | ev.NotesDelivered():
                return TranscriptEntry(event.task_id, at, "user", event.text)
            case ev.Replied(message=message):
                calls = tuple(c.model_dump(include={"name", "arguments"}) for c in message.calls)
                return TranscriptEntry(message.task_id, at, "assistant", message.content, calls)
            case ev.CallFinished():
                text = "\n".join((event.content, *(f"[image {name}]" for name in event.images)))
                return TranscriptEntry(event.task_id, at, "tool", text, step=event.call_id)
            case ev.Looked():
                return TranscriptEntry(None, at, "tool", event.content)
            case ev.BackgroundStarted(job=job):
                self._starters[job.name] = event.task_id
                return _by_the_runner(event.task_id, event)
            case ev.BackgroundClosed(names=names):
                starters = [self._starters.pop(name) for name in names if name in self._starters]
                return _by_the_runner(starters[0], event) if starters else None
            case ev.TaskEdited(task=task):
                return _by_the_runner(task.id, event)
            case ev.ApprovalAsked(request=request):
                self._askers[request.number] = request
                return TranscriptEntry(request.task_id, at, "runner", request.question)
            case ev.Answered() if event.number in self._askers:
                request = self._askers.pop(event.number)
                answer = answer_in(event, to_a_question=request.kind == "question")
                return TranscriptEntry(request.task_id, at, "user", answer)
            case ev.TaskEvent() | ev.TaskSkipped() | ev.Masked():
                return _by_the_runner(event.task_id, event)
        return None


def _by_the_runner(task_id: str | None, event: ev.Event) -> TranscriptEntry | None:
    """Describe an event. A transcript also has routine events, and the output of each check."""
    match event:
        case ev.TaskStarted():
            text = "Started."
        case ev.TaskFinished(status=status, result=result):
            text = f"{status.capitalize()}: {result}"
        case ev.Checked(passed=passed, output=output):
            text = f"The check {'passed' if passed else 'failed'}. {output}".strip()
        case _:
            text = "\n".join(remark.text for remark in describe(event, looking_on=True))
    return TranscriptEntry(task_id, event.at, "runner", text) if text else None


class _Bar(NamedTuple):
    start: datetime
    end: datetime
    ending: str  # a task's status, or "interrupted"


class _Mark(NamedTuple):
    at: datetime
    kind: str  # stop, crash or resume
    text: str


@dataclass
class _TaskHistory:
    """A task's history has when it was worked on, and the start and end of its transcript."""

    spans: deque[_Bar] = field(default_factory=lambda: deque(maxlen=MOST_SPANS))
    first: list[TranscriptEntry] = field(default_factory=list)
    last: deque[TranscriptEntry] = field(default_factory=lambda: deque(maxlen=LAST_ENTRIES))
    entries: int = 0
    span_count: int = 0

    def add(self, entry: TranscriptEntry) -> None:
        text = with_calls(entry.content, entry.calls)
        entry = entry._replace(content=shorten(text, LONGEST_ENTRY), calls=())
        (self.first if len(self.first) < FIRST_ENTRIES else self.last).append(entry)
        self.entries += 1

    def shown(self, budget: int) -> dict[str, Any]:
        """Return the spans, and as much of the transcript's start and end as fits the budget."""
        first = _within(budget // 3, self.first, lambda entry: entry.content)
        rest = [*self.first[len(first) :], *self.last]
        rest = rest if self.entries == len(first) + len(rest) else list(self.last)
        last = _within(budget * 2 // 3, rest[::-1], lambda entry: entry.content)[::-1]
        skipped = self.entries - len(first) - len(last)
        return {"first": first, "skipped": skipped, "last": last, "spans": self.spans}


class _Timeline:
    """The timeline reads the whole journal once, and keeps a bounded part of it for the page."""

    def __init__(self, events: Iterable[ev.Event], now: datetime, *, running: bool) -> None:
        self.histories: dict[str | None, _TaskHistory] = {}  # the task last worked on comes last
        self.marks: deque[_Mark] = deque(maxlen=MOST_MARKS)
        self.mark_count = 0
        self.spend: list[tuple[datetime, Usage]] = []
        self._transcriber, self._usage = _Transcriber(), Usage()
        self._calls, self._stride = 0, 1
        self._at_work: dict[str, datetime] = {}
        self._latest: datetime | None = None  # None between runs
        self._has_run = False
        for event in events:
            self._add(event)
        if self._latest and running:
            for name, start in self._at_work.items():
                self._span(name, _Bar(start, now, "in_progress"))
        else:
            self._mark_any_crash()

    def _add(self, event: ev.Event) -> None:
        match event:
            case ev.RunStarted():
                self._mark_any_crash()
                if self._has_run:
                    self._mark(_Mark(event.at, "resume", "Resumed"))
                self._has_run, self._latest = True, event.at
                self._at_work = dict.fromkeys(self._at_work, event.at)
            case ev.Stopped(stop=stop):
                if stop.status != "completed" and stop.reason not in ("redo", "undo"):
                    self._halt(_Mark(event.at, "stop", f"{stop.status} ({stop.reason})"))
                self._latest = None
            case ev.TaskStarted():
                self._at_work[event.task_id] = event.at
            case ev.TaskFinished() | ev.TaskRetried() if event.task_id in self._at_work:
                ending = event.status if isinstance(event, ev.TaskFinished) else "failed"
                self._span(event.task_id, _Bar(self._at_work.pop(event.task_id), event.at, ending))
            case ev.Redone(by=str(caller)) if caller in (*event.reset, *event.dropped):
                start = self._at_work.pop(caller, event.at)
                self._span(caller, _Bar(start, event.at, "interrupted"))
            case ev.Redone(reset=reset, dropped=dropped, by=None):
                self._mark_any_crash()
                self._mark(_Mark(event.at, "stop", f"Tasks were reset by {event.author}"))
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

    def _mark_any_crash(self) -> None:
        if self._latest:
            self._halt(_Mark(self._latest, "crash", "The process died"))

    def _halt(self, mark: _Mark) -> None:
        self._mark(mark)
        for name, start in self._at_work.items():
            self._span(name, _Bar(start, mark.at, "interrupted"))

    def _mark(self, mark: _Mark) -> None:
        self.marks.append(mark)
        self.mark_count += 1

    def _span(self, task_id: str, span: _Bar) -> None:
        history = self._history(task_id)
        history.spans.append(span)
        history.span_count += 1

    def _history(self, task_id: str | None) -> _TaskHistory:
        history = self.histories.pop(task_id) if task_id in self.histories else _TaskHistory()
        self.histories[task_id] = history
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


def _tasks(every: list[dict[str, Any]], timeline: _Timeline) -> list[dict[str, Any]]:
    """Choose the tasks last worked on, then those to come. Each gets an equal byte budget."""
    histories = timeline.histories
    planning = {"id": None, "description": "Planning", "status": "completed", "result": None}
    every = [planning, *every] if None in histories else every
    ordered = sorted(every, key=lambda t: (t["id"] not in histories, t["status"] == "completed"))
    chosen = _within(TASK_BYTES, ordered[:MOST_TASKS], _heading)
    names = {task["id"] for task in chosen}
    share = TRANSCRIPT_BYTES // max(len(names & histories.keys()), 1)
    shown = (task for task in every if task["id"] in names)
    return [task | histories.get(task["id"], _TaskHistory()).shown(share) for task in shown]


def _gallery(plots: Plots) -> tuple[list[str], int]:
    """Return the plots that no answer has shown, and the number of those that do not fit."""
    others = [path for path in plots.made if path not in plots.tried]
    fitting = others[: MOST_PLOTS - len(plots.tried)]
    return [figure(path, plots) for path in fitting], len(others) - len(fitting)


def _heading(task: dict[str, Any]) -> str:
    return f"{task['id']}{task['description'][:300] * 2}{(task['result'] or '')[:LONGEST_ENTRY]}"


def _text_of(item: ReportItem) -> str:
    return item.title + item.text[:LONGEST_ENTRY] + item.note + str(item.citations)


def _within(budget: int, items: list[Any], text_of: Callable[[Any], str]) -> list[Any]:
    for count, item in enumerate(items):
        if (budget := budget - len(escape(printable(text_of(item))).encode()) - MARKUP) < 0:
            return items[:count]
    return items


def _charts(
    spend: list[tuple[datetime, Usage]], place: Callable[[datetime], float]
) -> Iterator[dict[str, str]]:
    for measure, say in (("tokens", "{:,}".format), ("cost", format_dollars)):
        points = [(place(at), getattr(usage, measure)) for at, usage in spend]
        if top := max((amount for _, amount in points), default=0):
            steps = "".join(f"H{x}V{100 - 100 * amount / top:.2f}" for x, amount in points)
            yield {"title": measure.capitalize(), "top": say(top), "path": f"M0 100{steps}H100"}


def _left_out(
    agent: dict[str, Any], timeline: _Timeline, tasks: list[dict[str, Any]], findings: int
) -> Iterator[str]:
    counts = {
        "tasks": len(agent["tasks"]) - sum(task["id"] is not None for task in tasks),
        "transcript entries": sum(task["skipped"] for task in tasks),
        "findings": len(agent["findings"]) - findings,
        "earlier stops and resumes": timeline.mark_count - len(timeline.marks),
        "earlier bars of the timeline": sum(
            history.span_count - len(history.spans) for history in timeline.histories.values()
        ),
        **{name: len(agent[name]) - MOST_LISTED for name in ("goals", "directions", "requests")},
    }
    return (f"{count:,} {name}" for name, count in counts.items() if count > 0)
