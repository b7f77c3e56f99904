"""`report.md`: what a finished run did and found. Text from models and tools stays text."""

import re

from agent.fs import Disk
from agent.state.clean import as_text, one_line
from agent.state.durations import format_time
from agent.state.model import AgentState, Stop
from agent.store.layout import Home
from agent.views.changes import Reported


def write_report(home: Home, disk: Disk, state: AgentState, stop: Stop, changes: Reported) -> None:
    disk.replace(home.folder / "report.md", [_markdown(state, stop, changes).encode()])


def _markdown(state: AgentState, stop: Stop, changes: Reported) -> str:
    connection, usage = state.connection, state.usage
    by = "No language model worked on this goal."
    if connection and connection.provider != "mock":
        by = f"Model: {_inline(connection.model)}; {usage.steps:,} steps, {usage.tokens:,} tokens."
    parts = [
        f"# {_inline(state.goals[0])}",
        *(f"Further goal: {_inline(goal)}" for goal in state.goals[1:]),
        f"Agent `{state.identity.id}` {stop.status}, with {state.tasks.count_done} of "
        f"{len(state.tasks)} tasks done. {by}",
        *(f"**Warning:** {_inline(text)}" for text in state.watched.warnings),
    ]
    if state.notifications:
        parts.append("## The latest messages from the model")
    for one in state.notifications:
        parts += [f"### {format_time(one.at)}, {_inline(one.task_id)}", _block(one.text)]
    parts.append("## Tasks")
    for task in state.tasks.values():
        parts.append(f"### {_inline(task.description)} ({task.status})")
        if task.result:
            parts.append(_block(task.result))
    if state.findings:
        parts.append("## Findings")
    for key, finding in state.findings.items():
        parts += [f"### {_inline(key)}", _block(as_text(finding.value))]
    if changes.files or changes.remarks:
        parts.append("## Changed files")
    for file in changes.files:
        parts.append(f"### {_inline(file['path'])} ({file['change']}, {_inline(file['task_id'])})")
        parts += filter(None, (_inline(file["note"]), _block(file["diff"], "diff")))
    parts += map(_inline, changes.remarks)
    return "\n\n".join(parts) + "\n"


def _inline(text: str) -> str:
    return re.sub(
        r"[\\`*\[\]<>&#|~]|(?<!\w)_|_(?!\w)", r"\\\g<0>", _printable(one_line(text, 4000))
    )


def _block(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{_printable(text)}\n{fence}"


def _printable(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)
