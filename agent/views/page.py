"""`--report`: one HTML page with no script and no outside file. Every part of it is bounded."""

from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import escape

from agent.fs import Disk
from agent.state.clean import as_text, printable, shorten
from agent.state.durations import say_duration, say_time
from agent.state.limits import say_dollars, say_spend
from agent.state.usage import Usage
from agent.store.history import events_in_order
from agent.store.layout import Home
from agent.store.recovery import Loaded
from agent.views.chronicle import LONGEST_ENTRY, MOST_TASKS, Chronicle
from agent.views.overview import overview
from agent.views.transcript import Entry

# In bytes once escaped. With the timeline and the bounded texts, they come to under 5 MB.
TRANSCRIPT_BYTES, FINDING_BYTES, TASK_BYTES = 2_000_000, 500_000, 500_000
MARKUP = 200  # around one item
MOST_LISTED = 10  # of goals, directions and requests


def write_page(home: Home, loaded: Loaded, disk: Disk, now: datetime) -> Path:
    agent, chronicle = overview(home, loaded), Chronicle()
    for event in events_in_order(home.journal, loaded.end):
        chronicle.add(event)
    chronicle.close(now, running=agent["reason"] is None)
    pages = Environment(
        loader=PackageLoader("agent.views", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    pages.filters |= {"time": say_time, "cut": shorten}
    page = pages.get_template("page.html").render(_contents(agent, chronicle), now=now)
    disk.replace(path := home.folder / "report.html", [page.encode()])
    return path


def _contents(agent: dict[str, Any], chronicle: Chronicle) -> dict[str, Any]:
    times = [mark.at for mark in chronicle.marks] + [at for at, _ in chronicle.spend]
    times += [at for story in chronicle.stories.values() for s in story.spans for at in s[:2]]
    start, end = min(times, default=agent["created_at"]), max(times, default=agent["updated_at"])
    seconds = max((end - start).total_seconds(), 0.001)

    def place(at: datetime) -> float:
        return round((at - start).total_seconds() / seconds * 100, 2)

    tasks = list(_tasks(agent["tasks"], chronicle))
    findings = [(k, as_text(f["value"]), f["at"]) for k, f in reversed(agent["findings"].items())]
    findings = _within(FINDING_BYTES, findings, lambda one: one[0] + one[1][:LONGEST_ENTRY])
    return {
        "agent": agent,
        "spend": say_spend(agent["usage"]),
        "listed": MOST_LISTED,
        "longest": LONGEST_ENTRY,
        "start": start,
        "end": end,
        "length": say_duration(seconds),
        "place": place,
        "marks": chronicle.marks,
        "tasks": tasks,
        "findings": findings,
        "charts": list(_charts(chronicle.spend, place)),
        "left_out": list(_left_out(agent, chronicle, tasks, len(findings))),
    }


def _tasks(every: list[dict[str, Any]], chronicle: Chronicle) -> Iterator[dict[str, Any]]:
    """Those last worked on, then those still to come. Each has a fair share of the room."""
    stories = chronicle.stories
    planning = {"id": None, "description": "Planning", "status": "completed", "result": None}
    every = [planning, *every] if None in stories else every
    by_claim = sorted(every, key=lambda t: (t["id"] not in stories, t["status"] == "completed"))
    chosen = _within(TASK_BYTES, by_claim[:MOST_TASKS], _heading)
    names = {task["id"] for task in chosen}
    share = TRANSCRIPT_BYTES // max(len(names & stories.keys()), 1)
    for task in (task for task in every if task["id"] in names):
        first: list[Entry] = []
        last: list[Entry] = []
        if story := stories.get(task["id"]):
            first = _within(share // 3, story.first, lambda entry: entry.content)
            rest = [*story.first[len(first) :], *story.last]
            rest = rest if story.entries == len(first) + len(rest) else list(story.last)
            last = _within(share * 2 // 3, rest[::-1], lambda entry: entry.content)[::-1]
        skipped = story.entries - len(first) - len(last) if story else 0
        spans = story.spans if story else ()
        yield task | {"first": first, "skipped": skipped, "last": last, "spans": spans}


def _heading(task: dict[str, Any]) -> str:
    return f"{task['id']}{task['description'][:300] * 2}{(task['result'] or '')[:LONGEST_ENTRY]}"


def _within(room: int, items: list[Any], text_of: Callable[[Any], str]) -> list[Any]:
    for count, item in enumerate(items):
        if (room := room - len(escape(printable(text_of(item))).encode()) - MARKUP) < 0:
            return items[:count]
    return items


def _charts(
    spend: list[tuple[datetime, Usage]], place: Callable[[datetime], float]
) -> Iterator[dict[str, str]]:
    for title, field, say in (("Tokens", "tokens", "{:,}".format), ("Cost", "cost", say_dollars)):
        if top := max((getattr(usage, field) for _, usage in spend), default=0):
            heights = ((place(at), 100 - 100 * getattr(usage, field) / top) for at, usage in spend)
            path = "M0 100" + "".join(f"H{x}V{y:.2f}" for x, y in heights) + "H100"
            yield {"title": title, "top": say(top), "path": path}


def _left_out(
    agent: dict[str, Any], chronicle: Chronicle, tasks: list[dict[str, Any]], findings: int
) -> Iterator[str]:
    counts = {
        "tasks": len(agent["tasks"]) - sum(task["id"] is not None for task in tasks),
        "transcript entries": sum(task["skipped"] for task in tasks),
        "findings": len(agent["findings"]) - findings,
        "earlier stops and resumes": chronicle.mark_count - len(chronicle.marks),
        "earlier bars of the timeline": sum(
            story.span_count - len(story.spans) for story in chronicle.stories.values()
        ),
        **{name: len(agent[name]) - MOST_LISTED for name in ("goals", "directions", "requests")},
    }
    return (f"{count:,} {name}" for name, count in counts.items() if count > 0)
