"""`report.md`: what a finished run did and found. Text from models and tools stays text."""

import re
from collections.abc import Iterator

from agent.fs import Disk
from agent.state.answer import answer_of, warnings_of
from agent.state.clean import one_line
from agent.state.model import AgentState, Stop
from agent.store.layout import Home
from agent.views.sections import ReportItem, evidence_for_the_answer, sections


def write_report(
    home: Home, disk: Disk, state: AgentState, stop: Stop, changes: list[ReportItem]
) -> None:
    disk.replace(home.folder / "report.md", [_markdown(state, stop, changes).encode()])


def _markdown(state: AgentState, stop: Stop, changes: list[ReportItem]) -> str:
    connection, usage = state.connection, state.usage
    by = "No language model worked on this goal."
    if connection and connection.provider != "mock":
        by = f"Model: {_inline(connection.model)}; {usage.steps:,} steps, {usage.tokens:,} tokens."
    parts = [
        f"# {_inline(state.goals[0])}",
        *(f"Further goal: {_inline(goal)}" for goal in state.goals[1:]),
        *_answer(state, stop),
        f"Agent `{state.identity.id}` {stop.status}, with {state.tasks.count_done} of "
        f"{len(state.tasks)} tasks done. {by}",
        *(f"**Warning:** {_inline(text)}" for text in warnings_of(state)),
    ]
    tasks = (
        ReportItem(f"{task.description} ({task.status})", task.result or "")
        for task in state.tasks.values()
    )
    for title, items in (sections(state, changes) | {"Tasks": tasks}).items():
        if lines := [line for item in items for line in _paragraphs(item)]:
            parts += [f"## {title}", *lines]
    return "\n\n".join(parts) + "\n"


def _answer(state: AgentState, stop: Stop) -> Iterator[str]:
    if stop.reason == "unverified":
        yield f"**The work is unverified.** {_inline(stop.detail)}"
    if stop.status == "failed":
        yield f"**There is no answer.** {_inline(stop.detail)}"
    elif answer := answer_of(state):
        yield from ("## Answer", _block(answer))
        yield from (f"- {_inline(one.text)}" for one in evidence_for_the_answer(state))


def _paragraphs(item: ReportItem) -> Iterator[str]:
    yield f"{'###' if item.text else '-'} {_inline(item.title)}"
    if item.note:
        yield _inline(item.note)
    if item.text:
        yield _block(item.text, "diff" if item.is_diff else "text")
    yield from (_inline(one.text) for one in item.citations)


def _inline(text: str) -> str:
    return re.sub(
        r"[\\`*\[\]<>&#|~]|(?<!\w)_|_(?!\w)", r"\\\g<0>", _printable(one_line(text, 4000))
    )


def _block(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{_printable(text)}\n{fence}"


def _printable(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)
