"""`report.md`: what a finished run did and found. Text from models and tools stays text."""

import re
import shlex
from collections.abc import Iterator

from agent.fs import Disk
from agent.state.answer import answer_of, answering_task, warnings_of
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
        *_answer(state, stop),
        f"Agent `{state.identity.id}` {stop.status}, with {state.tasks.count_done} of "
        f"{len(state.tasks)} tasks done. {by}",
        *(f"**Warning:** {_inline(text)}" for text in warnings_of(state)),
    ]
    for title, section in (
        ("Failed or skipped", _not_done(state)),
        ("Changed files", _files(changes)),
        ("The latest messages from the model", _messages(state)),
        ("Findings", _findings(state)),
        ("The latest changes to the plan", (f"- {_inline(one.text)}" for one in state.revisions)),
        ("Tasks", _tasks(state)),
    ):
        if lines := list(section):
            parts += [f"## {title}", *lines]
    return "\n\n".join(parts) + "\n"


def _answer(state: AgentState, stop: Stop) -> Iterator[str]:
    if stop.reason == "unverified":
        yield f"**The work is unverified.** {_inline(stop.detail)}"
    if stop.status == "failed":
        yield f"**There is no answer.** {_inline(stop.detail)}"
    elif answer := answer_of(state):
        yield from ("## Answer", _block(answer))
        for one in task.evidence if (task := answering_task(state)) else ():
            yield f"- Checked in step {one.step}, {_inline(one.call)}: {_inline(one.excerpt)}"


def _not_done(state: AgentState) -> Iterator[str]:
    for task in state.tasks.values():
        if task.status in ("failed", "skipped"):
            result = one_line((task.result or "")[-300:], 300)
            yield f"- {_inline(task.id)} ({task.status}): {_inline(result)}"


def _files(changes: Reported) -> Iterator[str]:
    for file in changes.files:
        yield f"### {_inline(file['path'])} ({file['change']}, {_inline(file['task_id'])})"
        yield from filter(None, (_inline(file["note"]), _block(file["diff"], "diff")))
    yield from map(_inline, changes.remarks)


def _messages(state: AgentState) -> Iterator[str]:
    for one in state.notifications:
        yield from (f"### {format_time(one.at)}, {_inline(one.task_id)}", _block(one.text))


def _findings(state: AgentState) -> Iterator[str]:
    for key, finding in state.findings.items():
        yield from (f"### {_inline(key)}", _block(as_text(finding.value)))
        if finding.step and (name := finding.task_id):
            whole = _inline(shlex.join(("--show", state.identity.id, "--task", name)))
            yield f"Recorded in step {finding.step}; {whole} has the steps."
        if source := finding.source:
            lead = "From" if source.has_value else "No output has it word for word. The last was"
            yield f"{lead} step {source.step}, {_inline(source.call)}: {_inline(source.excerpt)}"


def _tasks(state: AgentState) -> Iterator[str]:
    for task in state.tasks.values():
        yield f"### {_inline(task.description)} ({task.status})"
        if task.result:
            yield _block(task.result)


def _inline(text: str) -> str:
    return re.sub(
        r"[\\`*\[\]<>&#|~]|(?<!\w)_|_(?!\w)", r"\\\g<0>", _printable(one_line(text, 4000))
    )


def _block(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{_printable(text)}\n{fence}"


def _printable(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)
