"""`--report`: one HTML page with no script and no outside file. Every part of it is bounded."""

from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import escape

from agent.fs import Disk
from agent.state.clean import Cleaner, printable, shorten
from agent.state.durations import format_duration, format_time
from agent.state.limits import format_dollars, format_spend
from agent.state.usage import Usage
from agent.store.history import events_in_order
from agent.store.layout import Home
from agent.store.recovery import Loaded
from agent.views.changes import reported
from agent.views.overview import overview, with_unread_messages
from agent.views.sections import ReportItem, evidence_for_the_answer, sections
from agent.views.timeline import LONGEST_ENTRY, MOST_TASKS, Timeline
from agent.views.transcript import TranscriptEntry

# In bytes once escaped. With the timeline and the bounded texts, they come to under 5 MB.
TRANSCRIPT_BYTES, FINDING_BYTES, TASK_BYTES = 2_000_000, 500_000, 500_000
MARKUP = 200  # around one item
MOST_LISTED = 10  # of goals, directions and requests


def write_page(home: Home, loaded: Loaded, disk: Disk, cleaner: Cleaner, now: datetime) -> Path:
    agent, timeline = overview(home, loaded), Timeline()
    for event in events_in_order(home.journal, loaded.end):
        timeline.add(event)
    timeline.close(now, running=agent["reason"] is None)
    pages = Environment(
        loader=PackageLoader("agent.views", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    pages.filters |= {"time": format_time, "cut": shorten}
    state = with_unread_messages(home, loaded.state)
    shared = sections(state, reported(home, state, cleaner))
    contents = _contents(agent, timeline, {title: list(items) for title, items in shared.items()})
    page = pages.get_template("page.html").render(
        contents, now=now, evidence=evidence_for_the_answer(state)
    )
    disk.replace(path := home.folder / "report.html", [page.encode()])
    return path


def _contents(
    agent: dict[str, Any], timeline: Timeline, shared: dict[str, list[ReportItem]]
) -> dict[str, Any]:
    times = [mark.at for mark in timeline.marks] + [at for at, _ in timeline.spend]
    times += [at for history in timeline.histories.values() for s in history.spans for at in s[:2]]
    start, end = min(times, default=agent["created_at"]), max(times, default=agent["updated_at"])
    seconds = max((end - start).total_seconds(), 0.001)

    def place(at: datetime) -> float:
        return round((at - start).total_seconds() / seconds * 100, 2)

    tasks = list(_tasks(agent["tasks"], timeline))
    findings = _within(FINDING_BYTES, shared["Findings"][::-1], _text_of)
    return {
        "agent": agent,
        "spend": format_spend(agent["usage"]),
        "listed": MOST_LISTED,
        "longest": LONGEST_ENTRY,
        "start": start,
        "end": end,
        "length": format_duration(seconds),
        "place": place,
        "marks": timeline.marks,
        "tasks": tasks,
        "sections": shared | {"Findings": findings},
        "steps": {entry.step for task in tasks for entry in (*task["first"], *task["last"])},
        "charts": list(_charts(timeline.spend, place)),
        "left_out": list(_left_out(agent, timeline, tasks, len(findings))),
    }


def _tasks(every: list[dict[str, Any]], timeline: Timeline) -> Iterator[dict[str, Any]]:
    """Choose the tasks last worked on, then those to come. Each gets an equal byte budget."""
    histories = timeline.histories
    planning = {"id": None, "description": "Planning", "status": "completed", "result": None}
    every = [planning, *every] if None in histories else every
    by_priority = sorted(
        every, key=lambda t: (t["id"] not in histories, t["status"] == "completed")
    )
    chosen = _within(TASK_BYTES, by_priority[:MOST_TASKS], _heading)
    names = {task["id"] for task in chosen}
    share = TRANSCRIPT_BYTES // max(len(names & histories.keys()), 1)
    for task in (task for task in every if task["id"] in names):
        first: list[TranscriptEntry] = []
        last: list[TranscriptEntry] = []
        if history := histories.get(task["id"]):
            first = _within(share // 3, history.first, lambda entry: entry.content)
            rest = [*history.first[len(first) :], *history.last]
            rest = rest if history.entries == len(first) + len(rest) else list(history.last)
            last = _within(share * 2 // 3, rest[::-1], lambda entry: entry.content)[::-1]
        skipped = history.entries - len(first) - len(last) if history else 0
        spans = history.spans if history else ()
        yield task | {"first": first, "skipped": skipped, "last": last, "spans": spans}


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
    for title, field, say in (
        ("Tokens", "tokens", "{:,}".format),
        ("Cost", "cost", format_dollars),
    ):
        if top := max((getattr(usage, field) for _, usage in spend), default=0):
            heights = ((place(at), 100 - 100 * getattr(usage, field) / top) for at, usage in spend)
            path = "M0 100" + "".join(f"H{x}V{y:.2f}" for x, y in heights) + "H100"
            yield {"title": title, "top": say(top), "path": path}


def _left_out(
    agent: dict[str, Any], timeline: Timeline, tasks: list[dict[str, Any]], findings: int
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
